//! Keeps a second job out of a folder. The system releases the lock when its process ends, however that is.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

/// How long a job that has just been killed may take to end.
const PATIENCE: Duration = Duration::from_secs(3);

/// A folder is locked for as long as this lives.
pub struct FolderLock(File);

/// What has come of trying to lock a folder.
pub enum Locking {
    /// It is this process's now.
    Locked(FolderLock),
    /// Another job has it.
    Taken,
    /// Its file system has no locks.
    Unsupported(io::Error),
}

impl FolderLock {
    /// Locks a folder that exists.
    pub fn acquire(folder: &Path) -> Locking {
        let file = match open(folder) {
            Ok(file) => file,
            Err(cause) => return Locking::Unsupported(cause),
        };

        let start = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Locking::Locked(Self(file)),
                Err(TryLockError::Error(cause)) => return Locking::Unsupported(cause),
                Err(TryLockError::WouldBlock) if start.elapsed() > PATIENCE => return Locking::Taken,
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }
}

impl Drop for FolderLock {
    /// Closing is not enough while a child that is being started has a copy of the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// What is locked: the folder itself, which leaves nothing in it. Other hosts see only a lock on a file.
fn open(folder: &Path) -> io::Result<File> {
    if is_shared(folder) {
        File::options().append(true).create(true).open(folder.join(".lock"))
    } else {
        File::open(folder)
    }
}

#[cfg(target_os = "linux")]
fn is_shared(folder: &Path) -> bool {
    const NFS: u32 = 0x6969;
    const LUSTRE: u32 = 0x0bd0_0bd0;
    const GPFS: u32 = 0x4750_4653;
    const BEEGFS: u32 = 0x1983_0326;
    const CEPH: u32 = 0x00c3_6400;
    const CIFS: u32 = 0xff53_4d42;
    const SMB2: u32 = 0xfe53_4d42;
    const FUSE: u32 = 0x6573_5546;

    let shared = [NFS, LUSTRE, GPFS, BEEGFS, CEPH, CIFS, SMB2, FUSE];
    rustix::fs::statfs(folder).is_ok_and(|system| shared.contains(&(system.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
fn is_shared(_: &Path) -> bool {
    true
}

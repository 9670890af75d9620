//! Keeps a mapped model's bytes as they were, whatever is done to its file, without holding them in memory.
//!
//! The mapping is moved, at the same address, to a copy on disk that has no name. Small files are copied at once. For a
//! large one that would be slow, so it is *leased*: Linux holds up whoever opens it for writing, and only then is it
//! copied. Without a lease, a thread copies it in the background. A file that cannot be copied stays watched.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use super::folder_of;
use super::mapping::{self, Mapping, Source};

/// Files are copied at once while all that are kept have no more bytes than this.
const SMALL: usize = 32 << 20;
/// The most bytes of a file that is copied before anybody wants to change it.
const MOST_UNLEASED: usize = 4 << 30;
/// Each file that is not copied at once stays open, and a model may have thousands of side files.
const MOST_OPEN: usize = 256;
/// How often the leases are looked at. A writer waits for that, and for the copy.
const POLL: Duration = Duration::from_millis(50);

pub(super) fn keep(mapping: &Arc<Mapping>) {
    static KEEPER: LazyLock<Option<Sender<Weak<Mapping>>>> = LazyLock::new(|| {
        let (sender, receiver) = channel();
        let thread = std::thread::Builder::new().name("file keeper".to_owned()).spawn(move || serve(&receiver));
        thread.is_ok().then_some(sender)
    });

    let kept = mapping::kept();
    let is_due = kept.iter().sum::<usize>() <= SMALL || kept.len() > MOST_OPEN;
    if is_due && copy_unleased(mapping) {
        return;
    }

    let Some(keeper) = &*KEEPER else { return };
    let mut source = mapping.source();
    *source = match std::mem::replace(&mut *source, Source::Copy) {
        Source::Watched(watched) if lease::take(&watched.file) => {
            // A lease does not vouch for what has happened before it.
            if watched.is_stirred() {
                lease::release(&watched.file);
                Source::Watched(watched)
            } else {
                Source::Leased(watched)
            }
        }
        other => other,
    };
    let _ = keeper.send(Arc::downgrade(mapping));
}

fn serve(arrivals: &Receiver<Weak<Mapping>>) {
    let mut mappings = Vec::new();
    loop {
        let arrival = if mappings.is_empty() { arrivals.recv().ok() } else { arrivals.recv_timeout(POLL).ok() };
        mappings.extend(arrival);
        mappings.retain(|mapping| mapping.upgrade().is_some_and(|mapping| tend(&mapping)));
    }
}

/// Does what a mapping needs now, and says whether it must be looked at again.
fn tend(mapping: &Mapping) -> bool {
    let mut source = mapping.source();
    match &*source {
        Source::Leased(watched) if lease::is_quiet(&watched.file) => return true,
        Source::Leased(_) => end_lease(mapping, &mut source),
        Source::Watched(watched) if watched.len() <= MOST_UNLEASED => {
            drop(source);
            copy_unleased(mapping);
        }
        _ => {}
    }
    false
}

/// Moves the mapping to a copy, and lets the writer in.
pub(super) fn end_lease(mapping: &Mapping, source: &mut Source) {
    *source = match std::mem::replace(source, Source::Copy) {
        Source::Leased(watched) => {
            let is_moved = copy(mapping, &watched.file).is_some_and(|copy| move_to(mapping, &copy));
            let is_stirred = watched.is_stirred();
            // The system ends a lease whose holder is too slow, or is suspended.
            let has_held = lease::release(&watched.file);
            if is_moved && (has_held || !is_stirred) { Source::Copy } else { Source::Watched(watched) }
        }
        other => other,
    };
}

/// Moves the mapping to a copy, unless its file has changed. It can be read meanwhile.
fn copy_unleased(mapping: &Mapping) -> bool {
    let file = match &*mapping.source() {
        Source::Watched(watched) => watched.file.try_clone().ok(),
        _ => None,
    };
    let Some(copy) = file.and_then(|file| copy(mapping, &file)) else { return false };

    let mut source = mapping.source();
    let is_sound = matches!(&*source, Source::Watched(watched) if !watched.is_stirred());
    let is_moved = is_sound && move_to(mapping, &copy);
    if is_moved {
        *source = Source::Copy;
    }
    is_moved
}

/// A copy of the file, in the first folder that can take it.
fn copy(mapping: &Mapping, mut file: &File) -> Option<File> {
    let len = mapping.map.len();
    // Writing past this limit would end the process.
    if getrlimit(Resource::Fsize).current.is_some_and(|most| most < len as u64) {
        return None;
    }

    let mut copy_in = |folder: &PathBuf| {
        let mut copy = tempfile::tempfile_in(folder).ok()?;
        file.rewind().ok()?;
        let copied = io::copy(&mut file.take(len as u64), &mut copy).ok()?;
        (copied == len as u64).then_some(copy)
    };
    let folders = [std::env::temp_dir(), PathBuf::from("/var/tmp"), folder_of(&mapping.path).to_owned()];
    folders.iter().filter(|folder| can_take(folder, len)).find_map(&mut copy_in)
}

/// Whether a copy would leave as much room again, and a large one would not count as memory.
fn can_take(folder: &Path, len: usize) -> bool {
    let room = rustix::fs::statvfs(folder).map_or(0, |system| system.f_bavail.saturating_mul(system.f_frsize));
    room / 2 >= len as u64 && (len <= SMALL || !is_in_memory(folder))
}

#[cfg(target_os = "linux")]
fn is_in_memory(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|system| system.f_type as u32 == libc::TMPFS_MAGIC as u32)
}

#[cfg(not(target_os = "linux"))]
fn is_in_memory(_: &Path) -> bool {
    false
}

fn move_to(mapping: &Mapping, copy: &File) -> bool {
    let start = mapping.map.as_ptr().cast_mut().cast();
    let flags = libc::MAP_SHARED | libc::MAP_FIXED;
    // SAFETY: it replaces just the pages of this mapping, in one step, by as many of a copy.
    unsafe { libc::mmap(start, mapping.map.len(), libc::PROT_READ, flags, copy.as_raw_fd(), 0) != libc::MAP_FAILED }
}

#[cfg(target_os = "linux")]
mod lease {
    use std::ffi::c_int;
    use std::fs::File;
    use std::os::fd::AsRawFd;

    const F_SETSIG: c_int = 10;

    fn control(file: &File, command: c_int, argument: c_int) -> c_int {
        // SAFETY: the descriptor is open, and these commands take a number.
        unsafe { libc::fcntl(file.as_raw_fd(), command, argument) }
    }

    /// It fails for another user's file, one that is open for writing, and on most network file systems.
    pub fn take(file: &File) -> bool {
        // A writer is announced by a signal. SIGIO would end the process, and this one is ignored.
        control(file, F_SETSIG, libc::SIGURG) == 0 && control(file, libc::F_SETLEASE, libc::F_RDLCK) == 0
    }

    /// Whether nobody has asked to write.
    pub fn is_quiet(file: &File) -> bool {
        control(file, libc::F_GETLEASE, 0) == libc::F_RDLCK
    }

    /// Whether there still was a lease.
    pub fn release(file: &File) -> bool {
        control(file, libc::F_SETLEASE, libc::F_UNLCK) == 0
    }
}

#[cfg(not(target_os = "linux"))]
mod lease {
    pub use {never as is_quiet, never as release, never as take};

    pub fn never(_: &std::fs::File) -> bool {
        false
    }
}

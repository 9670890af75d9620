//! Tells whether an open file has been written to. One that is deleted, or replaced by a rename, stays as it was.

use std::fmt;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::SystemTime;

/// The most bytes of a file whose checksum covers all of it.
const WHOLE: u64 = 4 << 20;
/// The number of evenly spaced samples that stand for a larger one, and the bytes of each.
const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 16 << 10;

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Takes the warnings about mapped files that may have changed. Each comes once.
pub fn take_warnings() -> Vec<String> {
    std::mem::take(&mut WARNINGS.lock().expect("nothing panics under it"))
}

#[derive(Clone, Copy)]
pub(super) enum Change {
    Shrunk,
    Rewritten,
    /// It has a new time of modification, and there is no checksum to tell more.
    Modified,
    Unreadable,
}

/// What follows the file's name in the error.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self {
            Self::Shrunk => "has been truncated",
            Self::Rewritten => "has been rewritten",
            Self::Modified => "has been modified",
            Self::Unreadable => "has been truncated, or its storage has failed,",
        };
        write!(
            f,
            "{what} while it was in use\n  it is read as the job goes; to replace such a file, write a new one and \
             rename that over it"
        )
    }
}

/// What every write changes.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    len: u64,
    modified: SystemTime,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { len: metadata.len(), modified: metadata.modified()? })
    }
}

pub(super) struct Watched {
    pub file: File,
    /// As it was opened.
    len: u64,
    /// The last one that was found harmless.
    stamp: Stamp,
    checksum: Option<u32>,
    has_warned: bool,
}

impl Watched {
    /// With a checksum, a file that is only touched or appended to does not count as changed.
    pub fn new(file: File, takes_checksum: bool) -> io::Result<Self> {
        let stamp = Stamp::of(&file)?;
        let checksum = takes_checksum.then(|| checksum(&file, stamp.len)).transpose()?;
        Ok(Self { file, len: stamp.len, stamp, checksum, has_warned: false })
    }

    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether it may have changed.
    pub fn is_stirred(&self) -> bool {
        !Stamp::of(&self.file).is_ok_and(|stamp| stamp == self.stamp)
    }

    /// How it has changed. Where the samples of a large file cannot tell, it leaves a warning.
    pub fn change(&mut self, path: &Path) -> Option<Change> {
        let Ok(stamp) = Stamp::of(&self.file) else { return Some(Change::Unreadable) };
        if stamp == self.stamp {
            return None;
        }
        if stamp.len < self.len {
            return Some(Change::Shrunk);
        }
        let Some(expected) = self.checksum else { return Some(Change::Modified) };
        if checksum(&self.file, self.len).ok() != Some(expected) {
            return Some(Change::Rewritten);
        }

        self.stamp = stamp;
        if self.len > WHOLE && !self.has_warned {
            self.has_warned = true;
            WARNINGS.lock().expect("nothing panics under it").push(format!(
                "{} has been written to or touched while it is in use; {SAMPLES} samples of it are as before, but if \
                 other parts have changed, the job reads those as they are now",
                path.display()
            ));
        }
        None
    }
}

/// Of the first `len` bytes. They are read, not mapped, so they take no memory.
fn checksum(file: &File, len: u64) -> io::Result<u32> {
    let starts: Vec<u64> = if len <= WHOLE {
        (0..len).step_by(SAMPLE_BYTES as usize).collect()
    } else {
        (0..SAMPLES).map(|sample| (len - SAMPLE_BYTES) * sample / (SAMPLES - 1)).collect()
    };

    let mut crc = crc32fast::Hasher::new();
    let mut buffer = [0; SAMPLE_BYTES as usize];
    for start in starts {
        let sample = &mut buffer[..SAMPLE_BYTES.min(len - start) as usize];
        file.read_exact_at(sample, start)?;
        crc.update(sample);
    }
    Ok(crc.finalize())
}

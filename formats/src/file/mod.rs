//! Reading a file's bytes, and writing a file so that it is either whole or untouched.

mod draft;

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
pub use draft::{check_writable, remove_drafts, write};
use memmap2::{Mmap, UncheckedAdvice};
use polyreme_core::{Error, Result, ensure, error};

/// Maps a file and parses it. Errors name the file.
pub fn read<T>(path: &Path, parse: impl FnOnce(Bytes) -> Result<T>) -> Result<T> {
    let parsed = map(path).and_then(|bytes| {
        ensure!(!bytes.is_empty(), Data, "the file is empty");
        parse(bytes)
    });
    parsed.map_err(|error| error.context(format!("cannot read {}", path.display())))
}

pub(crate) fn map(path: &Path) -> Result<Bytes> {
    // Asked before opening, because opening a pipe waits for its writer.
    ensure!(path.metadata().map_err(system)?.is_file(), Data, "it is not a regular file");
    // SAFETY: the bytes are only read, and are checked before use. That nobody changes the file meanwhile is a stated
    // limit; our own writes replace a file, and leave the mapped one as it was.
    let mapping = Arc::new(unsafe { Mmap::map(&File::open(path).map_err(system)?) }.map_err(system)?);
    let mut mappings = MAPPINGS.lock().expect("nothing panics under it");
    mappings.retain(|mapping| mapping.strong_count() > 0);
    mappings.push(Arc::downgrade(&mapping));
    Ok(Bytes::from_owner(Mapped(mapping)))
}

/// The files that are mapped.
static MAPPINGS: Mutex<Vec<Weak<Mmap>>> = Mutex::new(Vec::new());

struct Mapped(Arc<Mmap>);

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// If these bytes lie in a mapped file, its pages stop counting as this process's memory until they are read again. It is
/// the whole file's, because the system maps the neighbours of each page that is read.
pub(crate) fn give_back(bytes: &Bytes) {
    let mappings = MAPPINGS.lock().expect("nothing panics under it");
    let mut alive = mappings.iter().filter_map(Weak::upgrade);
    if let Some(mapping) = alive.find(|mapping| mapping.as_ptr_range().contains(&bytes.as_ptr())) {
        // SAFETY: the mapping is of a file and is never written, so a page comes back as it was. It is only a hint.
        let _ = unsafe { mapping.unchecked_advise(UncheckedAdvice::DontNeed) };
    }
}

fn system(cause: io::Error) -> Error {
    error!(System, "{cause}")
}

/// The error for what a parser of `format` has refused.
pub(crate) fn damaged(format: &str, cause: impl Display) -> Error {
    error!(Data, "it is truncated, damaged or not {format} ({cause}); write or copy it again")
}

/// The extension of a path, in lower case.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The error for a failed write.
pub fn unwritable(path: &Path, cause: io::Error) -> Error {
    system(cause).context(format!("cannot write {}", path.display()))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

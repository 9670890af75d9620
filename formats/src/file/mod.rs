//! Reading a file's bytes, and writing a file so that it is either whole or untouched.

mod draft;
mod faults;
mod keep;
mod mapping;
mod watch;

use std::fmt::Display;
use std::io;
use std::path::Path;

use bytes::Bytes;
pub use draft::{check_writable, remove_drafts, write};
use mapping::Hold;
pub(crate) use mapping::{check_unchanged, give_back};
use polyreme_core::{Error, Result, ensure, error};
pub use watch::take_warnings;

/// Maps a file and parses it. Errors name the file.
pub fn read<T>(path: &Path, parse: impl FnOnce(Bytes) -> Result<T>) -> Result<T> {
    read_held(path, Hold::Watch, parse)
}

fn read_held<T>(path: &Path, hold: Hold, parse: impl FnOnce(Bytes) -> Result<T>) -> Result<T> {
    let attempt = || {
        let bytes = mapping::map(path, hold)?;
        ensure!(!bytes.is_empty(), Data, "the file is empty");

        let parsed = parse(bytes.clone());
        // A change would be the cause of whatever the parser has found.
        check_unchanged(&bytes)?;
        parsed
    };
    attempt().map_err(|error| error.context(format!("cannot read {}", path.display())))
}

/// Maps a model's side file. Its bytes stay as they are now, like the model's.
pub(crate) fn map(path: &Path) -> Result<Bytes> {
    mapping::map(path, Hold::Keep)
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

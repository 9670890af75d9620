//! Reading a file's bytes, and writing a file so that it is either whole or untouched.

mod draft;
mod faults;
mod keep;
mod kind;
mod lock;
mod mapping;
mod wanted;
mod watch;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use bytes::Bytes;
pub use draft::{Written, check_writable, remove_drafts, write, write_draft};
pub use lock::{FolderLock, Locking};
use mapping::Hold;
pub(crate) use mapping::check_unchanged;
pub use mapping::{give_back, spill};
use polyreme_core::{Error, Result, ensure, error};
pub use wanted::{Wanted, check_checkpoint_folder};
pub use watch::take_warnings;

/// Maps a file and parses it. Errors name the file.
pub fn read<T>(path: &Path, parse: impl FnOnce(Bytes) -> Result<T>) -> Result<T> {
    read_held(path, Hold::Watch, parse)
}

/// The same, but a sound file of another kind is refused as what it is, and the bytes of a model or of weights stay as
/// they are now, whatever becomes of the file.
pub fn read_as<T>(path: &Path, wanted: Wanted, parse: impl FnOnce(Bytes) -> Result<T>) -> Result<T> {
    let hold = if matches!(wanted, Wanted::Model | Wanted::Weights) { Hold::Keep } else { Hold::Watch };
    read_held(path, hold, |bytes| {
        wanted.check(path, &bytes)?;
        parse(bytes)
    })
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
    let bytes = mapping::map(path, Hold::Keep)?;
    Wanted::SideFile.check(path, &bytes)?;
    Ok(bytes)
}

/// Writes bytes that may lie in a mapped file, and gives their pages back as it goes.
pub(crate) fn copy(bytes: &[u8], to: &mut impl Write) -> io::Result<()> {
    for stretch in bytes.chunks(4 << 20) {
        to.write_all(stretch)?;
        give_back(stretch);
    }
    check_unchanged(bytes).map_err(io::Error::other)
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

/// The folder that a file is in.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

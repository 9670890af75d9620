//! Writes a file so that it is either whole or untouched, and a kill leaves nothing else.
//!
//! Where the file system allows it, a draft has no name until it is whole. Elsewhere its name tells which file it is
//! for, and its writer holds a lock on it, so the next process that is to write that file can remove a dead one's.

use std::fs::{File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use polyreme_core::Result;
use tempfile::NamedTempFile;

use super::{folder_of, unwritable};

/// What the names of unfinished files begin with.
const DRAFT: &str = ".polyreme-";

/// Writes a file beside `path`, and moves it there once it is on the disk.
pub fn write(path: &Path, fill: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<()> {
    write_draft(path, fill)?.publish()
}

/// A file that is on the disk, and vanishes unless it gets its name.
pub struct Written {
    draft: Draft,
    path: PathBuf,
}

/// The first half of [`write()`].
pub fn write_draft(path: &Path, fill: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<Written> {
    let attempt = || {
        let draft = Draft::new(path)?;
        let mut writer = BufWriter::new(draft.file());
        fill(&mut writer)?;
        writer.flush()?;
        drop(writer);

        draft.file().sync_all()?;
        Ok(Written { draft, path: path.to_owned() })
    };
    attempt().map_err(|cause| unwritable(path, cause))
}

impl Written {
    /// Gives it its name.
    pub fn publish(self) -> Result<()> {
        self.draft.publish(&self.path).map_err(|cause| unwritable(&self.path, cause))?;
        // The new name must be on the disk before an older file is removed. Not all file systems sync a folder.
        let _ = File::open(folder_of(&self.path)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

/// Finds out before a long run what [`write()`] would find out after it.
pub fn check_writable(path: &Path) -> Result<()> {
    remove_abandoned(folder_of(path), &prefix(path));
    Draft::new(path).map(drop).map_err(|cause| unwritable(path, cause))
}

/// Removes what a killed process has left half written in a folder.
pub fn remove_drafts(folder: &Path) {
    remove_abandoned(folder, DRAFT);
}

fn remove_abandoned(folder: &Path, prefix: &str) {
    let Ok(entries) = folder.read_dir() else { return };
    for entry in entries.flatten() {
        let is_draft = entry.file_name().as_bytes().starts_with(prefix.as_bytes());
        if is_draft && entry.file_type().is_ok_and(|kind| kind.is_file()) && !is_being_written(&entry.path()) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

fn is_being_written(draft: &Path) -> bool {
    File::open(draft).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// What the names of the drafts of one file begin with. The file's own name might be too long to add to.
fn prefix(path: &Path) -> String {
    format!("{DRAFT}{:08x}-", crc32fast::hash(path.file_name().unwrap_or_default().as_bytes()))
}

enum Draft {
    Nameless(File),
    Named(NamedTempFile),
}

impl Draft {
    fn new(path: &Path) -> io::Result<Self> {
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(io::Error::other("it is a folder or a device; name a file"));
        }

        let draft = match nameless(folder_of(path)) {
            Some(file) => Self::Nameless(file),
            None => Self::Named(beside(path, |name| File::create_new(name))?),
        };
        // Without locks, only another writer of the same file could take it for abandoned.
        let _ = draft.file().try_lock();
        Ok(draft)
    }

    fn file(&self) -> &File {
        match self {
            Self::Nameless(file) => file,
            Self::Named(named) => named.as_file(),
        }
    }

    fn publish(self, path: &Path) -> io::Result<()> {
        match self {
            Self::Named(named) => named.persist(path).map(drop).map_err(|refused| refused.error),
            Self::Nameless(file) => match link(&file, path) {
                // Only a rename can replace a file.
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                    beside(path, |name| link(&file, name))?.persist(path).map_err(|refused| refused.error)
                }
                linked => linked,
            },
        }
    }
}

/// Has `make` create a file under a new name for a draft of `path`.
fn beside<F>(path: &Path, make: impl FnMut(&Path) -> io::Result<F>) -> io::Result<NamedTempFile<F>> {
    tempfile::Builder::new().prefix(&prefix(path)).make_in(folder_of(path), make)
}

#[cfg(target_os = "linux")]
fn nameless(folder: &Path) -> Option<File> {
    use std::os::unix::fs::OpenOptionsExt;

    let file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder).ok()?;
    // Without `/proc`, it could never be given a name.
    Path::new(&address(&file)).exists().then_some(file)
}

#[cfg(not(target_os = "linux"))]
fn nameless(_: &Path) -> Option<File> {
    None
}

fn address(file: &File) -> String {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file))
}

fn link(file: &File, path: &Path) -> io::Result<()> {
    use rustix::fs::{AtFlags, CWD, linkat};

    Ok(linkat(CWD, address(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_abandoned_drafts_of_the_same_file_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.onnx");
        let draft_of = |path: &Path| beside(path, |name| File::create_new(name)).unwrap();

        let abandoned = draft_of(&path);
        let of_another = draft_of(&folder.path().join("other.onnx"));
        let in_use = draft_of(&path);
        in_use.as_file().lock().unwrap();

        check_writable(&path).unwrap();
        assert_eq!([&abandoned, &of_another, &in_use].map(|draft| draft.path().exists()), [false, true, true]);
    }
}

//! The files that are mapped, and whether their bytes are still those that were opened.
//!
//! Another process can change a mapped file at any time. So whoever copies bytes out of one asks [`check_unchanged`]
//! afterwards, and before the copy is used.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use bytes::Bytes;
use memmap2::{Mmap, MmapOptions, UncheckedAdvice};
use polyreme_core::{Result, bail, ensure};

use super::watch::{Change, Watched};
use super::{faults, keep, system};

/// What is done about changes to a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hold {
    /// They are errors. Data may be too large for anything else.
    Watch,
    /// They do not reach the mapping, as far as [`keep`] can see to that.
    Keep,
}

pub(super) struct Mapping {
    pub map: Mmap,
    pub path: PathBuf,
    source: Mutex<Source>,
    /// Whether a page could not be read, and has been replaced by zeros.
    pub has_faulted: AtomicBool,
}

/// What lies behind a mapping.
pub(super) enum Source {
    /// The file.
    Watched(Watched),
    /// The file, which nobody can open for writing before we let them.
    Leased(Watched),
    /// A copy that has no name.
    Copy,
    Changed(Change),
}

struct Entry {
    len: usize,
    hold: Hold,
    mapping: Weak<Mapping>,
}

/// By their addresses. No mapped byte is read under this lock, so the handler of SIGBUS can take it.
static MAPPINGS: Mutex<BTreeMap<usize, Entry>> = Mutex::new(BTreeMap::new());

fn mappings() -> MutexGuard<'static, BTreeMap<usize, Entry>> {
    MAPPINGS.lock().expect("nothing panics under it")
}

pub(super) fn map(path: &Path, hold: Hold) -> Result<Bytes> {
    // Asked before opening, because opening a pipe waits for its writer.
    let metadata = path.metadata().map_err(system)?;
    ensure!(!metadata.is_dir(), Data, "it is a folder; name a file in it");
    ensure!(metadata.is_file(), Data, "it is not a regular file");

    let watched = Watched::new(File::open(path).map_err(system)?, hold == Hold::Watch).map_err(system)?;
    let len = watched.len();
    if len == 0 {
        return Ok(Bytes::new());
    }

    faults::catch();
    // SAFETY: the bytes are only read, and are checked before use. If the file changes, what has been read is dropped.
    let map = unsafe { MmapOptions::new().len(len).map(&watched.file) }.map_err(system)?;
    let source = Mutex::new(Source::Watched(watched));
    let mapping = Arc::new(Mapping { map, path: path.to_owned(), source, has_faulted: AtomicBool::new(false) });
    mappings().insert(mapping.map.as_ptr().addr(), Entry { len, hold, mapping: Arc::downgrade(&mapping) });

    if hold == Hold::Keep {
        keep::keep(&mapping);
    }
    Ok(Bytes::from_owner(Mapped(mapping)))
}

/// Bytes that take no memory: what `fill` writes into a file without a name, in this folder.
pub fn spill(folder: &Path, fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>) -> Result<Bytes> {
    let unwritable = |cause| system(cause).context(format!("cannot write a temporary file in {}", folder.display()));
    let mut file = tempfile::tempfile_in(folder).map_err(unwritable)?;
    fill(&mut |bytes| file.write_all(bytes).map_err(unwritable))?;

    // SAFETY: nobody else can open the file, and it is not written again.
    let map = unsafe { Mmap::map(&file) }.map_err(system)?;
    let len = map.len();
    let source = Mutex::new(Source::Copy);
    let mapping = Arc::new(Mapping { map, path: folder.to_owned(), source, has_faulted: AtomicBool::new(false) });
    mappings().insert(mapping.map.as_ptr().addr(), Entry { len, hold: Hold::Watch, mapping: Arc::downgrade(&mapping) });
    Ok(Bytes::from_owner(Mapped(mapping)))
}

/// The lengths of the files that are kept.
pub(super) fn kept() -> Vec<usize> {
    mappings().values().filter(|entry| entry.hold == Hold::Keep).map(|entry| entry.len).collect()
}

pub(super) fn containing(address: usize) -> Option<Arc<Mapping>> {
    let mappings = mappings();
    let (start, entry) = mappings.range(..=address).next_back()?;
    if address - start < entry.len { entry.mapping.upgrade() } else { None }
}

/// Fails if these bytes lie in a mapped file that has changed since it was opened.
pub(crate) fn check_unchanged(bytes: &[u8]) -> Result<()> {
    let Some(mapping) = containing(bytes.as_ptr().addr()) else { return Ok(()) };
    let Some(change) = mapping.change() else { return Ok(()) };
    bail!(System, "{} {change}", mapping.path.display())
}

/// If these bytes lie in a mapped file, its pages stop counting as this process's memory until they are read again. It is
/// the whole file's, because the system maps the neighbours of each page that is read.
pub fn give_back(bytes: &[u8]) {
    if let Some(mapping) = containing(bytes.as_ptr().addr()) {
        // SAFETY: the mapping is of a file and is never written, so a page comes back as it was. It is only a hint.
        let _ = unsafe { mapping.map.unchecked_advise(UncheckedAdvice::DontNeed) };
    }
}

impl Mapping {
    pub fn source(&self) -> MutexGuard<'_, Source> {
        self.source.lock().expect("nothing panics under it")
    }

    fn change(&self) -> Option<Change> {
        let mut source = self.source();
        if matches!(&*source, Source::Leased(watched) if watched.is_stirred()) {
            keep::end_lease(self, &mut source);
        }
        if let Source::Watched(watched) = &mut *source
            && let Some(change) = watched.change(&self.path)
        {
            *source = Source::Changed(change);
        }

        match *source {
            Source::Changed(change) => Some(change),
            _ => self.has_faulted.load(SeqCst).then_some(Change::Unreadable),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        mappings().remove(&self.map.as_ptr().addr());
    }
}

struct Mapped(Arc<Mapping>);

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &self.0.map
    }
}

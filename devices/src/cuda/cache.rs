//! What is kept on the disk from one start to the next. Without it, a start is only slower.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::path::{Path, PathBuf};

/// A file that holds its key, then its contents, then a checksum.
pub(super) struct Entry {
    key: String,
    pub path: Option<PathBuf>,
}

impl Entry {
    pub fn new(folder: &str, key: &str) -> Self {
        let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let cache = named.or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let name = format!("{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(key));
        Self { key: format!("{key}\0"), path: cache.map(|cache| cache.join("polyreme").join(folder).join(name)) }
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let file = std::fs::read(self.path.as_ref()?).ok()?;
        let (body, sum) = file.split_last_chunk()?;
        let contents = body.strip_prefix(self.key.as_bytes())?;
        (crc32fast::hash(body) == u32::from_le_bytes(*sum)).then(|| contents.to_vec())
    }

    pub fn write(&self, contents: &[u8]) {
        if let Some(path) = &self.path {
            let _ = write_checked(path, &[self.key.as_bytes(), contents].concat());
        }
    }
}

fn write_checked(path: &Path, body: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().expect("it is in a folder");
    std::fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(body)?;
    draft.write_all(&crc32fast::hash(body).to_le_bytes())?;
    draft.persist(path)?;
    Ok(())
}

//! Folders of IDX files, as MNIST and its relatives come: images and labels, for training and perhaps for testing.

use std::io::Read;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use polyreme_core::{DType, Result, bail, ensure, error};

use crate::file::{self, damaged};
use crate::stored::Encoding;
use crate::{Arrays, Stored};

/// One of a folder's two pairs of files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The files with `train` in their names.
    Train,
    /// Those with `t10k` or `test`.
    Test,
}

/// The images, as `x`, and the labels, as `label`; or `None` if the folder has neither file of that part.
///
/// Bytes become pixels from 0 to 1, and an image of two axes gets a channel axis before them.
pub fn read(folder: &Path, part: Part, label: &str) -> Result<Option<Arrays>> {
    let unreadable = |error: polyreme_core::Error| error.context(format!("cannot read {}", folder.display()));
    let (images, labels) =
        match (find(folder, part, "images").map_err(unreadable)?, find(folder, part, "labels").map_err(unreadable)?) {
            (Some(images), Some(labels)) => (images, labels),
            (None, None) => return Ok(None),
            (Some(only), _) | (_, Some(only)) => {
                return Err(unreadable(error!(
                    Data,
                    "{} needs its partner: images and labels come in pairs",
                    only.display()
                )));
            }
        };
    let images = file::read_as(&images, file::Wanted::Idx, |bytes| parse(bytes, Encoding::Pixel))?;
    let labels = file::read_as(&labels, file::Wanted::Idx, |bytes| parse(bytes, Encoding::Class))?;
    Arrays::new([("x".to_owned(), images), (label.to_owned(), labels)]).map(Some).map_err(unreadable)
}

fn find(folder: &Path, part: Part, content: &str) -> Result<Option<PathBuf>> {
    let words: &[&str] = if part == Part::Train { &["train"] } else { &["t10k", "test"] };
    let name = |path: &PathBuf| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let entries = folder.read_dir().map_err(|cause| error!(System, "{cause}"))?;
    let mut paths: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    paths.retain(|path| {
        let name = name(path);
        !name.starts_with('.')
            && name.contains(content)
            && name.contains("idx")
            && words.iter().any(|word| name.contains(word))
    });
    paths.sort_by_key(name);
    // A file may lie beside its own archive.
    paths.dedup_by_key(|path| name(path).trim_end_matches(".gz").replace('.', "-"));
    ensure!(paths.len() <= 1, Data, "it has several files of {} {content}, {paths:?}; keep one", words[0]);
    Ok(paths.pop())
}

fn parse(mut bytes: Bytes, of_bytes: Encoding) -> Result<Stored> {
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let mut plain = Vec::new();
        flate2::bufread::MultiGzDecoder::new(&bytes[..])
            .read_to_end(&mut plain)
            .map_err(|cause| damaged("gzip", cause))?;
        bytes = plain.into();
    }
    let [0, 0, code, rank @ 1..=255, ref rest @ ..] = bytes[..] else {
        return Err(damaged("IDX", "wrong first bytes"));
    };
    let encoding = match code {
        0x08 => of_bytes,
        0x09 => Encoding::I8,
        0x0b => Encoding::I16,
        0x0c => Encoding::Plain(DType::I32),
        0x0d => Encoding::Plain(DType::F32),
        0x0e => Encoding::Plain(DType::F64),
        _ => bail!(Data, "IDX has no element type {code:#04x}"),
    };
    let sizes = rest.as_chunks().0.get(..usize::from(rank)).ok_or_else(|| damaged("IDX", "the header is cut short"))?;
    let mut shape: Vec<usize> = sizes.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    if rank == 3 {
        shape.insert(1, 1);
    }
    let mut stored = Stored::new(encoding, shape, bytes.slice(4 + 4 * usize::from(rank)..))?;
    stored.big_endian = encoding.size() > 1;
    Ok(stored)
}

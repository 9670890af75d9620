//! Opens a checkpoint's files. Any part of a variable can then be read by itself, from the pieces that it lies in.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use polyreme_core::ir::{Part, Type};
use polyreme_core::{Deferred, Result, bail, ensure, error};
use serde::Deserialize;

use super::{CHECKSUM, Contents, FORMAT, Header, KEY, Parts, Piece};
use crate::file::{self, Wanted, damaged};
use crate::{Stored, safetensors};

/// A checkpoint whose files are mapped. Their checksums have not been looked at.
pub struct Checkpoint {
    /// Where training stood.
    pub header: Header,
    /// Rank 0's first.
    pub files: Vec<(PathBuf, Bytes)>,
    /// Each variable, whole.
    pub variables: BTreeMap<String, Deferred>,
}

/// The pieces of each variable.
type Pieces = BTreeMap<String, Vec<(Part, Stored)>>;

pub(crate) fn verify(bytes: &[u8]) -> Result<()> {
    let is_whole = bytes.split_last_chunk().is_some_and(|(body, sum)| {
        let mut crc = crc32fast::Hasher::new();
        for stretch in body.chunks(4 << 20) {
            crc.update(stretch);
            file::give_back(stretch);
        }
        crc.finalize() == u32::from_le_bytes(*sum)
    });
    ensure!(is_whole, Data, "its checksum is wrong, so it has been damaged; use an earlier checkpoint");
    Ok(())
}

fn unreadable(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

impl Checkpoint {
    /// Damage is an error of kind `Data`. A version that is too new, or a file of another kind, is one of kind `Setting`.
    pub fn open(path: &Path) -> Result<Self> {
        Self::of_files(path, &mut |own| {
            ensure!(
                own == path || own.exists(),
                Data,
                "{} is a part of {}, and is missing",
                own.display(),
                path.display()
            );
            file::read_as(own, Wanted::Checkpoint, Ok)
        })
    }

    /// The same, with the bytes that `map` gives for each file, in the order of [`Self::files`].
    pub fn of_files(path: &Path, map: &mut dyn FnMut(&Path) -> Result<Bytes>) -> Result<Self> {
        let mut files = Vec::new();
        let mut pieces = Pieces::new();
        let mut add = |path: &Path| {
            let bytes = map(path)?;
            files.push((path.to_owned(), bytes.clone()));
            parse(bytes, &mut pieces).map_err(|error| error.context(unreadable(path)))
        };

        let Contents { header, parts, .. } = add(path)?;
        let header = header.ok_or_else(|| damaged("a checkpoint", "it has no header").context(unreadable(path)))?;
        if let Some(parts) = parts {
            for &rank in &parts.ranks {
                add(&parts.path(file::folder_of(path), rank))?;
            }
        }
        let joined = pieces.into_iter().map(|(name, pieces)| Ok((name.clone(), join(&name, pieces)?)));
        let variables = joined.collect::<Result<_>>().map_err(|error| error.context(unreadable(path)))?;
        Ok(Self { header, files, variables })
    }

    /// Checks the checksums of the files that are `wanted`, by their positions.
    pub fn verify(&self, wanted: impl Fn(usize) -> bool) -> Result<()> {
        for (_, (path, bytes)) in self.files.iter().enumerate().filter(|&(number, _)| wanted(number)) {
            verify(bytes).map_err(|error| error.context(unreadable(path)))?;
        }
        Ok(())
    }

    /// Whether this header of a checkpoint says that some weight is not whole in its file.
    pub(crate) fn has_weights_in_pieces(json: &str) -> Result<bool> {
        let Contents { parts, pieces, .. } = contents(json)?;
        let elsewhere = parts.into_iter().flat_map(|parts| parts.variables);
        Ok(elsewhere.chain(pieces.into_values().map(|piece| piece.of)).any(|name| !name.starts_with("polyreme.")))
    }
}

fn contents(json: &str) -> Result<Contents> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }
    let broken = |cause| damaged("a checkpoint", cause);
    let Version { format } = serde_json::from_str(json).map_err(broken)?;
    ensure!(
        format <= FORMAT,
        Setting,
        "it has format {format}, and this version reads up to {FORMAT}; upgrade Polyreme"
    );

    let contents: Contents = serde_json::from_str(json).map_err(broken)?;
    if let Some(Parts { folder, .. }) = &contents.parts {
        let is_beside = matches!(Vec::from_iter(Path::new(folder).components())[..], [Component::Normal(_)]);
        ensure!(is_beside, Data, "its parts are in {folder:?}, which lies outside its folder");
    }
    Ok(contents)
}

fn parse(bytes: Bytes, pieces: &mut Pieces) -> Result<Contents> {
    let (tensors, metadata) = safetensors::parse_unverified(bytes.clone())?;
    let json = metadata.get(KEY).ok_or_else(|| damaged("a checkpoint", "it has no header"))?;
    // Damage may look like a newer format.
    let mut contents = contents(json).map_err(|error| verify(&bytes).err().unwrap_or(error))?;

    for (name, stored) in tensors.into_iter().filter(|(name, _)| name != CHECKSUM) {
        let (name, part) = match contents.pieces.remove(&name) {
            Some(piece) => (piece.of.clone(), part_of(piece, &stored)?),
            None => (name, Part::all(&Type::fixed(stored.dtype(), stored.shape()))),
        };
        pieces.entry(name).or_default().push((part, stored));
    }
    Ok(contents)
}

fn part_of(Piece { of, shape, period, stripe, elements }: Piece, stored: &Stored) -> Result<Part> {
    let whole = Type::fixed(stored.dtype(), &shape);
    whole.check_size().map_err(|error| error!(Data, "{error}"))?;
    let has_stripes = !stripe.is_empty() && stripe.end <= period && whole.elements().is_multiple_of(period);
    if !has_stripes || elements.end > whole.elements() / period * stripe.len() || stored.shape() != [elements.len()] {
        bail!(Data, "a piece of {of:?} lies outside that variable, so the file has been damaged");
    }
    Ok(Part { ty: Type::fixed(whole.dtype, stored.shape()), whole, period, stripe, elements })
}

fn join(name: &str, pieces: Vec<(Part, Stored)>) -> Result<Deferred> {
    let ty = pieces[0].0.whole.clone();
    let held: usize = pieces.iter().map(|(part, _)| part.elements.len()).sum();
    let fit = held == ty.elements() && pieces.iter().all(|(part, _)| part.whole == ty);
    ensure!(fit, Data, "its pieces of {name:?} do not make up that variable; are its files of different checkpoints?");

    Ok(Deferred::in_parts(ty, move |wanted| {
        let mut array = wanted.zeros()?;
        for (part, stored) in &pieces {
            stored.fill(part, wanted, &mut array)?;
        }
        Ok(array)
    }))
}

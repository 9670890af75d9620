//! Checkpoints: a folder of safetensors files, each with all variables whole and where training stood.
//!
//! A file is written one tensor at a time, so the writer never holds more than one. Its last four bytes are a tensor
//! too: the CRC-32 of all before them.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use polyreme_core::ir::Type;
use polyreme_core::{Array, Result, ensure, error};
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};

use crate::file::{self, Wanted, damaged};
use crate::{Note, Stored, safetensors};

/// The key of the header in the file's metadata.
pub(crate) const KEY: &str = "polyreme.checkpoint";
pub(crate) const CHECKSUM: &str = "polyreme.checksum";
/// The version that is written, and the newest that is read.
const FORMAT: u32 = 1;

/// Names and values that describe a run.
pub type Facts = Vec<(String, String)>;

/// How far training has come.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Progress {
    /// The last step.
    pub step: u64,
    /// Its epoch, from 1.
    pub epoch: u64,
    /// The batches of that epoch that have been trained on.
    pub batches: usize,
    /// Whether those are all that it has.
    pub epoch_ended: bool,
    /// The samples of the last step.
    pub samples: usize,
    /// Their tokens, if they are rows of text.
    #[serde(default)]
    pub tokens: Option<usize>,
    /// Its loss.
    pub loss: f64,
    /// What that is a mean over.
    #[serde(default)]
    pub counted: f64,
    /// The losses of the epoch so far, unless it began under a release that did not keep them.
    #[serde(default)]
    pub epoch_loss: Option<Mean>,
}

/// A weighted mean in the making.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    /// With one more value.
    pub fn with(self, value: f64, weight: f64) -> Self {
        Self { sum: self.sum + value * weight, weight: self.weight + weight }
    }

    /// The mean, unless nothing has counted.
    pub fn value(self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

/// What a checkpoint has beside its tensors.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Header {
    /// Where to go on.
    pub progress: Progress,
    /// What a run must have in common with this one to go on from it.
    pub identity: Facts,
    /// What may change, with a warning.
    pub settings: Facts,
}

#[derive(Deserialize, Serialize)]
struct Versioned<H> {
    format: u32,
    #[serde(flatten)]
    header: H,
}

/// The file of a step.
pub fn path(folder: &Path, step: u64) -> PathBuf {
    folder.join(format!("step-{step}.safetensors"))
}

/// The steps that a folder has checkpoints of, in order.
pub fn steps(folder: &Path) -> Result<Vec<u64>> {
    let entries = folder.read_dir().map_err(|cause| error!(System, "cannot read {}\n  {cause}", folder.display()))?;
    let step = |entry: std::fs::DirEntry| {
        let step = entry.file_name().to_str()?.strip_prefix("step-")?.strip_suffix(".safetensors")?.parse().ok()?;
        (entry.path() == path(folder, step)).then_some(step)
    };
    let mut steps: Vec<u64> = entries.flatten().filter_map(step).collect();
    steps.sort_unstable();
    Ok(steps)
}

/// The order in which tensors are written: wide elements first, which keeps all aligned.
pub fn sort(tensors: &mut [(&str, &Type)]) {
    tensors.sort_by_key(|&(name, ty)| (usize::MAX - ty.dtype.size(), name));
}

/// Writes a checkpoint of these `tensors`, each of which `fetch` gives in its turn.
pub fn write(
    path: &Path,
    header: &Header,
    note: &Note,
    tensors: &[(&str, &Type)],
    mut fetch: impl FnMut(&str) -> Result<Array>,
) -> Result<()> {
    let header = serde_json::to_string(&Versioned { format: FORMAT, header }).expect("only strings and numbers");
    let mut index = Map::from_iter([("__metadata__".to_owned(), json!({ Note::KEY: note.to_json(), KEY: header }))]);
    let (checksum, mut end) = (Type::fixed(polyreme_core::DType::U8, &[4]), 0);
    for &(name, ty) in tensors.iter().chain([&(CHECKSUM, &checksum)]) {
        end += ty.bytes();
        let entry = json!({ "dtype": safetensors::dtype(ty.dtype), "shape": ty.shape.sizes(), "data_offsets": [end - ty.bytes(), end] });
        index.insert(name.to_owned(), entry);
    }
    let (mut index, mut refusal) = (serde_json::to_vec(&index).expect("only strings and numbers"), None);
    index.resize(index.len().next_multiple_of(8), b' ');
    let written = file::write(path, |file| {
        let mut crc = crc32fast::Hasher::new();
        let mut put = |bytes: &[u8]| {
            crc.update(bytes);
            file.write_all(bytes)
        };
        put(&(index.len() as u64).to_le_bytes())?;
        put(&index)?;
        for (name, _) in tensors {
            put(fetch(name).map_err(|error| io::Error::other(refusal.insert(error).clone()))?.bytes())?;
        }
        file.write_all(&crc.finalize().to_le_bytes())
    });
    refusal.map_or(written, Err)
}

pub(crate) fn verify(bytes: &[u8]) -> Result<()> {
    let whole = bytes.split_last_chunk().is_some_and(|(body, sum)| crc32fast::hash(body) == u32::from_le_bytes(*sum));
    ensure!(whole, Data, "its checksum is wrong, so it has been damaged; use an earlier checkpoint");
    Ok(())
}

/// Reads a checkpoint whose checksum is right. A version that is too new, or a file of another kind, is an error
/// of kind `Setting`.
pub fn read(path: &Path) -> Result<(Header, Vec<(String, Stored)>)> {
    file::read_as(path, Wanted::Checkpoint, |bytes| {
        let (tensors, metadata) = safetensors::parse(bytes)?;
        let broken = |cause: &dyn std::fmt::Display| damaged("a checkpoint", cause);
        let json = metadata.get(KEY).ok_or_else(|| broken(&"it has no header"))?;
        let Versioned::<serde_json::Value> { format, header } =
            serde_json::from_str(json).map_err(|cause| broken(&cause))?;
        ensure!(
            format <= FORMAT,
            Setting,
            "it has format {format}, and this version reads up to {FORMAT}; upgrade Polyreme"
        );
        Ok((serde_json::from_value(header).map_err(|cause| broken(&cause))?, tensors))
    })
}

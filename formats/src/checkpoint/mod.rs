//! Checkpoints: a safetensors file for each step, with the variables and where training stood.
//!
//! In format 1 it has all variables whole. In format 2 it has rank 0's pieces, and names a folder with a file of pieces
//! from each other rank. It gets its name last, and so commits those. The last four bytes of each file are a tensor too:
//! the CRC-32 of all before them.

mod read;
mod write;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use polyreme_core::{Result, error};
pub use read::Checkpoint;
pub(crate) use read::verify;
use serde::{Deserialize, Serialize};
pub use write::{Entry, draft};

use crate::file;

/// The key of the header in the file's metadata.
pub(crate) const KEY: &str = "polyreme.checkpoint";
pub(crate) const CHECKSUM: &str = "polyreme.checksum";
/// The newest version that is read.
const FORMAT: u32 = 2;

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
    /// The learning rate of the last step.
    #[serde(default)]
    pub rate: f64,
    /// The best evaluation so far, if the run watches for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best: Option<Best>,
}

/// The lowest loss of a run's evaluations.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Best {
    /// The step that it came after.
    pub step: u64,
    /// That loss.
    pub loss: f64,
    /// The evaluations since.
    pub since: u64,
    /// The step of the last of all.
    pub last_step: u64,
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

/// The other ranks' files of a checkpoint.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Parts {
    /// The name of their folder, which lies beside the checkpoint.
    pub folder: String,
    /// The ranks that have one.
    pub ranks: Vec<usize>,
    /// The variables that they have pieces of.
    pub variables: Vec<String>,
}

/// Which elements of a variable a tensor is, as a [`Part`](polyreme_core::ir::Part) says it.
#[derive(Deserialize, Serialize)]
struct Piece {
    of: String,
    shape: Vec<usize>,
    period: usize,
    stripe: Range<usize>,
    elements: Range<usize>,
}

/// What a file's metadata has.
#[derive(Deserialize, Serialize)]
struct Contents {
    format: u32,
    /// Only rank 0's file has one.
    #[serde(flatten)]
    header: Option<Header>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    parts: Option<Parts>,
    /// By the names of their tensors. The other tensors are whole variables.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pieces: BTreeMap<String, Piece>,
}

impl Parts {
    /// A name for the folder of a step. The `job` tells it from what a killed one has left.
    pub fn folder_name(step: u64, job: u64) -> String {
        format!("step-{step}.parts-{job:x}")
    }

    /// A rank's file, in a folder of checkpoints.
    pub fn path(&self, checkpoints: &Path, rank: usize) -> PathBuf {
        checkpoints.join(&self.folder).join(format!("rank-{rank}.safetensors"))
    }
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

/// Removes the folders of parts whose steps have no checkpoint, not even a damaged one.
pub fn remove_stray_parts(folder: &Path) -> Result<()> {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name();
        let step = name.to_str().and_then(|name| name.strip_prefix("step-")?.split_once(".parts-")?.0.parse().ok());
        let Some(checkpoint) = step.map(|step| path(folder, step)) else { continue };
        if !checkpoint.exists() && !checkpoint.with_extension("damaged").exists() {
            std::fs::remove_dir_all(entry.path()).map_err(|cause| file::unwritable(&entry.path(), cause))?;
        }
    }
    Ok(())
}

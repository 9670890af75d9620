//! Weights in one safetensors file, or in several with an index, as `transformers` saves a large model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use polyreme_core::{Deferred, Result, ensure, error};
use serde::Deserialize;

use crate::checkpoint::Checkpoint;
use crate::safetensors::Opened;
use crate::{Note, file, safetensors};

/// Those of one file and of an index in a folder. The first wins.
pub(crate) const NAMES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: BTreeMap<String, String>,
}

/// The weights of a file, an index, a folder that has either, or a checkpoint; and their note. None is read before it is
/// needed.
pub fn open(path: &Path) -> Result<(BTreeMap<String, Deferred>, Note)> {
    let Opened { tensors, note, has_pieces } = read(path)?;
    if !has_pieces {
        return Ok((tensors.into_iter().map(|(name, stored)| (name, stored.deferred())).collect(), note));
    }
    let mut checkpoint = Checkpoint::open(path)?;
    checkpoint.verify(|number| number > 0)?;
    checkpoint.variables.retain(|name, _| !name.starts_with("polyreme."));
    Ok((checkpoint.variables, note))
}

/// Only the note of those.
pub fn note(path: &Path) -> Result<Note> {
    Ok(read(path)?.note)
}

/// The tensors of a file, of an index, or of a folder that has either under its usual name.
pub(crate) fn read(path: &Path) -> Result<Opened> {
    if path.is_dir() {
        let found = NAMES.iter().map(|name| path.join(name)).find(|path| path.is_file());
        let missing =
            || error!(Data, "the folder {} has no {}; give the weights' file", path.display(), NAMES.join(" or "));
        return read(&found.ok_or_else(missing)?);
    }
    if file::extension(path) != "json" {
        return safetensors::read(path);
    }

    let Index { weight_map } = file::read(path, |bytes| {
        serde_json::from_slice(&bytes).map_err(|cause| error!(Data, "it is no index of safetensors files: {cause}"))
    })?;
    let mut tensors = BTreeMap::new();
    for shard in BTreeSet::from_iter(weight_map.values()) {
        let is_beside = Path::new(shard).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_beside, Data, "{} names {shard:?}, which lies outside its folder", path.display());
        let own = safetensors::read(&path.with_file_name(shard))?.tensors;
        tensors.extend(own.into_iter().filter(|(name, _)| weight_map.get(name) == Some(shard)));
    }
    for (name, shard) in &weight_map {
        ensure!(
            tensors.contains_key(name),
            Data,
            "{} puts {name:?} in {shard}, which lacks it; are the files of different saves?",
            path.display()
        );
    }
    Ok(Opened { tensors: tensors.into_iter().collect(), note: Note::default(), has_pieces: false })
}

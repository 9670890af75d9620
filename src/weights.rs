//! A model's weights and statistics, by name, and their file.

use std::collections::BTreeMap;
use std::path::Path;

use polyreme_core::{ensure, with_element};
use polyreme_formats::{Note, safetensors};

use crate::preset::Preset;
use crate::{Array, DataOptions, Element, Result};

/// Named arrays: what a model has learnt. Clones share their memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights {
    arrays: BTreeMap<String, Array>,
    pub(crate) note: Note,
}

impl Weights {
    /// How the data that they have been trained on was read.
    pub fn data_options(&self) -> DataOptions {
        DataOptions::of_note(self.note.clone())
    }

    /// Reads a `.safetensors` file, such as a PyTorch `state_dict`. Of one in several files, give the `.index.json` or the
    /// folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Preset::open(path.as_ref())?.into_weights()
    }

    /// Writes a `.safetensors` file, unless a weight is not finite.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_finite()?;
        let tensors = self.iter().map(|(name, array)| (name.to_owned(), array.clone().into())).collect();
        safetensors::write(path.as_ref(), tensors, &self.note)
    }

    /// The array of this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.arrays.get(name)
    }

    /// All arrays, ordered by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Array)> {
        self.arrays.iter().map(|(name, array)| (name.as_str(), array))
    }

    pub(crate) fn check_finite(&self) -> Result<()> {
        self.iter().try_for_each(|(name, array)| check_finite(name, array))
    }
}

pub(crate) fn check_finite(name: &str, array: &Array) -> Result<()> {
    let finite = with_element!(array.dtype(), T => array.as_slice::<T>()?.iter().all(|x| x.to_f64().is_finite()));
    ensure!(
        finite,
        Diverged,
        "the weight {name:?} is not finite, so nothing is saved; lower the learning rate, or clip the gradients"
    );
    Ok(())
}

impl<S: Into<String>> FromIterator<(S, Array)> for Weights {
    fn from_iter<I: IntoIterator<Item = (S, Array)>>(arrays: I) -> Self {
        Self { arrays: arrays.into_iter().map(|(name, array)| (name.into(), array)).collect(), note: Note::default() }
    }
}

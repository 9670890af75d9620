//! A model's weights and statistics, by name, and their file.

use std::collections::BTreeMap;
use std::path::Path;

use polyreme_core::ir::Type;
use polyreme_core::{bail, ensure, with_element};
use polyreme_formats::{Note, safetensors, state_dict};

use crate::{Array, Element, Result};

/// Named arrays: what a model has learnt. Clones share their memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights {
    arrays: BTreeMap<String, Array>,
    pub(crate) note: Note,
}

impl Weights {
    /// Reads a `.safetensors` file, such as a PyTorch `state_dict`. Of one in several files, give the `.index.json` or the
    /// folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (tensors, note) = state_dict::read(path.as_ref())?;
        Ok(Self {
            arrays: tensors.into_iter().map(|(name, stored)| Ok((name, stored.to_array()?))).collect::<Result<_>>()?,
            note,
        })
    }

    /// Writes a `.safetensors` file, unless a weight is not finite.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_finite()?;
        safetensors::write(path.as_ref(), self.iter(), &self.note)
    }

    /// The array of this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.arrays.get(name)
    }

    /// All arrays, ordered by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Array)> {
        self.arrays.iter().map(|(name, array)| (name.as_str(), array))
    }

    /// Those whose names are wanted.
    pub(crate) fn only(&self, is_wanted: impl Fn(&str) -> bool) -> Self {
        let mut weights = self.clone();
        weights.arrays.retain(|name, _| is_wanted(name));
        weights
    }

    /// The array for a model's weight. It has that weight's shape, and any element type.
    pub(crate) fn matching(&self, name: &str, ty: &Type) -> Result<&Array> {
        let Some(array) = self.get(name) else {
            let some: Vec<&String> = self.arrays.keys().take(6).collect();
            bail!(
                Data,
                "the given weights have no {name:?}; are they of another model? Their names begin with {some:?}"
            )
        };
        let given = Type::fixed(array.dtype(), array.shape());
        ensure!(
            given.shape == ty.shape,
            Data,
            "the model's {name:?} is {ty}, but the given weights have {given}; are they of another model or data?"
        );
        Ok(array)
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

//! The weights that a model starts from. Those of a file are read only when, and as far as, a place needs them.

use std::collections::BTreeMap;
use std::path::Path;

use globset::GlobMatcher;
use polyreme_core::ir::Type;
use polyreme_core::{Deferred, bail, ensure};
use polyreme_formats::{Note, state_dict};

use crate::glob::{glob, matches_any};
use crate::{Result, Weights};

#[derive(Clone, Default)]
pub(crate) struct Preset {
    pub values: BTreeMap<String, Deferred>,
    pub note: Note,
    /// The model's weights that keep their own first values.
    pub skipped: Vec<GlobMatcher>,
}

impl Preset {
    pub fn open(path: &Path) -> Result<Self> {
        let (values, note) = state_dict::open(path)?;
        Ok(Self { values, note, skipped: Vec::new() })
    }

    /// Without the weights that match a glob.
    pub fn without(mut self, pattern: &str) -> Result<Self> {
        let glob = glob(pattern)?;
        self.values.retain(|name, _| !glob.is_match(name));
        self.skipped.push(glob);
        Ok(self)
    }

    /// Whether the model may give other classes than the weights were trained on.
    pub fn is_partial(&self) -> bool {
        !self.skipped.is_empty()
    }

    /// Whether it leaves out a weight that goes by any of these names.
    pub fn skips(&self, names: &[String]) -> bool {
        self.skipped.iter().any(|glob| matches_any(glob, names))
    }

    pub fn shape(&self, name: &str) -> Option<Vec<usize>> {
        Some(self.values.get(name)?.ty().shape.sizes())
    }

    /// The value for a model's weight, in that weight's type.
    pub fn matching(&self, name: &str, ty: &Type) -> Result<Deferred> {
        let Some(value) = self.values.get(name) else {
            let some: Vec<&String> = self.values.keys().take(6).collect();
            bail!(
                Data,
                "the given weights have no {name:?}; are they of another model? Their names begin with {some:?}"
            )
        };
        let given = value.ty();
        ensure!(
            given.shape == ty.shape,
            Data,
            "the model's {name:?} is {ty}, but the given weights have {given}; are they of another model or data?\n  \
             to train a new head, leave its weights out with --skip-weights"
        );
        Ok(value.clone().cast(ty.dtype))
    }

    /// Reads all.
    pub fn into_weights(self) -> Result<Weights> {
        let mut weights: Weights =
            self.values.into_iter().map(|(name, value)| Ok((name, value.make()?))).collect::<Result<_>>()?;
        weights.note = self.note;
        Ok(weights)
    }
}

impl From<&Weights> for Preset {
    fn from(weights: &Weights) -> Self {
        let values = weights.iter().map(|(name, array)| (name.to_owned(), array.clone().into())).collect();
        Self { values, note: weights.note.clone(), skipped: Vec::new() }
    }
}

//! Weights with a rate or a decay of their own.

use globset::GlobMatcher;

use crate::Result;
use crate::glob::{glob, matches_any};

/// The weights whose names match a glob, with what differs for them. The schedule and the clipping are those of all.
///
/// ```
/// use polyreme::optim::{ParameterGroup, Optimizer};
///
/// let optimizer = Optimizer::adamw(1e-4).weight_decay(0.1).group(ParameterGroup::new("head.*").rate(1e-3)).no_decay("*.bias");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ParameterGroup {
    pub(super) glob: String,
    pub(super) rate: Option<f64>,
    pub(super) weight_decay: Option<f64>,
}

impl ParameterGroup {
    /// One in which nothing differs yet.
    pub fn new(glob: impl Into<String>) -> Self {
        Self { glob: glob.into(), rate: None, weight_decay: None }
    }

    /// Sets its learning rate.
    pub fn rate(self, rate: f64) -> Self {
        Self { rate: Some(rate), ..self }
    }

    /// Sets its weight decay.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }
}

pub(super) struct Groups<'a>(Vec<Compiled<'a>>);

struct Compiled<'a> {
    matcher: GlobMatcher,
    group: &'a ParameterGroup,
}

impl<'a> Groups<'a> {
    pub fn new(groups: &'a [ParameterGroup]) -> Result<Self> {
        let mut compiled = Vec::new();
        for group in groups {
            compiled.push(Compiled { matcher: glob(&group.glob)?, group });
        }
        Ok(Self(compiled))
    }

    /// A setting of the last group that has it, for a weight that goes by these names.
    pub fn setting(&self, names: &[String], of: fn(&ParameterGroup) -> Option<f64>) -> Option<f64> {
        let matching = self.0.iter().filter(|compiled| matches_any(&compiled.matcher, names));
        matching.rev().find_map(|compiled| of(compiled.group))
    }
}

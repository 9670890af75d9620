//! How the learning rate changes over the steps.

use std::f64::consts::PI;

use crate::{Result, Tensor};

/// How the learning rate falls once the warm-up is over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// It does not.
    #[default]
    Constant,
    /// Along half a cosine, to reach zero just after the last step.
    Cosine,
    /// Along a line, to reach zero just after the last step.
    Linear,
}

impl Schedule {
    /// The share of the full rate at `step`, counted from 1. Step `n` of the warm-up has `n / warmup`.
    pub(super) fn factor(self, step: &Tensor, warmup: u64, steps: u64) -> Result<Tensor> {
        let rising = (step / warmup.max(1) as f64)?.minimum(1.0)?;
        let done = ((step - (warmup as f64 + 1.0))? / steps.saturating_sub(warmup).max(1) as f64)?
            .maximum(0.0)?
            .minimum(1.0)?;
        match self {
            Self::Constant => Ok(rising),
            Self::Cosine => rising * (((done * PI)?.cos()? + 1.0)? / 2.0)?,
            Self::Linear => rising * (1.0 - done)?,
        }
    }
}

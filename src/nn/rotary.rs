//! Rotary position embedding.

use polyreme_core::{ensure, ops};

use crate::{Array, DType, Result, Tensor};

/// Turns each pair of features by an angle that grows with the position. A feature of the first half pairs with its twin
/// in the second, as in `transformers`.
///
/// It holds the angles' sines and cosines, so make one for all layers.
#[derive(Clone, Debug)]
pub struct Rotary {
    cos: Tensor,
    sin: Tensor,
}

impl Rotary {
    /// The usual radians a position for each pair of `features`: from 1 down to nearly 1 / `base`.
    pub fn frequencies(features: usize, base: f64) -> Vec<f32> {
        let exponents = (0..features).step_by(2).map(|feature| feature as f32 / features as f32);
        exponents.map(|exponent| 1.0 / base.powf(exponent.into()) as f32).collect()
    }

    /// For the `[batch, length]` positions of some tokens, and a frequency for each pair of features.
    #[track_caller]
    pub fn new(positions: &Tensor, frequencies: &[f32]) -> Result<Self> {
        let _layer = positions.graph().layer("rotary");
        ensure!(positions.rank() == 2, Invalid, "positions are [batch, length], not {}", positions.ty());
        let frequencies = Tensor::from(Array::new(&[2 * frequencies.len()], &frequencies.repeat(2))?);
        let angles = (positions.cast(DType::F32)?.unsqueeze(2)?.unsqueeze(3)? * frequencies)?;
        Ok(Self { cos: angles.cos()?, sin: angles.sin()? })
    }

    /// Applies it to queries or keys of `[batch, length, heads, features]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.apply(ops::Rotary { transposed: false }, &[&self.cos.cast(x.dtype())?, &self.sin.cast(x.dtype())?])
    }
}

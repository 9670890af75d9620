//! Layers on the last axis, or on each element.

use polyreme_core::ops::{Dropout, MatMul};

use super::Affine;
use crate::graph::LinearLayer;
use crate::{DType, Init, Result, Tensor};

/// `x · weightᵀ + bias`, on the last axis.
#[derive(Clone, Debug)]
#[must_use]
pub struct Linear {
    affine: Affine,
}

impl Linear {
    /// A layer with a bias.
    pub fn new(name: impl Into<String>, outputs: usize) -> Self {
        Self { affine: Affine::new(name.into(), outputs) }
    }

    /// Sets whether it has a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { affine: Affine { bias, ..self.affine } }
    }

    /// Scales the weight's first values, which are uniform within 1/√inputs. A gain of √6 is He's, for a ReLU.
    pub fn gain(self, gain: f64) -> Self {
        Self { affine: Affine { gain, ..self.affine } }
    }

    /// Sets whether the weight is `[inputs, outputs]`, as in GPT-2. By default it is `[outputs, inputs]`.
    pub fn inputs_first(self, inputs_first: bool) -> Self {
        Self { affine: Affine { inputs_first, ..self.affine } }
    }

    /// Applies it to `[rows.., inputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _layer = x.graph().layer(&self.affine.name);
        let Affine { ref name, outputs, inputs_first, .. } = self.affine;
        let inputs = x.size(-1)?;
        let weight = format!("{name}.weight");
        x.graph().note_linear(LinearLayer { weight, module: name.clone(), inputs, outputs, inputs_first });

        let op = MatMul { transpose_left: false, transpose_right: !inputs_first };
        self.affine.apply(x.graph(), &[inputs], |weights| x.apply(op, weights))
    }
}

/// A table with a vector for each token.
#[derive(Clone, Debug)]
#[must_use]
pub struct Embedding {
    name: String,
    shape: [usize; 2],
    padding: Option<usize>,
}

impl Embedding {
    /// A table of `tokens` vectors of `width` numbers.
    pub fn new(name: impl Into<String>, tokens: usize, width: usize) -> Self {
        Self { name: name.into(), shape: [tokens, width], padding: None }
    }

    /// Sets the token whose vector gets no gradient from this layer.
    pub fn padding(self, token: usize) -> Self {
        Self { padding: Some(token), ..self }
    }

    /// Looks up integers of any shape. A token out of range is an error when it runs.
    #[track_caller]
    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let _layer = tokens.graph().layer(&self.name);
        let table = tokens.graph().parameter(&format!("{}.weight", self.name), &self.shape, Init::Normal(1.0))?;
        let tokens = if tokens.dtype().is_float() { tokens.clone() } else { tokens.cast(DType::I64)? };
        let vectors = table.take(0, &tokens)?;
        match self.padding {
            Some(token) => tokens.equal(token as f64)?.unsqueeze(-1)?.where_cond(&vectors.detach()?, &vectors),
            None => Ok(vectors),
        }
    }
}

/// In training mode, zeroes each element with chance `rate` and scales the others to keep the mean.
#[track_caller]
pub fn dropout(x: &Tensor, rate: f64) -> Result<Tensor> {
    if rate == 0.0 || !x.graph().is_training() {
        return Ok(x.clone());
    }
    let (key, stream) = x.graph().random(1)?;
    x.apply(Dropout { rate, stream, batch_axis: None }, &[&key])
}

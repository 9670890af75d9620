//! Attention.

use polyreme_core::ensure;
use polyreme_core::ops::PlainAttention;

use super::Linear;
use crate::{Dim, Result, Tensor};

/// Scaled dot-product attention over `[any axes.., positions, features]`. If `causal`, no position sees a later one.
///
/// Its memory is linear in the positions, and their axis may be a name, such as `"length"`.
#[track_caller]
pub fn attention(query: &Tensor, key: &Tensor, value: &Tensor, causal: bool) -> Result<Tensor> {
    let scale = 1.0 / (query.size(-1)? as f64).sqrt();
    query.apply(PlainAttention { scale, causal }, &[key, value])
}

/// Multi-head self-attention: the linear layers `name.qkv`, which has no bias, and `name.mix`, around [`attention`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SelfAttention {
    name: String,
    heads: usize,
    causal: bool,
}

impl SelfAttention {
    /// A layer in which each position sees all.
    pub fn new(name: impl Into<String>, heads: usize) -> Self {
        Self { name: name.into(), heads, causal: false }
    }

    /// Sets whether each position sees only itself and earlier ones.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Applies it to `[batch, positions, width]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Self { name, heads, causal } = self;
        let shape = x.shape();
        let _layer = x.graph().layer(name);
        let width = x.size(-1)?;
        let fits = shape.len() == 3 && width.checked_rem(*heads) == Some(0);
        ensure!(fits, Invalid, "{name} needs [batch, positions, a multiple of its {heads} heads], not {}", x.ty());
        let qkv = Linear::new(format!("{name}.qkv"), 3 * width).bias(false).forward(x)?;
        let by_head = |part: &Tensor| {
            part.reshape(&[shape[0], shape[1], Dim::Fixed(*heads), Dim::Fixed(width / heads)])?.transpose(1, 2)
        };
        let parts = qkv.split(-1, &[width; 3])?.iter().map(by_head).collect::<Result<Vec<_>>>()?;
        let attended = attention(&parts[0], &parts[1], &parts[2], *causal)?;
        Linear::new(format!("{name}.mix"), width).forward(&attended.transpose(1, 2)?.reshape(&shape)?)
    }
}

//! Layers, with PyTorch's formulas, first values and names for their weights.
//!
//! A layer is plain data: a name and its settings. It takes the size of its input from the tensor that it is given,
//! and keeps its weights in that tensor's graph, as `name.weight` and `name.bias`. Two uses of a name share them.
//! Images are `[batch, channels, spatial axes..]`.

mod attention;
mod dense;
mod norm;
mod window;

pub use attention::{SelfAttention, attention};
pub use dense::{Embedding, Linear, dropout};
pub use norm::{BatchNorm, LayerNorm};
pub use window::{Conv, Pool};

use crate::{Graph, Init, Result, Tensor};

/// What linear layers and convolutions share: a weight whose first axis is the outputs, and perhaps a bias.
#[derive(Clone, Debug)]
struct Affine {
    name: String,
    outputs: usize,
    bias: bool,
    gain: f64,
}

impl Affine {
    fn new(name: String, outputs: usize) -> Self {
        Self { name, outputs, bias: true, gain: 1.0 }
    }

    /// Declares the weights, with `inputs` as the shape of each output's, and applies `op` to them.
    fn apply(&self, graph: &Graph, inputs: &[usize], op: impl FnOnce(&[&Tensor]) -> Result<Tensor>) -> Result<Tensor> {
        let Self { name, outputs, bias, gain } = self;
        let bound = 1.0 / inputs.iter().map(|&size| size.max(1) as f64).product::<f64>().sqrt();
        let weight =
            graph.parameter(&format!("{name}.weight"), &[&[*outputs], inputs].concat(), Init::Uniform(gain * bound))?;
        let bias =
            bias.then(|| graph.parameter(&format!("{name}.bias"), &[*outputs], Init::Uniform(bound))).transpose()?;
        op(&[&weight].into_iter().chain(&bias).collect::<Vec<_>>())
    }
}

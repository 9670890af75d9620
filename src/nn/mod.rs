//! Layers, with PyTorch's formulas, first values and names for their weights.
//!
//! A layer is plain data: a name and its settings. It takes the size of its input from the tensor that it is given,
//! and keeps its weights in that tensor's graph, as `name.weight` and `name.bias`. Two uses of a name share them.
//! Images are `[batch, channels, spatial axes..]`.

mod attention;
mod causal;
mod dense;
mod norm;
mod recurrent;
mod rotary;
mod upsample;
mod window;

pub use attention::{SelfAttention, attention};
pub use causal::{CausalAttention, KvCache};
pub use dense::{Embedding, Linear, dropout};
pub use norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use recurrent::Recurrent;
pub use rotary::Rotary;
pub use upsample::Upsample;
pub use window::{Conv, ConvTranspose, Pool};

use crate::{Graph, Init, Result, Tensor};

/// What linear layers and convolutions share: a weight whose first axis is the outputs, and perhaps a bias.
#[derive(Clone, Debug)]
struct Affine {
    name: String,
    outputs: usize,
    bias: bool,
    gain: f64,
    /// Whether the weight has the outputs on its last axis instead.
    inputs_first: bool,
}

impl Affine {
    fn new(name: String, outputs: usize) -> Self {
        Self { name, outputs, bias: true, gain: 1.0, inputs_first: false }
    }

    /// Declares the weights, with `inputs` as the shape of each output's, and applies `op` to them.
    fn apply(&self, graph: &Graph, inputs: &[usize], op: impl FnOnce(&[&Tensor]) -> Result<Tensor>) -> Result<Tensor> {
        let Self { name, outputs, bias, gain, inputs_first } = self;
        let bound = 1.0 / inputs.iter().map(|&size| size.max(1) as f64).product::<f64>().sqrt();
        let shape = if *inputs_first { [inputs, &[*outputs]].concat() } else { [&[*outputs], inputs].concat() };
        let weight = graph.parameter(&format!("{name}.weight"), &shape, Init::Uniform(gain * bound))?;
        let bias =
            bias.then(|| graph.parameter(&format!("{name}.bias"), &[*outputs], Init::Uniform(bound))).transpose()?;
        op(&[&weight].into_iter().chain(&bias).collect::<Vec<_>>())
    }
}

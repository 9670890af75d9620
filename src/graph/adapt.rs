//! Gives a weight its adapter where it is declared, so that any model can have them.

use polyreme_core::ops::Adapted;
use polyreme_formats::peft::FACTORS;

use super::{Graph, Role, Weight};
use crate::{Init, Result};

/// A weight that a product takes as its matrix.
#[derive(Clone, Debug)]
pub(crate) struct LinearLayer {
    /// The weight's name.
    pub weight: String,
    /// The layer's, as PyTorch has it.
    pub module: String,
    pub inputs: usize,
    pub outputs: usize,
    /// Whether the weight is `[inputs, outputs]`.
    pub inputs_first: bool,
}

impl Graph {
    /// Keeps the linear layers in the order of their first use.
    pub(crate) fn note_linear(&self, layer: LinearLayer) {
        let layers = &mut self.state().linear_layers;
        if layers.iter().all(|known| known.weight != layer.weight) {
            layers.push(layer);
        }
    }

    /// The weight as the model is to compute with it.
    #[track_caller]
    pub(super) fn adapt(&self, weight: Weight) -> Result<Weight> {
        let Some(adapters) = self.state().settings.adapters.clone() else { return Ok(weight) };
        let Some(layer) = adapters.layers.get(&weight.names[0]) else { return Ok(weight) };
        let adapter = &adapters.adapter;

        let [down, up] = match adapter.layers.get(&layer.module) {
            Some(factors) => factors.clone().map(Init::Array),
            None => [Init::Uniform(1.0 / (layer.inputs as f64).sqrt()), Init::Constant(0.0)],
        };
        let [down_name, up_name] = FACTORS.map(|end| [format!("{}{end}", layer.module)]);
        let down = self.weight(&down_name, &[adapter.rank, layer.inputs], down, Some(Role::Learns))?;
        let up = self.weight(&up_name, &[layer.outputs, adapter.rank], up, Some(Role::Learns))?;

        let op = Adapted { scale: adapter.scale(), inputs_first: layer.inputs_first };
        Ok(Weight { tensor: weight.tensor.apply(op, &[&down.tensor, &up.tensor])?, ..weight })
    }
}

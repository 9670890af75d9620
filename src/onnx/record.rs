//! Records an imported model in a graph: its weights, and one op for its nodes.

use std::collections::{HashMap, HashSet};

use polyreme_core::bail;
use polyreme_core::ops::Squashing;
use polyreme_formats::onnx::{Decision, Float, Imported, Port, Wanted};

use super::{Onnx, inputs};
use crate::graph::{LinearLayer, Role, Weight};
use crate::host::cpu;
use crate::{Array, Batch, Graph, Loss, Model, Result, Tensor};

/// What is recorded of a model.
struct Recording {
    /// The name of the tensor that is wanted.
    output: String,
    /// Whether that is the loss.
    is_loss: bool,
    /// The sizes that batches will have, if those are known.
    batch_sizes: Vec<usize>,
}

/// What a model gives.
struct Recorded {
    output: Tensor,
    /// What has made it, if it holds probabilities.
    squashing: Option<Squashing>,
    /// What a loss is a mean over, if not the rows.
    count: Option<Tensor>,
}

impl Model for Onnx {
    fn forward(&self, batch: &Batch) -> Result<Tensor> {
        let own_loss = if let Loss::Output(name) = batch.loss { Some(name) } else { None };
        let name = self.trainable.output(own_loss.or(self.output.as_ref()).map(String::as_str))?.name;
        let recording =
            Recording { output: name.clone(), is_loss: own_loss.is_some(), batch_sizes: batch.sizes.clone() };
        let Recorded { output, squashing, count } =
            self.record(batch.graph(), recording, |ports| inputs::bind(ports, batch))?;
        if let Some(count) = count {
            batch.count.get_or_init(|| count);
        }

        let squashing = squashing.map(|Squashing { squash, origin }| (squash, origin.label()));
        match squashing.or_else(|| self.trainable.squashing_behind(&name)) {
            Some((squash, node)) => batch.logits(output, squash, &node),
            None => Ok(output),
        }
    }

    fn as_onnx(&self) -> Option<&Onnx> {
        Some(self)
    }
}

impl Onnx {
    /// Records the model on tensors of a graph, by the names of its inputs, and gives its output. Its weights
    /// become the graph's. The first axis of each input must be `"batch"`, and any other may have a name too, such as
    /// `"length"`: one program then serves all lengths.
    pub fn apply(&self, inputs: &[(&str, &Tensor)]) -> Result<Tensor> {
        let Some((_, first)) = inputs.first() else { bail!(Invalid, "{} needs an input", self.network().file) };
        first.graph().check_recording("an imported model")?;
        let output = self.trainable.output(self.output.as_deref())?.name;
        let recording = Recording { output, is_loss: false, batch_sizes: Vec::new() };
        let bind = |ports: &[Port]| ports.iter().map(|port| inputs::find(port, inputs)).collect();
        Ok(self.record(first.graph(), recording, bind)?.output)
    }

    /// `sources` has the position of each name's first use.
    fn note_linear_layers(&self, graph: &Graph, sources: &HashMap<&str, usize>) {
        let mut layers = self.trainable.linear_layers();
        layers.retain(|layer| sources.contains_key(&*layer.float.names[0]));
        layers.sort_by_key(|layer| sources[&*layer.float.names[0]]);
        for layer in layers {
            let shape = layer.float.stored.shape();
            graph.note_linear(LinearLayer {
                weight: layer.float.names[0].clone(),
                module: layer.module,
                inputs: shape[usize::from(!layer.inputs_first)],
                outputs: shape[usize::from(layer.inputs_first)],
                inputs_first: layer.inputs_first,
            });
        }
    }

    /// `bind` gives a tensor for each input that the output needs.
    fn record(
        &self,
        graph: &Graph,
        recording: Recording,
        bind: impl FnOnce(&[Port]) -> Result<Vec<Tensor>>,
    ) -> Result<Recorded> {
        self.network().check_supported_for(&recording.output)?;
        let preset = graph.state().settings.preset.take();
        graph.state().settings.preset = preset.map(|weights| self.file_weights(&weights)).transpose()?;
        let sources = self.trainable.sources(&recording.output);
        let _section = graph.section(&self.network().file);
        let ports: Vec<_> =
            self.network().inputs().into_iter().filter(|port| sources.contains_key(&*port.name)).collect();
        let mut inputs: Vec<(String, Tensor)> = ports.iter().map(|port| port.name.clone()).zip(bind(&ports)?).collect();
        let mut floats: Vec<&Float> = self
            .trainable
            .floats
            .iter()
            .filter(|float| float.decision != Decision::Constant && sources.contains_key(&*float.names[0]))
            .collect();
        // Gradients are ready in the reverse of this order, and buckets are filled in it.
        floats.sort_by_key(|float| sources[&*float.names[0]]);
        self.note_linear_layers(graph, &sources);
        let declare = |float: &Float| {
            let stored = &float.stored;
            let role = match float.decision {
                Decision::Statistic => Some(Role::Statistic),
                Decision::StandIn => Some(Role::Frozen),
                _ => None,
            };
            graph.weight_from(&float.names, stored.dtype(), stored.shape(), role, || Ok(Some(stored.deferred())))
        };
        let weights: Vec<Weight> = floats.into_iter().map(declare).collect::<Result<_>>()?;
        inputs.extend(weights.iter().map(|weight| (weight.names[0].clone(), weight.tensor.clone())));
        let training = graph.is_training();
        let having = |role| weights.iter().filter(move |weight| training && weight.role == role);
        let mut learning: HashSet<String> = having(Role::Learns).map(|weight| weight.names[0].clone()).collect();
        for mean in self.trainable.means_of_weightless_norms() {
            if training && graph.state().settings.selection.learns(&mean.names) {
                learning.insert(mean.names[0].clone());
            }
        }
        for warning in self.warnings(&learning) {
            graph.warn(warning);
        }

        let (key, stream) =
            if training { graph.random(Imported::STREAMS)? } else { (Array::new(&[2], &[0i64; 2])?.into(), 0) };
        let wanted = Wanted {
            output: recording.output.clone(),
            is_loss: recording.is_loss,
            inputs: inputs.iter().map(|(name, tensor)| (name.clone(), tensor.ty())).collect(),
            learning: training.then_some(learning),
            statistics: having(Role::Statistic).map(|weight| weight.names[0].clone()).collect(),
            stream,
            batch_sizes: recording.batch_sizes.clone(),
        };
        let op = Imported::new(self.network().clone(), cpu()?, wanted)?;
        graph.state().mixing = op.mixing.clone();
        let squashing = op.squashing.clone();
        let has_count = op.has_count;
        let mut outputs = graph
            .apply(&inputs.iter().map(|(_, tensor)| tensor).chain([&key]).collect::<Vec<_>>(), |b, inputs| {
                b.apply_all(op, inputs)
            })?;
        having(Role::Statistic).zip(&outputs[1..]).try_for_each(|(weight, updated)| weight.variable.store(updated))?;
        let count = outputs.pop_if(|_| has_count);
        Ok(Recorded { output: outputs.remove(0), squashing, count })
    }
}

//! What an exporter has taken out of a model, as far as the file shows it. Training cannot bring it back.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::super::proto::{Node, lookup};
use super::names::{folded_sources, module};
use super::parameters::{is_folded_with_norm, module_of};
use super::torch::{Signature, TorchCall};
use super::{Decision, Detached, Float, Trainable, Wiring};

/// Parts of the module paths of models that have dropout unless they are told otherwise: PyTorch's transformer layers,
/// and BERT, DistilBERT, GPT-2 and T5 with their kin.
const WITH_DROPOUT: [&str; 5] =
    ["self_attn.out_proj", "attention.self.query", "attention.q_lin", "attn.c_attn", "DenseReluDense"];

impl Trainable {
    /// The parameters that the model used and that are no weights here, if the file tells.
    pub fn lost(&self) -> Vec<&str> {
        let graph = self.network.graph();
        let mut present = HashSet::new();
        for (float, parameters) in self.parameters().unwrap_or_default() {
            present.insert(float.names[0].clone());
            if float.decision == Decision::Weight {
                present.extend(float.names.iter().cloned());
                present.extend(parameters.into_iter().map(|parameter| parameter.name));
            }
        }

        let calls = Vec::from_iter(graph.nodes.iter().filter_map(TorchCall::of));
        let arguments: HashSet<&str> = calls.iter().flat_map(|call| call.tensor_arguments()).collect();
        let folded: HashSet<&str> = graph.values.iter().flat_map(folded_sources).collect();
        // A product with a parameter that is 1, or a sum with one that is 0, is gone, but a later call still names it.
        let results: HashSet<&str> = calls.iter().filter_map(|call| call.result()).collect();
        let is_arithmetic = |name: &str| ["add", "sub", "mul", "div"].contains(&name.split('_').next().unwrap_or(name));
        let has_gap = arguments.iter().any(|argument| is_arithmetic(argument) && !results.contains(argument));
        // Only optimising takes parameters away, and it leaves no `Constant` node.
        let has_gap = has_gap && graph.nodes.iter().all(|node| node.operator != "Constant");
        let modules: HashSet<String> = graph.nodes.iter().map(|node| module(node).unwrap_or_default()).collect();

        let mut entries = Signature::new(graph).entries;
        entries.retain(|entry| {
            let may_be_gone = has_gap && modules.contains(module_of(entry.name));
            let was_used = arguments.contains(entry.argument) || folded.contains(entry.name) || may_be_gone;
            entry.is_parameter && was_used && !present.contains(entry.name)
        });
        entries.into_iter().map(|entry| entry.name).collect()
    }

    /// The weights into which the exporter has folded a batch norm.
    pub fn folded_with_norms(&self) -> Vec<&str> {
        let nodes = self.network.graph().nodes.iter();
        nodes.filter(|node| self.is_from_pytorch() && is_folded_with_norm(node)).map(|node| node.input(1)).collect()
    }

    /// The parameters of those batch norms, if the file tells.
    pub fn folded_norms(&self) -> Vec<&str> {
        let graph = self.network.graph();
        let calls = graph.nodes.iter().filter(|node| is_folded_with_norm(node)).filter_map(TorchCall::of);
        let arguments: HashSet<&str> = calls.flat_map(TorchCall::tensor_arguments).collect();
        let entries = Signature::new(graph).entries.into_iter();
        entries.filter(|entry| arguments.contains(entry.argument)).map(|entry| entry.name).collect()
    }

    /// A node that was given a detached tensor, if the file does not show which.
    pub fn lost_detach(&self) -> Option<String> {
        Detached::new(self.network.graph()).unclear.map(Node::title)
    }

    /// What shows that the model may have had dropout, if the file has none.
    pub fn sign_of_dropout(&self) -> Option<String> {
        let graph = self.network.graph();
        let is_random =
            |node: &Node| node.operator.starts_with("Random") || ["Dropout", "Bernoulli"].contains(&&*node.operator);
        if !self.is_from_pytorch() || Wiring::new(graph).makers.values().copied().any(is_random) {
            return None;
        }
        let mut names = self.floats.iter().flat_map(|float| &float.names);
        if let Some(name) = names.find(|name| WITH_DROPOUT.iter().any(|part| name.contains(part))) {
            return Some(format!("models with a layer such as {:?} mostly have some", module_of(name)));
        }
        if let Some(layer) = self.layer_without_nodes() {
            return Some(format!("the layer {layer:?} has left no node, as dropout does"));
        }
        let traces = graph.nodes.iter().filter_map(|node| lookup(&node.metadata, "pkg.torch.onnx.stack_trace"));
        let mut code = traces.flat_map(|trace| trace.lines()).filter(|line| !line.trim().starts_with("File "));
        let calls_dropout = |line: &&str| line.contains("dropout(") || line.contains("drop(");
        code.find(calls_dropout).map(|line| format!("the model's code has the line {:?}", line.trim()))
    }

    /// A number that is missing between those of the layers of an `nn.Sequential`.
    fn layer_without_nodes(&self) -> Option<String> {
        let graph = self.network.graph();
        let mut paths = Vec::from_iter(graph.nodes.iter().filter_map(module));
        paths.extend(Signature::new(graph).entries.iter().map(|entry| module_of(entry.name).to_owned()));
        // The older exporter keeps no word of a batch norm that it has folded into the layer before.
        let folded = graph.nodes.iter().filter(|node| is_folded_with_norm(node) && TorchCall::of(node).is_none());
        let before_norms: HashSet<String> = folded.filter_map(module).collect();

        let mut sequences = BTreeMap::<String, BTreeSet<u32>>::new();
        for path in &paths {
            let mut prefix = String::new();
            for part in path.split('.') {
                if let Ok(number) = part.parse() {
                    sequences.entry(prefix.clone()).or_default().insert(number);
                }
                prefix += &format!("{part}.");
            }
        }
        sequences.iter().find_map(|(prefix, numbers)| {
            let mut before_gaps = numbers.iter().zip(numbers.iter().skip(1)).filter(|&(one, next)| next - one > 1);
            let (before, _) = before_gaps.find(|(one, _)| !before_norms.contains(&format!("{prefix}{one}")))?;
            Some(format!("{prefix}{}", before + 1))
        })
    }

    /// Each embedding that has one row of zeros, and that row, where the file cannot say whether it is for padding.
    pub fn zero_rows(&self, among: &HashSet<String>) -> Vec<(&Float, usize)> {
        let wiring = Wiring::new(self.network.graph());
        let zero_row = |float: &Float| {
            let &[rows @ (2..), (2..)] = float.stored.shape() else { return None };
            let is_lookup = |&(node, index): &(&Node, usize)| {
                node.operator == "Gather" && index == 0 && TorchCall::of(node).is_none()
            };
            wiring.final_users(&float.names[0]).iter().find(|user| is_lookup(user))?;
            let bytes = float.stored.bytes();
            let is_zero =
                |&row: &usize| bytes[row * (bytes.len() / rows)..][..bytes.len() / rows].iter().all(|&byte| byte == 0);
            let mut zero_rows = (0..rows).filter(is_zero);
            zero_rows.next().filter(|_| zero_rows.next().is_none())
        };
        let weights = self.weights().filter(|float| self.is_from_pytorch() && among.contains(&float.names[0]));
        weights.filter_map(|float| Some((float, zero_row(float)?))).collect()
    }

    /// The layers of a Keras model that have a kernel and no bias. TensorFlow removes a bias that is all zeros.
    pub fn layers_without_bias(&self, among: &HashSet<String>) -> Vec<&str> {
        let graph = self.network.graph();
        if !self.network.producer().starts_with("tf2onnx") {
            return Vec::new();
        }
        let wiring = Wiring::new(graph);
        let mut layers = Vec::new();
        for float in self.weights().filter(|float| among.contains(&float.names[0])) {
            // As in "model/dense/Cast/ReadVariableOp:0".
            let Some(layer) =
                float.names[0].strip_suffix("/ReadVariableOp:0").and_then(|name| Some(name.rsplit_once('/')?.0))
            else {
                continue;
            };
            let is_in_layer = |node: &&Node| node.name.strip_prefix(layer).is_some_and(|rest| rest.starts_with('/'));
            let has_bias = graph.nodes.iter().filter(is_in_layer).any(|node| node.operator == "Add");
            // A norm that follows has a shift of its own.
            let needs_bias = |&(node, _): &(&Node, usize)| {
                let is_normalized = wiring.users(node.output(0)).iter().any(|(next, _)| next.name.contains("norm"));
                ["MatMul", "Gemm", "Conv", "ConvTranspose"].contains(&&*node.operator)
                    && node.input(2).is_empty()
                    && !is_normalized
            };
            if !has_bias && wiring.final_users(&float.names[0]).iter().any(needs_bias) {
                layers.push(layer);
            }
        }
        layers.sort_unstable();
        layers
    }
}

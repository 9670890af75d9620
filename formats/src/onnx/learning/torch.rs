//! What PyTorch's present exporter notes about the model that a file was made of.

use std::collections::HashMap;

use super::super::proto::{Graph, Node, lookup};
use super::names::slot_name;

/// The call that a node came from, as in `%y : [num_users=1] = call_function[target=torch.ops.aten.relu.default](args =
/// (%x,), kwargs = {})`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct TorchCall<'a>(&'a str);

impl<'a> TorchCall<'a> {
    pub fn of(node: &'a Node) -> Option<Self> {
        lookup(&node.metadata, "pkg.torch.onnx.fx_node").map(|text| Self(text))
    }

    pub fn is_of(self, function: &str) -> bool {
        self.0.contains(&format!("target=torch.ops.aten.{function}."))
    }

    /// In any of its forms, for training or not.
    pub fn is_batch_norm(self) -> bool {
        let function = self.0.split_once("target=").and_then(|(_, rest)| rest.split(']').next());
        function.is_some_and(|function| function.contains("batch_norm"))
    }

    fn names(self) -> impl Iterator<Item = &'a str> {
        let name = |rest: &'a str| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next();
        self.0.split('%').skip(1).filter_map(name)
    }

    pub fn result(self) -> Option<&'a str> {
        self.names().next()
    }

    pub fn tensor_arguments(self) -> impl Iterator<Item = &'a str> {
        self.names().skip(1)
    }
}

impl Node {
    /// The row of an embedding that gets no gradient, if the file records one.
    pub(in crate::onnx) fn padding_row(&self) -> Option<i64> {
        let call = TorchCall::of(self).filter(|call| call.is_of("embedding"))?;
        let (_, arguments) = call.0.split_once("args = (")?;
        let row = arguments.split([',', ')']).nth(2)?.trim().parse().ok();
        row.filter(|&row| row >= 0)
    }
}

/// A parameter or a buffer.
pub(super) struct Entry<'a> {
    /// Its key in the `state_dict`.
    pub name: &'a str,
    /// Its name in calls.
    pub argument: &'a str,
    pub is_parameter: bool,
}

/// What the model's `state_dict` held. It is empty if the file does not tell.
pub(super) struct Signature<'a> {
    pub entries: Vec<Entry<'a>>,
    by_argument: HashMap<&'a str, &'a str>,
    by_name: HashMap<&'a str, &'a str>,
}

impl<'a> Signature<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let text = lookup(&graph.metadata, "pkg.torch.export.ExportedProgram.graph_signature");
        // As in "p_head_bias: PARAMETER target='head.bias'".
        let entry = |line: &'a str| {
            let (argument, rest) = line.trim().split_once(": ")?;
            let is_parameter = rest.starts_with("PARAMETER ");
            let is_kept = is_parameter || (rest.starts_with("BUFFER ") && !rest.contains("persistent=False"));
            let name = rest.split('\'').nth(1)?;
            is_kept.then_some(Entry { name, argument, is_parameter })
        };
        let entries = Vec::from_iter(text.map_or("", String::as_str).lines().filter_map(entry));
        Self {
            by_argument: entries.iter().map(|entry| (entry.argument, entry.name)).collect(),
            by_name: entries.iter().map(|entry| (entry.name, entry.argument)).collect(),
            entries,
        }
    }

    /// The key of the entry that calls have this name for.
    pub fn entry(&self, argument: &str) -> Option<&'a str> {
        self.by_argument.get(argument).copied()
    }

    pub fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// Whether the call behind a norm or a convolution was given no tensor for this input, its scale, weight or shift.
    pub fn lacks(&self, (node, index): (&Node, usize)) -> bool {
        let Some(call) = TorchCall::of(node) else { return false };
        let is_layer = node.operator.ends_with("Normalization") || node.operator.starts_with("Conv");
        let position = match node.operator.as_str() {
            "InstanceNormalization" if call.is_of("group_norm") => return true,
            "Mul" if call.is_of("group_norm") => 1,
            "Add" if call.is_of("group_norm") => 2,
            _ if is_layer => index,
            _ => return false,
        };
        let is_statistic =
            |argument: &&str| self.by_argument.get(argument).is_some_and(|name| name.contains("running_"));
        call.tensor_arguments().filter(|argument| !is_statistic(argument)).count() <= position
    }

    /// The entry that the call behind a node was given for this input, if the call has one of that kind.
    pub fn argument(&self, user: (&Node, usize)) -> Option<&'a str> {
        let (node, index) = user;
        let call = TorchCall::of(node)?;
        // A layer's first input is its data, and a bilinear layer's weight is rearranged.
        if (call.is_of("linear") && index == 0) || call.is_of("bilinear") {
            return None;
        }
        let mut entries = call.tensor_arguments().filter_map(|argument| self.entry(argument));
        let kind = slot_name(user)?;
        entries.find(|entry| entry.ends_with(kind))
    }
}

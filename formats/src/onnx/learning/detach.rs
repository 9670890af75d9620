//! Finds where a PyTorch model stops its gradient. ONNX has no such operator, but the present exporter notes each call.
//!
//! Unoptimised, a `detach` is an `Identity`. Optimising removes that, and only the later calls still name it.

use std::collections::{HashMap, HashSet};

use super::super::proto::{Graph, Node};
use super::torch::{Signature, TorchCall};

/// The inputs of nodes through which no gradient goes.
#[derive(Default)]
pub(in crate::onnx) struct Detached<'a> {
    /// By the first output of their node.
    inputs: HashMap<&'a str, Vec<usize>>,
    /// A node that was given a detached tensor, but does not show as which input.
    pub unclear: Option<&'a Node>,
}

/// Whether PyTorch has named a value after `detach`, as in `detach_2`.
fn is_detached(argument: &str) -> bool {
    argument == "detach" || argument.strip_prefix("detach_").is_some_and(|number| number.parse::<u32>().is_ok())
}

/// The values of a graph, by the names that calls have for them.
struct Values<'a> {
    signature: Signature<'a>,
    names: HashSet<&'a str>,
}

impl<'a> Values<'a> {
    fn of(&self, argument: &'a str) -> Option<&'a str> {
        self.names.get(self.signature.entry(argument).unwrap_or(argument)).copied()
    }
}

impl<'a> Detached<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut detached = Self::default();
        let mut calls = Vec::new();
        for nodes in graph.nodes.chunk_by(|one, next| TorchCall::of(one) == TorchCall::of(next)) {
            let Some(call) = TorchCall::of(&nodes[0]) else { continue };
            if call.is_of("detach") {
                detached.inputs.insert(nodes[0].output(0), vec![0]);
            } else if call.tensor_arguments().any(is_detached) {
                calls.push((call, nodes));
            }
        }
        if calls.is_empty() {
            return detached;
        }

        let mut names = HashSet::from_iter(graph.nodes.iter().flat_map(|node| &node.outputs).map(String::as_str));
        names.extend(graph.inputs.iter().map(|input| &*input.name));
        names.extend(graph.initializers.iter().map(|tensor| &*tensor.name));
        let values = Values { signature: Signature::new(graph), names };
        for (call, nodes) in calls {
            let arguments = Vec::from_iter(call.tensor_arguments());
            let mut of_detach = arguments.iter().filter(|argument| is_detached(argument));
            if of_detach.all(|argument| values.of(argument).is_some()) {
                detached.find_by_name(nodes);
            } else if !detached.find_by_position(&values, &arguments, nodes)
                && !detached.find_by_elimination(&values, &arguments, nodes)
            {
                detached.unclear.get_or_insert(&nodes[0]);
            }
        }
        detached
    }

    pub fn inputs_of(&self, node: &Node) -> &[usize] {
        self.inputs.get(node.output(0)).map_or(&[], Vec::as_slice)
    }

    /// A detached weight has become a copy of that name.
    fn find_by_name(&mut self, nodes: &'a [Node]) {
        for node in nodes {
            let positions = (0..node.inputs.len()).filter(|&index| is_detached(node.input(index)));
            self.inputs.insert(node.output(0), positions.collect());
        }
    }

    /// For a call whose first node takes its arguments, in their order.
    fn find_by_position(&mut self, values: &Values<'a>, arguments: &[&'a str], nodes: &'a [Node]) -> bool {
        let (node, rest) = nodes.split_first().expect("a call has a node");
        let is_in_place = |(&argument, input): (&&'a str, &String)| values.of(argument).is_none_or(|own| own == input);
        let is_used_again = rest.iter().flat_map(|later| &later.inputs).any(|input| node.inputs.contains(input));
        let fits = node.inputs.len() == arguments.len() && arguments.iter().zip(&node.inputs).all(is_in_place);
        if !fits || is_used_again {
            return false;
        }
        let positions = (0..arguments.len()).filter(|&position| is_detached(arguments[position]));
        self.inputs.insert(node.output(0), positions.collect());
        true
    }

    /// For a call of which all other arguments are still there: what else its nodes take from outside is detached.
    fn find_by_elimination(&mut self, values: &Values<'a>, arguments: &[&'a str], nodes: &'a [Node]) -> bool {
        let others = arguments.iter().filter(|argument| !is_detached(argument));
        let Some(mut known) = others.map(|argument| values.of(argument)).collect::<Option<HashSet<_>>>() else {
            return false;
        };
        known.extend(nodes.iter().flat_map(|node| &node.outputs).map(String::as_str));

        let mut is_found = false;
        for node in nodes {
            let is_foreign = |&index: &usize| !node.input(index).is_empty() && !known.contains(node.input(index));
            let foreign = Vec::from_iter((0..node.inputs.len()).filter(is_foreign));
            is_found |= foreign.iter().any(|&index| !node.input(index).starts_with("val_"));
            self.inputs.insert(node.output(0), foreign);
        }
        is_found
    }
}

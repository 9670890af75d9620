//! How the nodes of a graph are connected, and what their inputs are for.

use std::collections::{HashMap, HashSet};

use super::super::operators;
use super::super::proto::{Graph, Node};
use super::torch::TorchCall;

/// Who makes and who uses each name in a graph and its subgraphs.
pub(super) struct Wiring<'a> {
    pub makers: HashMap<&'a str, &'a Node>,
    /// With the number of the input.
    pub users: HashMap<&'a str, Vec<(&'a Node, usize)>>,
}

impl<'a> Wiring<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut wiring = Self { makers: HashMap::new(), users: HashMap::new() };
        let mut graphs = vec![graph];
        while let Some(graph) = graphs.pop() {
            for node in &graph.nodes {
                wiring
                    .makers
                    .extend(node.outputs.iter().filter(|output| !output.is_empty()).map(|output| (&**output, node)));
                for (index, input) in node.inputs.iter().enumerate().filter(|(_, input)| !input.is_empty()) {
                    wiring.users.entry(input).or_default().push((node, index));
                }
                graphs.extend(node.subgraphs());
            }
        }
        wiring
    }

    pub fn maker(&self, name: &str) -> Option<&'a Node> {
        self.makers.get(name).copied()
    }

    pub fn users(&self, name: &str) -> &[(&'a Node, usize)] {
        self.users.get(name).map_or(&[], Vec::as_slice)
    }

    /// Before it had an operator, group norm was an instance norm between two reshapes, then a `Mul` and an `Add`.
    pub fn is_group_norm(&self, node: &Node) -> bool {
        let reshaped = self.maker(node.input(0)).is_some_and(|maker| maker.operator == "Reshape");
        node.operator == "InstanceNormalization"
            && reshaped
            && self.users(node.output(0)).iter().all(|(user, _)| user.operator == "Reshape")
    }

    pub fn follows_group_norm(&self, node: &Node) -> bool {
        // With a group for each channel, optimising removes the second reshape.
        if TorchCall::of(node).is_some_and(|call| call.is_of("group_norm")) {
            return ["Mul", "Add"].contains(&&*node.operator);
        }
        let before = |node: &Node, operator: &str| self.maker(node.input(0)).filter(|_| node.operator == operator);
        let reshape = before(before(node, "Add").unwrap_or(node), "Mul");
        reshape.and_then(|reshape| before(reshape, "Reshape")).is_some_and(|norm| self.is_group_norm(norm))
    }

    /// The users of a tensor, looking through nodes that only rearrange or convert it.
    pub fn final_users(&self, name: &'a str) -> Vec<(&'a Node, usize)> {
        const VIEWS: [&str; 10] = [
            "Identity",
            "Transpose",
            "Reshape",
            "Flatten",
            "Squeeze",
            "Unsqueeze",
            "Cast",
            "CastLike",
            "Slice",
            "Split",
        ];
        let mut found = Vec::new();
        let mut pending = vec![name];
        let mut seen = HashSet::new();
        while let Some(name) = pending.pop() {
            for &(node, index) in self.users(name) {
                match index == 0 && VIEWS.contains(&&*node.operator) {
                    true => {
                        pending.extend(node.outputs.iter().map(String::as_str).filter(|output| seen.insert(*output)))
                    }
                    false => found.push((node, index)),
                }
            }
        }
        found
    }
}

/// Whether an input is a running statistic.
pub(super) fn is_statistic((node, index): (&Node, usize)) -> bool {
    node.operator == "BatchNormalization" && index >= 3
}

/// Whether an input is one in which its operator expects a weight.
pub(super) fn is_weight_slot((node, index): (&Node, usize)) -> bool {
    operators::find(node).is_some_and(|operator| operator.weights.contains(&index))
}

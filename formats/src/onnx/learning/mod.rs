//! Makes an inference export trainable: undoes what its exporter has merged, and decides which floats are weights.

mod decide;
mod names;
mod separate;
mod ties;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use polyreme_core::{Result, bail};

use super::import::cone;
use super::proto::{Graph, Node};
use super::{Network, Port};
use crate::Stored;

/// What becomes of a float tensor in training.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// It learns, unless it is frozen.
    Weight,
    /// A batch norm updates it.
    Statistic,
    /// It stays.
    Constant,
}

/// A float tensor of a model.
#[derive(Clone, Debug)]
pub struct Float {
    /// Its name in the file, and then perhaps the name that it had in the model's source.
    pub names: Vec<String>,
    /// Its elements.
    pub stored: Stored,
    /// What becomes of it.
    pub decision: Decision,
    /// Why.
    pub reason: String,
}

/// A model whose every weight is an initializer of its own.
#[derive(Clone)]
pub struct Trainable {
    /// The model, which computes what its file does.
    pub network: Arc<Network>,
    /// Its float initializers.
    pub floats: Vec<Float>,
}

impl Trainable {
    /// Separates merged weights, and decides what learns.
    pub fn new(mut network: Network) -> Result<Self> {
        separate::separate(&mut network.model.graph);
        Ok(Self { floats: decide::decide(network.graph())?, network: Arc::new(network) })
    }

    /// The tensor that a loss is taken of: the output of this name or else the first. If the last node is one of
    /// `undone`, on the last axis, it is that node's input, and the node is described too.
    pub fn output(&self, name: Option<&str>, undone: &[&str]) -> Result<(String, Option<String>)> {
        let outputs = self.network.outputs();
        let Some(Port { name, shape, .. }) = outputs.iter().find(|output| name.is_none_or(|name| output.name == name))
        else {
            let names: Vec<&String> = outputs.iter().map(|output| &output.name).collect();
            bail!(Setting, "{} has no output {:?}; it has {names:?}", self.network.file, name.unwrap_or_default())
        };
        let wiring = Wiring::new(self.network.graph());
        let mut last = wiring.maker(name);
        while let Some(node) = last.filter(|node| node.operator == "Identity") {
            last = wiring.maker(node.input(0));
        }
        let on_last_axis = |node: &Node| {
            let axis = node
                .attribute("axis")
                .map_or(if self.network.opset < 13 { 1 } else { -1 }, |axis| axis.int.unwrap_or(0));
            node.operator != "Softmax"
                || axis == -1
                || shape.as_ref().is_some_and(|shape| shape.len() as i64 - 1 == axis)
        };
        Ok(match last.filter(|node| undone.contains(&&*node.operator) && on_last_axis(node)) {
            Some(node) => (node.input(0).to_owned(), Some(node.title())),
            None => (name.clone(), None),
        })
    }

    /// The parameters that the model's source had and that are no weights here, if the file tells and there are fewer.
    pub fn lost(&self) -> Vec<&str> {
        let weights: Vec<&Float> = self.floats.iter().filter(|float| float.decision == Decision::Weight).collect();
        let mut parameters = names::parameters(self.network.graph());
        // A merged weight may have come back under another name.
        let fewer = weights.len() < parameters.len();
        // A tied weight is there under one of its names, and has a user in the layer of the other.
        let wiring = Wiring::new(self.network.graph());
        let shared = weights.iter().map(|weight| wiring.final_users(&weight.names[0])).filter(|users| users.len() > 1);
        let present: HashSet<String> = shared
            .flatten()
            .filter_map(names::by_use)
            .chain(weights.iter().flat_map(|weight| weight.names.clone()))
            .collect();
        parameters.retain(|name| fewer && !present.contains(*name));
        parameters
    }

    /// The names of all that `output` is computed from.
    pub fn sources<'a>(&'a self, output: &'a str) -> HashSet<&'a str> {
        cone(self.network.graph(), &[output]).1
    }
}

/// Who makes and who uses each name in a graph and its subgraphs.
struct Wiring<'a> {
    makers: HashMap<&'a str, &'a Node>,
    /// With the number of the input.
    users: HashMap<&'a str, Vec<(&'a Node, usize)>>,
}

impl<'a> Wiring<'a> {
    fn new(graph: &'a Graph) -> Self {
        let (mut wiring, mut graphs) = (Self { makers: HashMap::new(), users: HashMap::new() }, vec![graph]);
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

    fn maker(&self, name: &str) -> Option<&'a Node> {
        self.makers.get(name).copied()
    }

    fn users(&self, name: &str) -> &[(&'a Node, usize)] {
        self.users.get(name).map_or(&[], Vec::as_slice)
    }

    /// Before it had an operator, group norm was an instance norm between two reshapes, then a `Mul` and an `Add`.
    fn is_group_norm(&self, node: &Node) -> bool {
        let reshaped = self.maker(node.input(0)).is_some_and(|maker| maker.operator == "Reshape");
        node.operator == "InstanceNormalization"
            && reshaped
            && self.users(node.output(0)).iter().all(|(user, _)| user.operator == "Reshape")
    }

    fn follows_group_norm(&self, node: &Node) -> bool {
        let before = |node: &Node, operator: &str| self.maker(node.input(0)).filter(|_| node.operator == operator);
        let reshape = before(before(node, "Add").unwrap_or(node), "Mul");
        reshape.and_then(|reshape| before(reshape, "Reshape")).is_some_and(|norm| self.is_group_norm(norm))
    }

    /// The users of a tensor, looking through nodes that only rearrange or convert it.
    fn final_users(&self, name: &'a str) -> Vec<(&'a Node, usize)> {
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
        let (mut found, mut pending, mut seen) = (Vec::new(), vec![name], HashSet::new());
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
fn is_statistic((node, index): (&Node, usize)) -> bool {
    node.operator == "BatchNormalization" && index >= 3
}

/// Whether an input is one in which its operator expects a weight.
fn is_weight_slot((node, index): (&Node, usize)) -> bool {
    super::operators::find(node).is_some_and(|operator| operator.weights.contains(&index))
}

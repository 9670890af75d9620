//! Finds the tensors of a PyTorch `state_dict` in an export, which may have renamed, transposed or joined them.
//!
//! A tensor gets a name only where the file shows both that name and how the elements were moved.

use std::collections::{HashMap, HashSet};

use super::super::proto::{Node, ValueInfo};
use super::names::{by_use, folded_from, is_authored, is_same_layer, module, slot_name};
use super::torch::{Signature, TorchCall};
use super::{Decision, Float, Trainable, Wiring, is_weight_slot};

/// How a tensor of the file holds an entry of the `state_dict`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Arrangement {
    /// In the same order, perhaps with more axes of size 1.
    Same,
    /// Transposed.
    Transposed,
    /// As some of its equal blocks, which are the gates of a recurrent layer.
    Blocks {
        /// Those, in the entry's order.
        own: Vec<usize>,
        /// The number of all.
        of: usize,
    },
}

/// An entry of the `state_dict`.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// Its key.
    pub name: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// How the file has it.
    pub arrangement: Arrangement,
}

struct Finder<'a> {
    wiring: Wiring<'a>,
    signature: Signature<'a>,
    infos: HashMap<&'a str, &'a ValueInfo>,
    /// The nodes of each module, without those of its children.
    modules: HashMap<String, Vec<&'a Node>>,
}

impl Trainable {
    pub(super) fn is_from_pytorch(&self) -> bool {
        self.network.producer().starts_with("pytorch")
    }

    /// For each float, the entries of the `state_dict` that it holds: several if it is tied or joined, and none if that
    /// is not known. `None` unless PyTorch has written the file.
    pub fn parameters(&self) -> Option<Vec<(&Float, Vec<Parameter>)>> {
        if !self.is_from_pytorch() {
            return None;
        }
        let graph = self.network.graph();
        let mut modules = HashMap::<String, Vec<&Node>>::new();
        for node in &graph.nodes {
            modules.entry(module(node).unwrap_or_default()).or_default().push(node);
        }
        let infos = graph.values.iter().map(|info| (&*info.name, info)).collect();
        let finder = Finder { wiring: Wiring::new(graph), signature: Signature::new(graph), infos, modules };

        // A name belongs to the tensor that has it, or else to the first that claims it.
        let entries = self.floats.iter().filter(|float| float.decision != Decision::StandIn);
        let own_names = entries.map(|float| float.names[0].clone());
        let mut taken: HashSet<String> = own_names.collect();
        let of_float = |float| {
            let mut parameters = finder.parameters(float);
            let mut own = Some(&float.names[0]);
            parameters
                .retain(|entry| own.take_if(|own| **own == entry.name).is_some() || taken.insert(entry.name.clone()));
            (float, parameters)
        };
        Some(self.floats.iter().map(of_float).collect())
    }
}

impl<'a> Finder<'a> {
    fn parameters(&self, float: &'a Float) -> Vec<Parameter> {
        if float.decision == Decision::StandIn {
            return Vec::new();
        }
        let name = float.names[0].as_str();
        let users = self.wiring.final_users(name);
        let is_entry = if self.signature.entries.is_empty() { is_authored(name) } else { self.signature.has(name) };
        let mut names = Vec::from_iter(is_entry.then(|| name.to_owned()));
        if float.decision != Decision::Constant {
            if let Some(&(node, index)) = self.wiring.users(name).first()
                && !is_entry
                && let Some(gates) = self.gates(float, node, index)
            {
                return gates;
            }
            if users.iter().any(|(node, _)| is_folded_with_norm(node)) {
                return Vec::new();
            }
            names.extend(self.aliases(name));
            for &user in &users {
                // The older exporter gives each later call of a layer a name of its own.
                let is_later_call =
                    |&first: &(&Node, usize)| module(first.0) != module(user.0) && is_same_layer(first, user);
                if !users.iter().any(is_later_call) {
                    names.extend(self.names_by_use(float, user));
                }
            }
        }

        let mut shape = float.stored.shape().to_vec();
        let mut arrangement = Arrangement::Same;
        let is_by_channel =
            |(node, _): &(&Node, usize)| node.operator == "PRelu" || self.wiring.follows_group_norm(node);
        if self.is_transposed(float) {
            shape.reverse();
            arrangement = Arrangement::Transposed;
        } else if float.decision == Decision::Weight && users.iter().any(is_by_channel) {
            shape = vec![shape.iter().product()];
        }
        names
            .into_iter()
            .map(|name| Parameter { name, shape: shape.clone(), arrangement: arrangement.clone() })
            .collect()
    }

    /// The older exporter keeps the names of the tensors that it has merged.
    fn aliases(&self, name: &str) -> Vec<String> {
        let identities = self.wiring.users(name).iter().filter(|(node, _)| node.operator == "Identity");
        let aliases = identities.map(|(node, _)| node.output(0)).filter(|alias| is_authored(alias));
        aliases.filter(|_| self.signature.entries.is_empty()).map(str::to_owned).collect()
    }

    fn names_by_use(&self, float: &Float, user: (&'a Node, usize)) -> Vec<String> {
        let (node, _) = user;
        let name = float.names[0].as_str();
        if self.signature.entries.is_empty() {
            return Vec::from_iter(self.name_in_older_export(name, user));
        }
        // What is folded from a parameter is that parameter only if the node's call took it as it was.
        let source = self.infos.get(name).and_then(|info| folded_from(info));
        let argument = match TorchCall::of(node) {
            Some(_) => self.signature.argument(user),
            None => source.filter(|_| self.is_transposed(float) || self.is_plain_layer(node)),
        };
        if argument.is_none() && !self.signature.has(name) {
            return Vec::new();
        }
        let tied = by_use(user).filter(|tied| is_weight_slot(user) && self.signature.has(tied));
        let is_that_layers = |tied: &String| argument.is_none_or(|argument| module_of(argument) != module_of(tied));
        argument.map(str::to_owned).into_iter().chain(tied.filter(is_that_layers)).collect()
    }

    fn name_in_older_export(&self, name: &str, user: (&'a Node, usize)) -> Option<String> {
        let (node, index) = user;
        let input = node.input(index);
        if is_authored(input) || (is_authored(name) && !input.starts_with("onnx::MatMul")) {
            return None;
        }
        // A layer such as multi-head attention shows the name of a weight in that of its bias.
        let adds = self.wiring.users(node.output(0)).iter().filter(|(add, _)| add.operator == "Add");
        let bias = adds.filter_map(|(add, sum)| add.input(1 - sum.min(&1)).strip_suffix("bias")).next();
        match bias {
            Some(stem) if node.operator == "MatMul" => Some(format!("{stem}weight")),
            _ if self.is_plain_layer(node) => Some(key(node, slot_name(user)?)),
            _ => None,
        }
    }

    /// Whether a node is all that a linear layer, a PReLU or a group norm does with a weight.
    fn is_plain_layer(&self, node: &Node) -> bool {
        let siblings = self.modules.get(&module(node).unwrap_or_default()).map_or(&[][..], Vec::as_slice);
        let has_a_bias_at_most =
            |own: &&Node| std::ptr::eq(*own, node) || ["Add", "Transpose"].contains(&&*own.operator);
        match node.operator.as_str() {
            "MatMul" => siblings.iter().all(has_a_bias_at_most),
            "PRelu" => true,
            _ => self.wiring.follows_group_norm(node),
        }
    }

    /// Whether the exporter has folded the transpose of a linear layer into a weight.
    fn is_transposed(&self, float: &Float) -> bool {
        let name = float.names[0].as_str();
        let is_transposed = |&(node, index): &(&Node, usize)| {
            let is_linear = TorchCall::of(node).map_or(!is_authored(name), |call| call.is_of("linear"));
            node.operator == "MatMul" && index == 1 && is_linear
        };
        float.stored.shape().len() == 2 && self.wiring.users(name).iter().any(is_transposed)
    }

    /// The parts of a recurrent layer's weight. ONNX joins the directions and the two biases, and orders the gates
    /// otherwise.
    fn gates(&self, float: &Float, node: &Node, index: usize) -> Option<Vec<Parameter>> {
        let order: &[usize] = match node.operator.as_str() {
            "RNN" => &[0],
            "GRU" => &[1, 0, 2],
            "LSTM" => &[0, 2, 3, 1],
            _ => return None,
        };
        let (parts, shape) = match (index, float.stored.shape()) {
            (1, &[_, rows, columns]) => (&["weight_ih"][..], vec![rows, columns]),
            (2, &[_, rows, columns]) => (&["weight_hh"][..], vec![rows, columns]),
            (3, &[_, both]) => (&["bias_ih", "bias_hh"][..], vec![both / 2]),
            _ => return None,
        };
        let siblings = self.modules.get(&module(node).unwrap_or_default())?;
        let layer = siblings
            .iter()
            .filter(|own| own.operator == node.operator)
            .position(|own| own.input(1) == node.input(1))?;

        let directions = float.stored.shape()[0];
        let of = directions * parts.len() * order.len();
        let mut parameters = Vec::new();
        for direction in ["", "_reverse"].into_iter().take(directions) {
            for part in parts {
                let first = parameters.len() * order.len();
                parameters.push(Parameter {
                    name: key(node, &format!("{part}_l{layer}{direction}")),
                    shape: shape.clone(),
                    arrangement: Arrangement::Blocks { own: order.iter().map(|gate| first + gate).collect(), of },
                });
            }
        }
        let are_entries =
            parameters.iter().all(|own| self.signature.entries.is_empty() || self.signature.has(&own.name));
        (are_entries && directions <= 2).then_some(parameters)
    }
}

/// The key of a tensor of the module that a node came from.
fn key(node: &Node, tensor: &str) -> String {
    module(node).map_or(tensor.to_owned(), |module| format!("{module}.{tensor}"))
}

pub(super) fn module_of(key: &str) -> &str {
    key.rsplit_once('.').map_or("", |(module, _)| module)
}

/// Whether the exporter has folded a batch norm into a node's weights. The present one keeps their names.
pub(super) fn is_folded_with_norm(node: &Node) -> bool {
    match node.operator.as_str() {
        "Conv" | "ConvTranspose" | "Gemm" => {
            node.input(1).starts_with("onnx::Conv") || TorchCall::of(node).is_some_and(TorchCall::is_batch_norm)
        }
        _ => false,
    }
}

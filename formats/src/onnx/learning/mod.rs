//! Makes an inference export trainable: undoes what its exporter has merged, and decides which floats are weights.

mod decide;

mod names;
mod parameters;
mod removed;
mod separate;
mod ties;
mod torch;
mod wiring;

use std::collections::HashMap;
use std::sync::Arc;

use polyreme_core::{Result, bail};

use super::proto::Node;
use super::{Network, Port};
use super::check::free_names;
use super::import::cone;
use crate::Stored;
pub use parameters::{Arrangement, Parameter};
use wiring::{Wiring, is_statistic, is_weight_slot};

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

    fn weights(&self) -> impl Iterator<Item = &Float> {
        self.floats.iter().filter(|float| float.decision == Decision::Weight)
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

    /// The names of all that `output` is computed from.
    /// Each comes with the position of its first use.
    pub fn sources<'a>(&'a self, output: &'a str) -> HashMap<&'a str, usize> {
        let names: Vec<&str> =
            cone(self.network.graph(), &[output]).0.into_iter().flat_map(free_names).chain([output]).collect();
        names.into_iter().enumerate().rev().map(|(position, name)| (name, position)).collect()
    }
}

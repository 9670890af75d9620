//! Makes an inference export trainable: undoes what its exporter has merged, and decides which floats are weights.

mod decide;
mod detach;
mod linear;
mod names;
mod output;
mod parameters;
mod removed;
mod separate;
mod ties;
mod torch;
mod wiring;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use polyreme_core::Result;

use super::Network;
use super::check::free_names;
use super::import::cone;
use crate::Stored;
pub(super) use detach::Detached;
pub use parameters::{Arrangement, Parameter};
use wiring::{Wiring, is_statistic, is_weight_slot};

/// What becomes of a float tensor in training.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// It learns, unless it is frozen.
    Weight,
    /// A batch norm updates it.
    Statistic,
    /// It stays, as the ones or zeros that an exporter has written for a weight which the layer does not have. It is a
    /// variable all the same, because checkpoints of format 1 hold it.
    StandIn,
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

    /// The running means of the batch norms that have no weights by which to tell whether they are frozen.
    pub fn means_of_weightless_norms(&self) -> Vec<&Float> {
        let weights = HashSet::<&str>::from_iter(self.weights().map(|float| &*float.names[0]));
        let mut means = HashSet::new();
        for norm in self.network.graph().nodes.iter().filter(|node| node.operator == "BatchNormalization") {
            if !weights.contains(norm.input(1)) && !weights.contains(norm.input(2)) {
                means.insert(norm.input(3));
            }
        }
        self.floats.iter().filter(|float| means.contains(&*float.names[0])).collect()
    }

    /// The names of all that `output` is computed from.
    /// Each comes with the position of its first use.
    pub fn sources<'a>(&'a self, output: &'a str) -> HashMap<&'a str, usize> {
        let names: Vec<&str> =
            cone(self.network.graph(), &[output]).0.into_iter().flat_map(free_names).chain([output]).collect();
        names.into_iter().enumerate().rev().map(|(position, name)| (name, position)).collect()
    }
}

//! What a file cannot tell: copies of a weight may have been one that was tied, and one weight with several users may
//! have been copies. Both are found here, and changed only when the user says so.

use std::collections::{HashMap, HashSet};

use polyreme_core::Result;

use super::super::proto::{Attribute, Node};
use super::names::{is_authored, module};
use super::separate::{copy_for_each_user, replace_aliases};
use super::torch::Signature;
use super::{Float, Trainable, Wiring};
use crate::Stored;

/// Whether `copy` is `source` as it is, or transposed; `None` if it is neither.
fn is_transposed(source: &Stored, copy: &Stored) -> Option<bool> {
    if source.shape() == copy.shape() && source.bytes() == copy.bytes() {
        return Some(false);
    }
    let (&[rows, columns], size) = (source.shape(), source.bytes().len() / source.shape().iter().product::<usize>())
    else {
        return None;
    };
    let whole = |a: usize, b: usize| source.bytes()[a * size..][..size] == copy.bytes()[b * size..][..size];
    // In bands of rows, so that both are read by whole cache lines.
    let band = |first: usize| {
        (0..columns)
            .all(|column| (first..rows.min(first + 16)).all(|row| whole(row * columns + column, column * rows + row)))
    };
    (copy.shape() == [columns, rows] && copy.bytes().len() == source.bytes().len() && (0..rows).step_by(16).all(band))
        .then_some(true)
}

impl Trainable {
    /// Each weight of two or more axes that is a copy of an earlier one, that one, and whether it is transposed.
    pub fn copies(&self) -> Vec<(&Float, &Float, bool)> {
        let (mut originals, mut copies): (HashMap<_, Vec<&Float>>, _) = (HashMap::new(), Vec::new());
        for float in self.weights().filter(|float| float.stored.shape().len() >= 2) {
            let stored = &float.stored;
            let len = float.stored.shape().iter().product::<usize>();
            let bytes = stored.bytes();
            let size = stored.bytes().len() / len;
            // Equal elements say nothing of a common origin. A transpose keeps the first and the last.
            if stored.is_uniform() {
                continue;
            }
            let alike = originals
                .entry((stored.dtype(), len, bytes.slice(..size), bytes.slice(bytes.len() - size..)))
                .or_default();
            match alike.iter().find_map(|original| Some((float, *original, is_transposed(&original.stored, stored)?))) {
                Some(copy) => copies.push(copy),
                None => alike.push(float),
            }
        }
        copies
    }

    /// The weights that were several parameters or, if the file does not tell, that layers share whose names differ only in
    /// their numbers. PyTorch makes the layers of a transformer as copies of one, and its exporters merge them until they
    /// have been trained.
    pub fn stacked(&self) -> Vec<&Float> {
        let wiring = Wiring::new(self.network.graph());
        let signature = Signature::new(self.network.graph());
        let is_stacked = |float: &&Float| {
            // The present exporter has one name for a weight that is really tied.
            let users = wiring.final_users(&float.names[0]);
            let parameters: HashSet<&str> = users.into_iter().filter_map(|user| signature.argument(user)).collect();
            if !parameters.is_empty() {
                return parameters.len() > 1;
            }
            // A weight of the whole stack, such as DeBERTa's relative positions, is in no numbered layer.
            let name = &float.names[0];
            if is_authored(name) && !name.contains(|c: char| c.is_ascii_digit()) {
                return false;
            }
            let modules: HashSet<String> =
                wiring.final_users(&float.names[0]).into_iter().filter_map(|(node, _)| module(node)).collect();
            // Only whole numbers go: the older exporter marks a second call of one layer as "layer_1".
            let unnumbered = |path: &String| {
                path.split('.')
                    .map(|part| if part.parse::<u64>().is_ok() { "" } else { part })
                    .collect::<Vec<_>>()
                    .join(".")
            };
            modules.iter().map(unnumbered).collect::<HashSet<_>>().len() < modules.len()
        };
        self.weights().filter(is_stacked).collect()
    }

    /// Gives each user of the `chosen` weights a copy of its own.
    pub fn untie(&self, chosen: impl Fn(&Float) -> bool) -> Result<Self> {
        let names: HashSet<&String> =
            self.weights().filter(|float| chosen(float)).map(|float| &float.names[0]).collect();
        let mut network = (*self.network).clone();
        replace_aliases(&mut network.model.graph, &|tensor| names.contains(&tensor.name));
        copy_for_each_user(&mut network.model.graph, &|tensor| names.contains(&tensor.name));
        Self::new(network)
    }

    /// Makes one weight of each pair of copies of which `chosen` likes either.
    pub fn tie(&self, chosen: impl Fn(&Float) -> bool) -> Result<Self> {
        let mut network = (*self.network).clone();
        let graph = &mut network.model.graph;
        for (copy, original, transposed) in
            self.copies().into_iter().filter(|(copy, original, _)| chosen(copy) || chosen(original))
        {
            let (operator, attributes) = if transposed {
                ("Transpose", vec![Attribute::of_ints("perm", [1, 0])])
            } else {
                ("Identity", Vec::new())
            };
            graph.initializers.retain(|tensor| tensor.name != copy.names[0]);
            graph.inputs.retain(|input| input.name != copy.names[0]);
            graph.nodes.insert(
                0,
                Node::new(operator, vec![original.names[0].clone()], vec![copy.names[0].clone()], attributes),
            );
        }
        Self::new(network)
    }
}

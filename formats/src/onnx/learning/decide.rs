//! Decides for each float initializer whether it learns. The first rule that applies wins.

use std::collections::{HashMap, HashSet};

use polyreme_core::Result;

use super::super::check::free_names;
use super::super::proto::{Graph, Node, Tensor, ValueInfo};
use super::super::{operators, tensor};
use super::Decision::{Constant, StandIn, Statistic, Weight};
use super::names::{by_use, folded_from, is_authored, is_folded, is_parameter, last_part, sounds_like_parameter};
use super::torch::Signature;
use super::{Decision, Float, Wiring, is_statistic, is_weight_slot};
use crate::Stored;

const STANDS_IN: &str = "stands in for a weight that the layer does not have";

struct Judge<'a> {
    wiring: Wiring<'a>,
    signature: Signature<'a>,
    infos: HashMap<&'a str, &'a ValueInfo>,
    /// The names that a gradient of some output reaches.
    reached: HashSet<&'a str>,
}

pub(super) fn decide(graph: &Graph) -> Result<Vec<Float>> {
    let infos = graph.values.iter().chain(&graph.inputs).map(|info| (&*info.name, info)).collect();
    let judge = Judge { wiring: Wiring::new(graph), signature: Signature::new(graph), infos, reached: reached(graph) };
    graph.initializers.iter().filter(|tensor| tensor.is_float()).map(|tensor| judge.float(tensor)).collect()
}

fn reached(graph: &Graph) -> HashSet<&str> {
    let mut reached: HashSet<&str> = graph.outputs.iter().map(|output| &*output.name).collect();
    for node in graph.nodes.iter().rev() {
        let to_integers = node.operator == "Cast"
            && node.attribute("to").and_then(|to| tensor::dtype(to.int?).ok()).is_some_and(|dtype| !dtype.is_float());
        if node.outputs.iter().any(|output| reached.contains(&**output)) && !to_integers {
            match operators::find(node).map_or(usize::MAX, |operator| operator.differentiable) {
                usize::MAX => reached.extend(free_names(node)),
                count => reached.extend(node.inputs.iter().take(count).map(String::as_str)),
            }
        }
    }
    reached
}

impl<'a> Judge<'a> {
    fn float(&self, tensor: &'a Tensor) -> Result<Float> {
        let name = &tensor.name;
        let stored = tensor.stored()?;
        let users = self.wiring.final_users(&tensor.name);
        let source = self.infos.get(&**name).and_then(|info| folded_from(info));
        let (decision, reason) = self.rule(tensor, &stored, &users, source)?;
        let recovered = source
            .map(str::to_owned)
            .or_else(|| by_use(*users.first()?))
            .filter(|_| decision != Constant && !is_authored(name));
        Ok(Float { names: [name.clone()].into_iter().chain(recovered).collect(), stored, decision, reason })
    }

    /// Whether PyTorch's layer had no tensor for an input. The older exporter then writes a `Constant` node.
    fn is_missing_in_source(&self, name: &str, user: (&Node, usize)) -> bool {
        let was_constant = name.starts_with('/') && name.contains("/Constant");
        (was_constant && user.0.operator == "BatchNormalization") || self.signature.lacks(user)
    }

    fn rule(
        &self,
        tensor: &Tensor,
        stored: &Stored,
        users: &[(&Node, usize)],
        source: Option<&str>,
    ) -> Result<(Decision, String)> {
        let name = &*tensor.name;
        let because = |decision, reason: &str| Ok((decision, reason.to_owned()));
        let marked = self.infos.get(name).and_then(|info| is_parameter(info));
        if self.wiring.users(name).iter().copied().any(is_statistic) {
            return because(Statistic, "running statistic");
        }
        if !self.reached.contains(name) || tensor.raw.is_empty() {
            return because(Constant, "no gradient reaches it");
        }
        let stands_in = || tensor.is_uniform() && users.iter().all(|&user| self.is_missing_in_source(name, user));
        if let Some(&(node, _)) = users.iter().find(|&&user| is_weight_slot(user)) {
            let is_in_group_norm = tensor.is_uniform() && self.wiring.is_group_norm(node);
            let is_buffer = marked == Some(false) && !tensor.is_uniform();
            return if is_in_group_norm {
                because(Constant, "part of a group norm")
            } else if is_buffer {
                because(Constant, "marked as a buffer")
            } else if stands_in() {
                because(StandIn, STANDS_IN)
            } else {
                because(Weight, &format!("weight of {}", node.operator))
            };
        }
        if users.iter().any(|&(node, _)| self.wiring.follows_group_norm(node)) {
            if stands_in() {
                return because(StandIn, STANDS_IN);
            }
            return because(Weight, "weight of a group norm");
        }
        match marked {
            Some(true) => return because(Weight, "marked as a parameter"),
            Some(false) => return because(Constant, "marked as a buffer"),
            None => {}
        }
        if source.is_some_and(sounds_like_parameter) {
            return because(Weight, "made from a parameter");
        }
        if !is_authored(name) || self.infos.get(name).is_some_and(|info| is_folded(info)) {
            return because(Constant, "anonymous operand");
        }
        if last_part(name).starts_with("running_") {
            return because(Constant, "running statistic outside a batch norm");
        }
        let array = stored.to_array()?;
        let two_valued = array.iter_f64().all(|x| x == 0.0 || x == 1.0) && !tensor.is_uniform();
        if array.iter_f64().any(|x| x.is_nan() || x <= -1e4 || x == f64::INFINITY)
            || (two_valued && name.to_lowercase().contains("mask"))
        {
            return because(Constant, "mask");
        }
        because(Weight, "named by the author")
    }
}

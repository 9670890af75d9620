//! Gives each weight an initializer of its own. None of this changes what the graph computes.
//!
//! Exporters merge equal tensors, so all the ones and all the zeros of a fresh model are one tensor each.

use std::collections::{HashMap, HashSet};

use super::super::check::defined;
use super::super::proto::{Graph, Node, Tensor, ValueInfo};
use super::names::{by_use, folded_from, is_authored, is_parameter, is_same_layer, sounds_like_parameter};
use super::{Wiring, is_statistic, is_weight_slot};

pub(super) fn separate(graph: &mut Graph) {
    hoist_from_subgraphs(graph);
    hoist_constants(graph);
    replace_aliases(graph, &Tensor::is_uniform);
    copy_for_each_user(graph, &Tensor::is_uniform);
}

/// Moves the floats of subgraphs to the outermost graph, where their names are free there.
fn hoist_from_subgraphs(graph: &mut Graph) {
    fn each(graph: &mut Graph, visit: &mut impl FnMut(&mut Graph)) {
        for inner in graph
            .nodes
            .iter_mut()
            .flat_map(|node| &mut node.attributes)
            .filter_map(|attribute| attribute.graph.as_mut())
        {
            visit(inner);
            each(inner, visit);
        }
    }
    let mut counts = HashMap::<String, usize>::new();
    let mut hoisted = Vec::new();
    let mut count =
        |graph: &mut Graph| defined(graph).for_each(|name| *counts.entry(name.to_owned()).or_default() += 1);
    count(graph);
    each(graph, &mut count);
    each(graph, &mut |inner| {
        hoisted.extend(inner.initializers.extract_if(.., |tensor| tensor.is_float() && counts[&tensor.name] == 1))
    });
    graph.initializers.extend(hoisted);
}

/// Some exporters write every weight as a `Constant` node. Where others use one, it is for what must not learn: only
/// varied numbers in a weight's slot are then a weight, and not the ones and zeros that stand in for a missing one.
fn hoist_constants(graph: &mut Graph) {
    let wiring = Wiring::new(graph);
    let has_weights = graph.initializers.iter().any(Tensor::is_float);
    let hoisted = |node: &Node| {
        let tensor = node
            .attribute("value")?
            .tensor
            .as_deref()
            .filter(|tensor| node.operator == "Constant" && tensor.is_float())?;
        let users = wiring.final_users(wiring.makers.get_key_value(node.output(0))?.0);
        let in_norm = |(user, _): &(&Node, usize)| user.operator == "BatchNormalization";
        let wanted = !has_weights
            || users.iter().any(in_norm)
            || (!tensor.is_uniform() && users.into_iter().any(is_weight_slot));
        wanted.then(|| Tensor { name: node.output(0).to_owned(), ..tensor.clone() })
    };
    let tensors = graph.nodes.iter().filter_map(hoisted).collect();
    replace_nodes(graph, tensors);
}

/// An `Identity` of a chosen tensor is a weight that was merged into it, and still has its own name.
pub(super) fn replace_aliases(graph: &mut Graph, chosen: &dyn Fn(&Tensor) -> bool) {
    let merged = graph.initializers.iter().filter(|tensor| tensor.is_float() && chosen(tensor));
    let mut sources: HashMap<&str, &Tensor> = merged.map(|tensor| (&*tensor.name, tensor)).collect();
    let mut tensors = Vec::new();
    for node in graph.nodes.iter().filter(|node| node.operator == "Identity" && !node.output(0).is_empty()) {
        if let Some(&source) = sources.get(node.input(0)) {
            sources.insert(node.output(0), source);
            tensors.push(Tensor { name: node.output(0).to_owned(), ..source.clone() });
        }
    }
    replace_nodes(graph, tensors);
}

/// Makes initializers of tensors, in place of the nodes that gave them.
fn replace_nodes(graph: &mut Graph, tensors: Vec<Tensor>) {
    let names: HashSet<&str> = tensors.iter().map(|tensor| &*tensor.name).collect();
    graph.nodes.retain(|node| !names.contains(node.output(0)));
    graph.initializers.extend(tensors);
}

pub(super) fn copy_for_each_user(graph: &mut Graph, chosen: &dyn Fn(&Tensor) -> bool) {
    let wiring = Wiring::new(graph);
    let mut taken: HashSet<String> =
        wiring.makers.keys().chain(wiring.users.keys()).map(|name| name.to_string()).collect();
    taken.extend(
        graph
            .initializers
            .iter()
            .map(|tensor| &tensor.name)
            .chain(graph.inputs.iter().map(|input| &input.name))
            .cloned(),
    );
    let outermost: HashMap<&str, usize> =
        graph.nodes.iter().enumerate().map(|(at, node)| (node.output(0), at)).collect();
    let infos: HashMap<String, ValueInfo> = graph.values.iter().map(|info| (info.name.clone(), info.clone())).collect();
    let mut copies = Vec::new();
    for tensor in graph.initializers.iter().filter(|tensor| tensor.is_float() && chosen(tensor)) {
        let users = wiring
            .users(&tensor.name)
            .iter()
            .copied()
            .filter(|(node, index)| !matches!((&*node.operator, index), ("Shape" | "Size", _) | ("CastLike", 1)));
        let mut users: Vec<_> = users.collect();
        let is_slot =
            |user: (&Node, usize)| is_weight_slot(user) || is_statistic(user) || wiring.follows_group_norm(user.0);
        let is_named = is_authored(&tensor.name)
            || infos.get(&tensor.name).and_then(folded_from).is_some_and(sounds_like_parameter);
        let is_constant = !is_named && !wiring.final_users(&tensor.name).into_iter().any(is_slot);
        // The user that the tensor is named after keeps it.
        users.sort_by_key(|&user| by_use(user).as_ref() != Some(&tensor.name));
        let mut layers: Vec<_> = users.iter().take(1).map(|&user| (user, tensor.name.clone())).collect();
        for (node, index) in users.into_iter().skip(1).filter(|_| !is_constant) {
            let Some(&at) = outermost.get(node.output(0)).filter(|&&at| std::ptr::eq(&graph.nodes[at], node)) else {
                continue;
            };
            // A copy is anonymous if the tensor was, unless its slot makes it a weight anyway.
            let named = is_named || is_slot((node, index));
            let numbered = (2..).map(|number| format!("{}_{number}", tensor.name));
            // A layer that is called twice has one weight.
            let same = layers
                .iter()
                .find(|(first, _)| is_slot(*first) && is_same_layer(*first, (node, index)))
                .map(|(_, name)| name.clone());
            let name = same.or_else(|| {
                by_use((node, index))
                    .filter(|_| named)
                    .into_iter()
                    .chain(numbered)
                    .find(|name| taken.insert(name.clone()))
            });
            let name = name.expect("there is no end of numbers");
            layers.push(((node, index), name.clone()));
            copies.push((at, index, Tensor { name, ..tensor.clone() }));
        }
    }
    let mut present: HashSet<String> = graph.initializers.iter().map(|tensor| tensor.name.clone()).collect();
    for (at, index, copy) in copies {
        let original = std::mem::replace(&mut graph.nodes[at].inputs[index], copy.name.clone());
        if !present.insert(copy.name.clone()) {
            continue;
        }
        // What the exporter said of a buffer holds for its copies, unless a slot says otherwise.
        let info = infos.get(&original).filter(|info| is_parameter(info) == Some(false));
        graph.values.extend(
            info.filter(|_| graph.nodes[at].operator != "Add")
                .map(|info| ValueInfo { name: copy.name.clone(), ..info.clone() }),
        );
        graph.initializers.push(copy);
    }
}

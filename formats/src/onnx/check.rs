//! Makes a decoded graph safe to walk: its tensors whole, its names defined once, and its nodes in order.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use polyreme_core::{Result, bail, ensure};

use super::proto::{Graph, Node};
use super::tensor::SideFiles;

/// How deep subgraphs may nest.
pub(super) const MAX_DEPTH: usize = 16;

pub(super) fn check(graph: &mut Graph, side_files: &mut SideFiles) -> Result<()> {
    gather(graph, side_files, 0)?;
    check_names(graph, &mut Vec::new())
}

fn gather(graph: &mut Graph, side_files: &mut SideFiles, depth: usize) -> Result<()> {
    for tensor in &mut graph.initializers {
        tensor.gather(side_files).map_err(|error| error.context(format!("in the tensor {:?}", tensor.name)))?;
    }
    for node in &mut graph.nodes {
        let title = node.title();
        for attribute in &mut node.attributes {
            if let Some(tensor) = &mut attribute.tensor {
                tensor.gather(side_files).map_err(|error| error.context(format!("in the tensor of {title}")))?;
            }
            if let Some(inner) = &mut attribute.graph {
                ensure!(depth < MAX_DEPTH, Data, "at {title}, subgraphs nest deeper than the limit of {MAX_DEPTH}");
                gather(inner, side_files, depth + 1)?;
            }
        }
    }
    sort(&mut graph.nodes)
}

/// Puts each node after those that it uses, and otherwise keeps their order.
fn sort(nodes: &mut Vec<Node>) -> Result<()> {
    let mut makers: HashMap<&str, usize> = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        for output in node.outputs.iter().filter(|output| !output.is_empty()) {
            ensure!(makers.insert(output, index).is_none(), Data, "{} gives {output:?} a second time", node.title());
        }
    }
    let sources: Vec<Vec<usize>> = nodes
        .iter()
        .map(|node| free_names(node).iter().filter_map(|name| makers.get(name).copied()).collect())
        .collect();
    let mut users = vec![Vec::new(); nodes.len()];
    let mut waiting = sources.iter().map(Vec::len).collect::<Vec<_>>();
    sources.iter().enumerate().for_each(|(user, sources)| sources.iter().for_each(|&source| users[source].push(user)));
    let mut ready: BinaryHeap<Reverse<usize>> =
        (0..nodes.len()).filter(|&node| waiting[node] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(node)) = ready.pop() {
        order.push(node);
        for &user in &users[node] {
            waiting[user] -= 1;
            ready.extend((waiting[user] == 0).then_some(Reverse(user)));
        }
    }
    if let Some(mut node) = waiting.iter().position(|&count| count > 0) {
        // It may only hang on the cycle. Walking back, the first node to come again lies on it.
        let mut seen = HashSet::new();
        while seen.insert(node) {
            node = *sources[node].iter().find(|&&source| waiting[source] > 0).expect("it still waits for one");
        }
        bail!(Data, "the graph has a cycle: {} depends on its own output", nodes[node].title());
    }
    *nodes = order.into_iter().map(|node| std::mem::take(&mut nodes[node])).collect();
    Ok(())
}

pub(super) fn defined(graph: &Graph) -> impl Iterator<Item = &str> {
    let given =
        graph.inputs.iter().map(|input| &input.name).chain(graph.initializers.iter().map(|tensor| &tensor.name));
    let sparse = graph.sparse_initializers.iter().map(|tensor| &tensor.values.name);
    given.chain(sparse).chain(graph.nodes.iter().flat_map(|node| &node.outputs)).map(String::as_str)
}

/// The names that a node and its subgraphs take from the graph that it stands in, or from further out.
pub(super) fn free_names(node: &Node) -> Vec<&str> {
    let mut names: Vec<&str> = node.inputs.iter().map(String::as_str).filter(|name| !name.is_empty()).collect();
    for graph in node.subgraphs() {
        let own: HashSet<&str> = defined(graph).collect();
        let used = graph.nodes.iter().flat_map(free_names).chain(graph.outputs.iter().map(|output| &*output.name));
        names.extend(used.filter(|name| !own.contains(name)));
    }
    names
}

fn check_names<'a>(graph: &'a Graph, scopes: &mut Vec<HashSet<&'a str>>) -> Result<()> {
    let mut tensors = HashSet::new();
    for name in
        graph.initializers.iter().map(|tensor| &tensor.name).chain(graph.nodes.iter().flat_map(|node| &node.outputs))
    {
        ensure!(name.is_empty() || tensors.insert(name), Data, "two tensors are called {name:?}");
    }
    scopes.push(defined(graph).filter(|name| !name.is_empty()).collect());
    let known = |scopes: &[HashSet<&str>], name: &str| scopes.iter().any(|scope| scope.contains(name));
    for node in &graph.nodes {
        for input in &node.inputs {
            ensure!(
                input.is_empty() || known(scopes, input),
                Data,
                "{} uses {input:?}, which nothing defines",
                node.title()
            );
        }
        node.subgraphs().try_for_each(|inner| check_names(inner, scopes))?;
    }
    for output in &graph.outputs {
        ensure!(known(scopes, &output.name), Data, "nothing defines the output {:?}", output.name);
    }
    scopes.pop();
    Ok(())
}

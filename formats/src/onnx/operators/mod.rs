//! ONNX's operators, each written as core ops, a file for each family. Gradients are those of the core ops.

mod attention;
mod bits;
mod control;
mod determinant;
mod elementwise;
mod gates;
mod images;
mod index;
mod linear;
mod loss;
mod norm;
mod order;
mod random;
mod recurrent;
mod reduce;
mod sampling;
mod scan;
mod scatter;
mod sequence;
mod shape;
mod signal;
mod subgraph;
mod tabular;
mod trigonometry;
mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

use polyreme_core::ir::Value;
use polyreme_core::{Result, error};

use super::call::Call;
use super::import::cone;
use super::names::Item;
use super::proto::{Attribute, Graph, Node};
use super::tensor;

#[derive(Clone, Copy)]
enum Import {
    One(fn(&Call) -> Result<Value>),
    Several(fn(&Call) -> Result<Vec<Value>>),
    /// It may take and give sequences and optional values.
    General(fn(&Call) -> Result<Vec<Item>>),
}

#[derive(Clone, Copy)]
pub(super) struct Operator {
    name: &'static str,
    /// The attributes that it may have, between spaces. `mode=a|b` admits only those values.
    attributes: &'static str,
    import: Import,
    /// The inputs that are weights.
    pub weights: &'static [usize],
    /// How many of its first inputs have a gradient.
    pub differentiable: usize,
    /// The first opset in which it means what is implemented.
    since: i64,
    /// The most inputs and outputs that are supported.
    most: [usize; 2],
}

const fn one(name: &'static str, attributes: &'static str, import: fn(&Call) -> Result<Value>) -> Operator {
    Operator::new(name, attributes, Import::One(import)).at_most(usize::MAX, 1)
}

const fn several(name: &'static str, attributes: &'static str, import: fn(&Call) -> Result<Vec<Value>>) -> Operator {
    Operator::new(name, attributes, Import::Several(import))
}

const fn general(name: &'static str, attributes: &'static str, import: fn(&Call) -> Result<Vec<Item>>) -> Operator {
    Operator::new(name, attributes, Import::General(import))
}

impl Operator {
    const fn new(name: &'static str, attributes: &'static str, import: Import) -> Self {
        Self { name, attributes, import, weights: &[], differentiable: usize::MAX, since: 1, most: [usize::MAX; 2] }
    }

    const fn weights(self, weights: &'static [usize]) -> Self {
        Self { weights, ..self }
    }

    const fn differentiable(self, differentiable: usize) -> Self {
        Self { differentiable, ..self }
    }

    const fn since(self, since: i64) -> Self {
        Self { since, ..self }
    }

    const fn at_most(self, inputs: usize, outputs: usize) -> Self {
        Self { most: [inputs, outputs], ..self }
    }

    fn refusal(&self, attribute: &Attribute) -> Option<String> {
        let Attribute { name, text, texts, int, .. } = attribute;
        let mut known = self.attributes.split(' ').map(|entry| entry.split_once('=').unwrap_or((entry, "")));
        let Some((_, admitted)) = known.find(|(own, _)| own == name) else {
            return Some(format!("the attribute {name:?}"));
        };
        let mut values = text
            .iter()
            .chain(texts)
            .map(|text| String::from_utf8_lossy(text).into_owned())
            .chain(int.map(|int| int.to_string()));
        let refused = values.find(|value| !admitted.is_empty() && !admitted.split('|').any(|own| own == value));
        refused.map(|value| format!("{name} = {value:?}; supported are {}", admitted.replace('|', ", ")))
    }
}

/// Those of ONNX's own domain.
static ALL: LazyLock<HashMap<&str, &Operator>> = LazyLock::new(|| {
    let families = [
        attention::ALL,
        bits::ALL,
        control::ALL,
        determinant::ALL,
        elementwise::ALL,
        gates::ALL,
        images::ALL,
        index::ALL,
        linear::ALL,
        loss::ALL,
        norm::ALL,
        order::ALL,
        random::ALL,
        recurrent::ALL,
        reduce::ALL,
        sampling::ALL,
        scan::ALL,
        scatter::ALL,
        sequence::ALL,
        shape::ALL,
        signal::ALL,
        trigonometry::ALL,
        window::ALL,
    ];
    families.into_iter().flatten().map(|operator| (operator.name, operator)).collect()
});

pub(super) fn find(node: &Node) -> Option<&'static Operator> {
    match &*node.domain {
        "" | "ai.onnx" => ALL.get(&*node.operator).copied(),
        tabular::DOMAIN => tabular::ALL.iter().find(|operator| operator.name == node.operator),
        _ => None,
    }
}

pub(super) fn import(call: &Call) -> Result<Vec<Item>> {
    let operator = find(call.node).ok_or_else(|| error!(Data, "the operator is not supported"))?;
    let mut given = call.node.inputs.iter().enumerate().filter(|(_, name)| !name.is_empty());
    let other_than_tensor = given.find_map(|(index, _)| call.input(index).err());
    match (operator.import, other_than_tensor) {
        (Import::General(import), _) => import(call),
        (_, Some(_)) if operator.name == "Identity" => call.items(0),
        (_, Some(error)) => Err(error),
        (Import::One(import), None) => Ok(vec![import(call)?.into()]),
        (Import::Several(import), None) => Ok(import(call)?.into_iter().map(Item::Tensor).collect()),
    }
}

/// Adds a line for each thing that `outputs` need and that cannot be run.
pub(super) fn find_unsupported(graph: &Graph, outputs: &[&str], opset: i64, found: &mut Vec<String>) {
    let (nodes, needed) = cone(graph, outputs);
    for tensor in graph.initializers.iter().filter(|tensor| needed.contains(&*tensor.name)) {
        if let Err(cause) = tensor::dtype(tensor.element.into()) {
            found.push(format!("the tensor {:?}: {cause}", tensor.name));
        }
    }
    for tensor in graph.sparse_initializers.iter().filter(|tensor| needed.contains(&*tensor.values.name)) {
        found.push(format!("the tensor {:?}: it is sparse", tensor.values.name));
    }

    for node in nodes {
        found.extend(refusals(node, opset).into_iter().map(|cause| format!("{}: {cause}", node.title())));
        for inner in node.subgraphs() {
            find_unsupported(inner, &inner.output_names(), opset, found);
        }
    }
}

/// What is not supported of one node.
fn refusals(node: &Node, opset: i64) -> Vec<String> {
    let operator = match find(node) {
        Some(operator) => operator,
        None if node.domain.is_empty() => return vec!["the operator".to_owned()],
        None => return vec![format!("the operator, of the domain {:?}", node.domain)],
    };

    let mut causes = Vec::new();
    if opset < operator.since {
        causes.push(format!("its form before opset {}", operator.since));
    }
    causes.extend(node.attributes.iter().filter_map(|attribute| operator.refusal(attribute)));
    for tensor in node.attributes.iter().filter_map(|attribute| attribute.tensor.as_ref()) {
        if let Err(cause) = tensor::dtype(tensor.element.into()) {
            causes.push(cause.to_string());
        }
    }
    for (what, names, most) in [("input", &node.inputs, operator.most[0]), ("output", &node.outputs, operator.most[1])]
    {
        let extra = names.iter().skip(most).filter(|name| !name.is_empty());
        causes.extend(extra.map(|name| format!("the {what} {name:?}")));
    }
    causes
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::{ALL, tabular};

    #[test]
    fn the_manual_lists_and_counts_the_operators() {
        let manual = include_str!("../../../../docs/onnx.md");
        let (_, table) = manual.split_once("| family | operators |").unwrap();
        let rows = table.trim_start().lines().take_while(|line| line.starts_with('|'));
        let words = rows.flat_map(|row| row.split('|').nth(2).unwrap().split_whitespace());
        let listed = BTreeSet::from_iter(words.filter(|word| word.starts_with(char::is_uppercase)));

        let of_tables = tabular::ALL.iter().map(|operator| operator.name);
        assert_eq!(listed, ALL.keys().copied().chain(of_tables).collect());
        assert!(manual.contains(&format!("with {} of their operators, and {} of", ALL.len(), tabular::ALL.len())));
    }
}

//! scikit-learn's classifier of two classes, as one that ends in a softmax like all others.
//!
//! Its export has one logit `z`, and gives `1 - sigmoid(z)` beside `sigmoid(z)`. That is the softmax of `0` and `z`. As it
//! is written, the loss would find no logits, and the 1 would be taken for a weight.

use super::proto::{Attribute, Graph, Node};

pub(super) const PRODUCER: &str = "skl2onnx";

pub(super) fn spell_as_softmax(graph: &mut Graph) {
    let found = graph.nodes.iter().enumerate().find_map(|(at, node)| Some((at, logit(graph, node)?.to_owned())));
    let Some((at, logit)) = found else { return };
    let probabilities = graph.nodes[at].output(0).to_owned();
    let zeros = format!("{probabilities}/zeros");
    let logits = format!("{probabilities}/logits");
    let nodes = [
        Node::new("Sub", vec![logit.clone(), logit.clone()], vec![zeros.clone()], Vec::new()),
        Node::new("Concat", vec![zeros, logit], vec![logits.clone()], vec![Attribute::of_int("axis", 1)]),
        Node::new("Softmax", vec![logits], vec![probabilities], vec![Attribute::of_int("axis", -1)]),
    ];
    graph.nodes.splice(at..=at, nodes);
}

/// The logit, if this node joins the two probabilities of one.
fn logit<'a>(graph: &'a Graph, concat: &Node) -> Option<&'a str> {
    let maker = |name: &str, operator: &str| {
        graph.nodes.iter().find(|node| node.output(0) == name).filter(|node| node.operator == operator)
    };
    let tensor = |name: &str| graph.initializers.iter().find(|tensor| tensor.name == name);
    if concat.operator != "Concat" || concat.inputs.len() != 2 || concat.attribute("axis")?.int != Some(1) {
        return None;
    }

    let complement = maker(concat.input(0), "Sub").filter(|sub| sub.input(1) == concat.input(1))?;
    let logit = maker(concat.input(1), "Sigmoid")?.input(0);
    let biased = maker(logit, "Add")?;
    let weight = tensor(maker(biased.input(0), "MatMul")?.input(1))?;
    let is_one_column = matches!(weight.sizes[..], [_, 1]) && tensor(biased.input(1))?.sizes == [1, 1];
    let is_unity = tensor(complement.input(0))?.array().ok()?.item().ok()? == 1.0;
    (is_one_column && is_unity).then_some(logit)
}

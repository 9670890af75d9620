//! Finds the weights that are the matrices of linear layers.

use super::super::proto::Node;
use super::{Decision, Float, Trainable, Wiring};

/// One of them.
pub struct Linear<'a> {
    /// Its weight.
    pub float: &'a Float,
    /// The layer's name in PyTorch, if the file records that, and else the weight's.
    pub module: String,
    /// Whether the weight is `[inputs, outputs]`.
    pub inputs_first: bool,
}

impl Trainable {
    /// Those whose weight has no other use.
    pub fn linear_layers(&self) -> Vec<Linear<'_>> {
        let wiring = Wiring::new(self.network.graph());
        let unnamed = || self.floats.iter().map(|float| (float, Vec::new())).collect();
        let mut layers = Vec::new();
        for (float, parameters) in self.parameters().unwrap_or_else(unnamed) {
            let is_matrix = float.decision == Decision::Weight && float.stored.shape().len() == 2;
            let Some(inputs_first) = orientation(&wiring, &float.names[0], 0).filter(|_| is_matrix) else { continue };
            let name = parameters.first().map_or(&float.names[0], |parameter| &parameter.name);
            layers.push(Linear {
                float,
                module: name.strip_suffix(".weight").unwrap_or(name).to_owned(),
                inputs_first,
            });
        }
        layers
    }
}

/// Whether a matrix has the inputs first, if all its users are products that agree on that.
fn orientation(wiring: &Wiring, name: &str, depth: usize) -> Option<bool> {
    const MAX_DEPTH: usize = 4;
    let of_user = |&(node, index): &(&Node, usize)| {
        let of_output = || if depth < MAX_DEPTH { orientation(wiring, node.output(0), depth + 1) } else { None };
        match (node.operator.as_str(), index) {
            ("MatMul", 1) => Some(true),
            ("Gemm", 1) => Some(node.attribute("transB").and_then(|given| given.int).unwrap_or(0) == 0),
            ("Identity" | "Cast", 0) => of_output(),
            ("Transpose", 0) if node.attribute("perm").is_none_or(|given| given.ints == [1, 0]) => Some(!of_output()?),
            _ => None,
        }
    };
    let mut orientations = wiring.users(name).iter().map(of_user);
    let first = orientations.next()??;
    orientations.all(|other| other == Some(first)).then_some(first)
}

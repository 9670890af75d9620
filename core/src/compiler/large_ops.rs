//! Which of a model's functions run as one op, whether they were recorded so or have been recognised.

use std::collections::BTreeMap;

use crate::ir::{Block, Dim, Node, Program};
use crate::ops::{Attention, Binary, LayerNorm, LinearCrossEntropy, RmsNorm, Rotary, Unary};

/// How often each occurs, by what users call it.
#[derive(Clone, Debug, Default)]
pub struct LargeOps(pub BTreeMap<String, usize>);

impl LargeOps {
    pub(super) fn of(program: &Program) -> Self {
        let mut found = Self::default();
        found.count(program, program.main());
        found
    }

    fn count(&mut self, program: &Program, block: &Block) {
        for node in &block.nodes {
            let name = node.op().map(|op| describe_attention(program, node, op));
            if let Some(name) = name.or_else(|| name_of(node).map(str::to_owned)) {
                *self.0.entry(name).or_default() += 1;
            }
            for inner in &node.blocks {
                self.count(program, inner);
            }
        }
    }
}

fn name_of(node: &Node) -> Option<&'static str> {
    let names = [
        ("layer norm", node.op::<LayerNorm>().is_some()),
        ("RMS norm", node.op::<RmsNorm>().is_some()),
        ("rotary embedding", node.op::<Rotary>().is_some()),
        ("GELU", matches!(node.op(), Some(Unary::Gelu | Unary::GeluTanh))),
        ("SiLU", node.op() == Some(&Unary::Silu)),
        ("SwiGLU", node.op() == Some(&Binary::SwiGlu)),
        ("last product with cross-entropy", node.op::<LinearCrossEntropy>().is_some()),
    ];
    names.into_iter().find_map(|(name, is_it)| is_it.then_some(name))
}

fn describe_attention(program: &Program, node: &Node, op: &Attention) -> String {
    let shape = |index: usize| &program.ty(node.inputs[index]).shape;
    let bias_is_whole = op.slots().bias.is_some_and(|bias| !shape(bias)[2..].contains(&Dim::Fixed(1)));
    let traits = [
        ("causal", op.is_causal),
        ("masked", op.hiding.is_some() && !op.is_causal),
        ("grouped heads", shape(0)[2] != shape(1)[2]),
        ("dropout", op.dropout > 0.0),
        ("a bias", op.has_bias && !bias_is_whole),
        ("a whole matrix as its mask or bias", bias_is_whole),
    ];
    let traits = Vec::from_iter(traits.into_iter().filter_map(|(name, has_it)| has_it.then_some(name)));
    if traits.is_empty() { "attention".to_owned() } else { format!("attention ({})", traits.join(", ")) }
}

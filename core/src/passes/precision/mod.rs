//! What `--precision bf16` means: products take their operands in `bf16`, and activations lie in memory in that type.
//!
//! All arithmetic stays `f32`, and so do weights, their gradients, statistics and what follows the last layer. Before
//! gradients are taken, the activations on both sides of each large op get a mark, whose gradient is a mark too.
//! Afterwards, each marked value is rounded where it is made, for all its uses. None of this depends on the layout.

mod mark;
mod narrow;

pub(crate) use mark::{join_biases, mark_activations};
pub(crate) use narrow::narrow;

use crate::ir::{Builder, Dim, Node, Program, Type};
use crate::ops::{
    Attention, AttentionGrad, Backward, Conv, ConvInputGrad, ConvWeightGrad, Gradients, LinearCrossEntropy, MatMul, Op,
};
use crate::{DType, Result};

/// Its input, which is to lie in memory as `bf16`.
#[derive(Debug)]
struct Mark;

impl Op for Mark {
    fn name(&self) -> &str {
        "stored_in_bf16"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        Ok(vec![Some(b.apply(Self, &[at.gradient()?])?)])
    }

    fn is_view(&self) -> bool {
        true
    }
}

/// The positions of the inputs of `f32` that a node multiplies as matrices.
fn factors(program: &Program, node: &Node) -> Vec<usize> {
    let mut factors = if let Some(product) = node.op::<MatMul>() {
        // An outer product sums nothing, and is how exports multiply positions by frequencies.
        let left = &program.ty(node.inputs[0]).shape;
        let inner = left[left.len() - 1 - usize::from(product.transpose_left)];
        if inner == Dim::Fixed(1) { Vec::new() } else { vec![0, 1] }
    } else if node.op::<Conv>().is_some()
        || node.op::<ConvInputGrad>().is_some()
        || node.op::<ConvWeightGrad>().is_some()
    {
        vec![0, 1]
    } else if node.op::<LinearCrossEntropy>().is_some() {
        vec![1, 2]
    } else if node.op::<Attention>().is_some() {
        vec![0, 1, 2]
    } else if let Some(gradient) = node.op::<AttentionGrad>() {
        let result = gradient.attention.slots().count;
        vec![0, 1, 2, result, result + 2]
    } else {
        Vec::new()
    };
    factors.retain(|&index| program.ty(node.inputs[index]).dtype == DType::F32);
    factors
}

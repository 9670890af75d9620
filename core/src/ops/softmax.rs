//! Softmax and cross-entropy, over the last axis.

use super::sharding::{broadcasting, einsum, trailing};
use super::{Backward, Binary, Gradients, Index, Op, Reduction, Unary, expect, operands, same_float};
use crate::ir::{Builder, Type};
use crate::{DType, Result, ensure};

/// The label whose row has no loss and no gradient.
pub const IGNORED_LABEL: i64 = -100;

/// The softmax of each row.
#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    /// Whether to give its logarithm.
    pub log: bool,
}

fn check_logits(logits: &Type) -> Result<()> {
    ensure!(logits.rank() > 0, Invalid, "the input needs an axis of classes");
    same_float(&[logits]).map(drop)
}

impl Op for Softmax {
    fn name(&self) -> &str {
        if self.log { "log_softmax" } else { "softmax" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        check_logits(x)?;
        Ok(vec![x.clone()])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[inputs[0].rank() - 1]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let y = at.outputs[0];
        let g = at.gradient()?;
        let (probabilities, to_log) = if self.log { (b.apply(Unary::Exp, &[y])?, g) } else { (y, b.mul(g, y)?) };
        let total = b.reduce(Reduction::Sum, to_log, &[b.rank(y) - 1], true)?;
        let share = b.mul(probabilities, total)?;
        Ok(vec![Some(b.apply(Binary::Sub, &[to_log, share])?)])
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        5 * inputs[0].elements() as u64
    }

    fn attributes(&self) -> Option<String> {
        None
    }
}

/// The loss of each row of logits for its `i64` label. A label that is neither a class nor [`IGNORED_LABEL`] is an
/// error when it runs.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy;

impl Op for CrossEntropy {
    fn name(&self) -> &str {
        "cross_entropy"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [logits, labels] = operands(inputs)?;
        check_logits(logits)?;
        let rows = &logits.shape[..logits.rank() - 1];
        expect("with classes on the last axis of the logits, the labels", labels, &Type::new(DType::I64, rows))?;
        Ok(vec![Type::new(logits.dtype, rows)])
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        let rank = inputs[0].rank();
        let rows = Vec::from_iter(0..rank - 1);
        Some(einsum(inputs, &[trailing(rank, rank), rows.clone()], &[rows], &[rank - 1]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        Ok(vec![Some(b.apply(CrossEntropyGrad, &[at.inputs[0], at.inputs[1], at.gradient()?])?)])
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        4 * inputs[0].elements() as u64
    }
}

/// The gradient of the logits of a cross-entropy, from them, the labels and the gradient of its output.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropyGrad;

impl Op for CrossEntropyGrad {
    fn name(&self) -> &str {
        "cross_entropy_grad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [logits, labels, gradient] = operands(inputs)?;
        expect("the gradient", gradient, &CrossEntropy.infer(&[logits, labels])?[0])?;
        Ok(vec![logits.clone()])
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        5 * inputs[0].elements() as u64
    }
}

//! Matrix products.

use super::sharding::{einsum, trailing};
use super::{Backward, Gradients, Index, Op, expect, operands_and_option, same_float};
use crate::ir::{Builder, Dim, Shape, Type, Value};
use crate::{Result, ensure};

/// The product of the matrices in the last two axes of two inputs, whose other axes broadcast.
/// A third input, if there is one, is added to each row.
#[derive(Clone, Copy, Debug, Default)]
pub struct MatMul {
    /// Whether the left matrices are stored transposed.
    pub transpose_left: bool,
    /// Whether the right matrices are stored transposed.
    pub transpose_right: bool,
}

/// The batch axes, rows and columns of an operand.
fn matrices(ty: &Type, transposed: bool) -> Result<(&[Dim], Dim, Dim)> {
    ensure!(ty.rank() >= 2, Invalid, "{ty} must have at least two axes");
    let (batch, matrix) = ty.shape.split_at(ty.rank() - 2);
    Ok((batch, matrix[usize::from(transposed)], matrix[usize::from(!transposed)]))
}

impl MatMul {
    fn of(b: &mut Builder, left: (Value, bool), right: (Value, bool)) -> Result<Value> {
        b.apply(Self { transpose_left: left.1, transpose_right: right.1 }, &[left.0, right.0])
    }
}

impl Op for MatMul {
    fn name(&self) -> &str {
        "matmul"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let ([left, right], bias) = operands_and_option(inputs)?;
        let dtype = same_float(inputs)?;
        let (left_batch, rows, inner) = matrices(left, self.transpose_left)?;
        let (right_batch, other, columns) = matrices(right, self.transpose_right)?;
        ensure!(inner.unify(other).is_some(), Invalid, "the inner sizes, {inner} and {other}, must be equal");
        bias.map_or(Ok(()), |bias| expect("the bias", bias, &Type::new(dtype, &[columns][..])))?;
        let batch = Shape::broadcast(left_batch, right_batch)?;
        Ok(vec![Type::new(dtype, batch.iter().copied().chain([rows, columns]).collect::<Shape>())])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        let stack = outputs[0].rank() - 2;
        let [rows, columns, inner] = [stack, stack + 1, stack + 2];
        let labels = |ty: &Type, mut matrix: [usize; 2], is_transposed: bool| {
            if is_transposed {
                matrix.reverse();
            }
            [trailing(ty.rank() - 2, stack), matrix.to_vec()].concat()
        };
        let left = labels(inputs[0], [rows, inner], self.transpose_left);
        let right = labels(inputs[1], [inner, columns], self.transpose_right);
        let result = labels(outputs[0], [rows, columns], false);
        // Each term of the sum would have the bias.
        let mixed = Vec::from_iter(inputs.get(2).map(|_| inner));
        Some(einsum(inputs, &[left, right, vec![columns]], &[result], &mixed))
    }

    /// A stack of matrices times one matrix is one tall product, whose weight gradient needs no sum over the stack.
    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let mut sizes = b.shape(inputs[0]).to_vec();
        if self.transpose_left || sizes.len() == 2 || b.rank(inputs[1]) > 2 {
            return Ok(None);
        }
        let inner = sizes.pop().expect("a matrix has axes");
        let tall = b.reshape(inputs[0], &[Dim::product(&sizes), inner])?;
        let product = b.apply(*self, &[&[tall], &inputs[1..]].concat())?;
        sizes.push(b.shape(product)[1]);
        Ok(Some(vec![b.reshape(product, &sizes)?]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let left = at.inputs[0];
        let right = at.inputs[1];
        let g = at.gradient()?;
        let to_left = match self.transpose_left {
            false => Self::of(b, (g, false), (right, !self.transpose_right))?,
            true => Self::of(b, (right, self.transpose_right), (g, true))?,
        };
        let to_right = match self.transpose_right {
            false => Self::of(b, (left, !self.transpose_left), (g, false))?,
            true => Self::of(b, (g, true), (left, self.transpose_left))?,
        };
        at.inputs.iter().zip([to_left, to_right, g]).map(|(&input, full)| b.sum_like(full, input).map(Some)).collect()
    }

    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        let inner = inputs[0].shape.sizes()[inputs[0].rank() - 1 - usize::from(self.transpose_left)];
        (outputs[0].elements() as u64).saturating_mul(2 * inner as u64)
    }

    fn attributes(&self) -> Option<String> {
        let side = match (self.transpose_left, self.transpose_right) {
            (false, false) => return None,
            (true, false) => "left",
            (false, true) => "right",
            (true, true) => "both",
        };
        Some(format!("{{ transpose: {side} }}"))
    }
}

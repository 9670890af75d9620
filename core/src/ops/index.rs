//! Ops that address one axis by a tensor of `i64` positions. A position out of range is an error when it runs.

use std::sync::Arc;

use super::{Backward, Gradients, Op, check_axis, operands, same_float, with_resolved};
use crate::ir::{Builder, Dim, Shape, Type, Value};
use crate::{DType, Result, ensure};

/// Picks positions of an axis, which the axes of the second input replace.
#[derive(Clone, Copy, Debug)]
pub struct Gather {
    /// The axis.
    pub axis: usize,
    /// Whether negative positions count from the end. If not, they are out of range.
    pub from_end: bool,
}

impl Op for Gather {
    fn name(&self) -> &str {
        "gather"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x, positions] = operands(inputs)?;
        check_axis(self.axis, x)?;
        ensure!(positions.dtype == DType::I64, Invalid, "positions must be i64, not {}", positions.dtype);
        let shape = [&x.shape[..self.axis], &positions.shape, &x.shape[self.axis + 1..]].concat();
        Ok(vec![Type::new(x.dtype, &shape[..])])
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let op = ScatterAdd { gather: *self, size: b.shape(at.inputs[0])[self.axis] };
        Ok(vec![Some(b.apply(op, &[at.gradient()?, at.inputs[1]])?)])
    }

    fn flops(&self, _: &[&Type], _: &[&Type]) -> u64 {
        0
    }

    fn along(&self, _: usize) -> Option<usize> {
        Some(self.axis)
    }
}

/// Zeros, to which the first input is added, in order, at the positions that a gather would pick.
#[derive(Clone, Copy, Debug)]
pub struct ScatterAdd {
    /// The gather that this is the transpose of.
    pub gather: Gather,
    /// The size of its axis.
    pub size: Dim,
}

impl Op for ScatterAdd {
    fn name(&self) -> &str {
        "scatter_add"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x, positions] = operands(inputs)?;
        let (start, end) = (self.gather.axis, self.gather.axis + positions.rank());
        let fits = positions.dtype == DType::I64
            && x.shape.get(start..end).and_then(|own| positions.shape.unify(own)).is_some();
        ensure!(fits, Invalid, "the positions must be i64, with the shape that the input has from axis {start}");
        let shape: Shape = [&x.shape[..start], &[self.size], &x.shape[end..]].concat().into_iter().collect();
        Ok(vec![Type::new(same_float(&[x])?, shape)])
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        with_resolved(b, &[self.size], |sizes| Self { size: sizes[0], ..*self })
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        Ok(vec![Some(b.apply(self.gather, &[at.gradient()?, at.inputs[1]])?)])
    }
}

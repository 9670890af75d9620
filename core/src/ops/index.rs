//! Ops that address one axis by a tensor of `i64` positions. A position out of range is an error when it runs.

use std::sync::Arc;

use super::sharding::{einsum, trailing};
use super::{
    Backward, Band, Compare, Gradients, Index, OnBand, Op, Select, check_axis, operands, same_float, with_resolved,
};
use crate::ir::{Builder, Dim, Shape, Type, Value};
use crate::{Array, DType, Result, ensure};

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

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        let rank = inputs[0].rank();
        let table = trailing(rank, rank);
        let positions = Vec::from_iter(rank..rank + inputs[1].rank());
        let result = [&table[..self.axis], &positions, &table[self.axis + 1..]].concat();
        let mut indices = einsum(inputs, &[table, positions], &[result], &[]);
        for index in &mut indices {
            index.needs_band = index.inputs[0].is_some_and(|along| along.axis == self.axis);
        }
        Some(indices)
    }

    fn on_band(&self, b: &mut Builder, at: &OnBand) -> Result<Option<Vec<Value>>> {
        if !at.index.needs_band {
            return Ok(None);
        }
        let table = at.inputs[0];
        let own = b.within_band(at.inputs[1], at.band, at.index.size.size(), self.from_end)?;
        let is_elsewhere = b.with_number(own, Compare::Less, 0.0)?;
        let first = b.scalar(DType::I64, 0.0);
        let own = b.apply(Select, &[is_elsewhere, first, own])?;
        let picked = b.apply(*self, &[table, own])?;

        let ones = vec![Dim::Fixed(1); b.rank(table) - self.axis - 1];
        let is_elsewhere = b.reshape(is_elsewhere, &[&b.shape(own)[..], &ones].concat())?;
        let zero = b.scalar(b.dtype(table), 0.0);
        b.apply_all(Select, &[is_elsewhere, zero, picked]).map(Some)
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let op = ScatterAdd { gather: *self, size: b.shape(at.inputs[0])[self.axis] };
        Ok(vec![Some(b.apply(op, &[at.gradient()?, at.inputs[1]])?)])
    }

    fn flops(&self, _: &[&Type], _: &[&Type]) -> u64 {
        0
    }
}

impl Builder {
    /// Where positions among `size` lie within a band, or -1. One that is out of range is an error, as in any lookup.
    pub(super) fn within_band(&mut self, positions: Value, band: Band, size: usize, from_end: bool) -> Result<Value> {
        let own = band.of(size);
        let within = |position: usize| if own.contains(&position) { (position - own.start) as i64 } else { -1 };
        let table = self.constant(Array::new(&[size], &Vec::from_iter((0..size).map(within)))?);
        self.apply(Gather { axis: 0, from_end }, &[table, positions])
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
        let start = self.gather.axis;
        let end = self.gather.axis + positions.rank();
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

//! Ops that combine the elements along axes.

use std::ops::Range;
use std::sync::Arc;

use super::sharding::{Labels, broadcasting, einsum, trailing};
use super::{Backward, Binary, Compare, Gradients, Index, Op, Select, Sharding, check_axis, operands};
use crate::ir::{Builder, Dim, Shape, Size, Type, Value};
use crate::{DType, Result, ensure};

/// How elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// The sum of their squares.
    SumSquares,
    /// Their product.
    Product,
    /// The largest, or NaN if there is one. Ties share the gradient.
    Max,
    /// The smallest, or NaN if there is one. Ties share the gradient.
    Min,
}

impl Reduction {
    /// How the results for parts of the elements are combined.
    pub fn of_parts(self) -> Self {
        if self == Self::SumSquares { Self::Sum } else { self }
    }
}

/// Combines the elements of neighbouring axes. [`Builder::reduce`] takes any axes.
#[derive(Clone, Debug)]
pub struct Reduce {
    /// How.
    pub reduction: Reduction,
    /// The axes.
    pub axes: Range<usize>,
    /// Whether they stay, with size 1.
    pub keep: bool,
}

fn reduced(x: &Type, axes: &Range<usize>, keep: bool) -> Shape {
    let dim = |axis| if axes.contains(&axis) { keep.then_some(Dim::Fixed(1)) } else { Some(x.shape[axis]) };
    (0..x.rank()).filter_map(dim).collect()
}

fn reduced_labels(x: &Type, axes: &Range<usize>, keep: bool) -> Labels {
    let label = |axis| if axes.contains(&axis) { keep.then_some(x.rank()) } else { Some(axis) };
    (0..x.rank()).filter_map(label).collect()
}

impl Op for Reduce {
    fn name(&self) -> &str {
        match self.reduction {
            Reduction::Sum => "reduce_sum",
            Reduction::SumSquares => "reduce_sum_squares",
            Reduction::Product => "reduce_product",
            Reduction::Max => "reduce_max",
            Reduction::Min => "reduce_min",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        ensure!(self.axes.start <= self.axes.end, Invalid, "the axes {:?} run backwards", self.axes);
        self.axes.end.checked_sub(1).map_or(Ok(()), |last| check_axis(last, x))?;
        let allowed = x.dtype != DType::Bool || matches!(self.reduction, Reduction::Max | Reduction::Min);
        ensure!(allowed, Invalid, "it needs numbers, not bool; cast the input");
        Ok(vec![Type::new(x.dtype, reduced(x, &self.axes, self.keep))])
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        let rank = inputs[0].rank();
        let result = reduced_labels(inputs[0], &self.axes, self.keep);
        let mut indices = einsum(inputs, &[trailing(rank, rank)], &[result], &[]);
        for index in &mut indices {
            if let Sharding::Partial(reduction) = &mut index.outputs[0] {
                *reduction = self.reduction.of_parts();
            }
        }
        Some(indices)
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        if self.keep {
            return Ok(None);
        }
        let kept = b.apply(Self { keep: true, ..self.clone() }, inputs)?;
        Ok(Some(vec![b.reshape(kept, &reduced(b.ty(kept), &self.axes, false))?]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let x = at.inputs[0];
        let y = at.outputs[0];
        let g = at.gradient()?;
        let along = |reduction| Self { reduction, ..self.clone() };
        let zero = b.scalar(b.dtype(x), 0.0);
        let gradient = match self.reduction {
            Reduction::Sum => b.broadcast(g, &b.shape(x))?,
            Reduction::SumSquares => {
                let doubled = b.with_number(g, Binary::Mul, 2.0)?;
                b.mul(x, doubled)?
            }
            Reduction::Max | Reduction::Min => {
                let wins = b.apply(Compare::Equal, &[x, y])?;
                let wins = b.cast(wins, b.dtype(x))?;
                let winners = b.apply(along(Reduction::Sum), &[wins])?;
                let share = b.apply(Binary::Div, &[g, winners])?;
                b.mul(wins, share)?
            }
            Reduction::Product => {
                // The product of the other elements, found without dividing by a zero.
                let is_zero = b.apply(Compare::Equal, &[x, zero])?;
                let one = b.scalar(b.dtype(x), 1.0);
                let nonzero = b.apply(Select, &[is_zero, one, x])?;
                let product = b.apply(along(Reduction::Product), &[nonzero])?;
                let others = b.apply(Binary::Div, &[product, nonzero])?;
                let own_zeros = b.cast(is_zero, b.dtype(x))?;
                let zeros = b.apply(along(Reduction::Sum), &[own_zeros])?;
                let no_other_zero = b.apply(Compare::Equal, &[zeros, own_zeros])?;
                let slope = b.apply(Select, &[no_other_zero, others, zero])?;
                b.mul(g, slope)?
            }
        };
        Ok(vec![Some(gradient)])
    }

    fn attributes(&self) -> Option<String> {
        Some(format!("{{ axes: {:?} }}", self.axes))
    }
}

/// The position of the largest or smallest element of an axis, as `i64`. A NaN wins.
#[derive(Clone, Copy, Debug)]
pub struct ArgExtreme {
    /// The axis.
    pub axis: usize,
    /// Whether the largest wins.
    pub largest: bool,
    /// Whether the last of equals wins.
    pub last: bool,
    /// Whether the axis stays, with size 1.
    pub keep: bool,
}

impl Op for ArgExtreme {
    fn name(&self) -> &str {
        if self.largest { "argmax" } else { "argmin" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        check_axis(self.axis, x)?;
        ensure!(x.shape[self.axis] != Dim::Fixed(0), Invalid, "axis {} is empty", self.axis);
        Ok(vec![Type::new(DType::I64, reduced(x, &(self.axis..self.axis + 1), self.keep))])
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        let rank = inputs[0].rank();
        let result = reduced_labels(inputs[0], &(self.axis..self.axis + 1), self.keep);
        Some(einsum(inputs, &[trailing(rank, rank)], &[result], &[self.axis]))
    }
}

/// Running sums along an axis.
#[derive(Clone, Copy, Debug)]
pub struct CumSum {
    /// The axis.
    pub axis: usize,
    /// Whether they run from the end.
    pub reverse: bool,
    /// Whether each leaves out its own element.
    pub exclusive: bool,
}

impl Op for CumSum {
    fn name(&self) -> &str {
        "cumsum"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        check_axis(self.axis, x)?;
        ensure!(x.dtype != DType::Bool, Invalid, "it needs numbers, not bool; cast the input");
        Ok(vec![x.clone()])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[self.axis]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        Ok(vec![Some(b.apply(Self { reverse: !self.reverse, ..*self }, &[at.gradient()?])?)])
    }
}

/// The product of the sizes of some of the input's axes, as a scalar of its element type.
#[derive(Clone, Debug)]
pub struct Extent {
    /// The axes.
    pub axes: Vec<usize>,
}

impl Op for Extent {
    fn name(&self) -> &str {
        "extent"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        for &axis in &self.axes {
            check_axis(axis, x)?;
        }
        Ok(vec![Type::fixed(x.dtype, &[])])
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let extent = self.of(b.ty(inputs[0]));
        Ok(Some(vec![b.size(b.dtype(inputs[0]), extent)?]))
    }
}

impl Extent {
    pub(super) fn of(&self, ty: &Type) -> Size {
        let dims: Shape = self.axes.iter().map(|&axis| ty.shape[axis]).collect();
        Size::of(Dim::product(&dims)).expect("the program is being lowered")
    }
}

/// A size as a scalar. It becomes a constant when the free axes are bound.
#[derive(Clone, Copy, Debug)]
pub struct SizeOf {
    /// The size.
    pub size: Size,
    /// The scalar's type.
    pub dtype: DType,
}

impl Op for SizeOf {
    fn name(&self) -> &str {
        "size"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        operands::<0>(inputs)?;
        Ok(vec![Type::fixed(self.dtype, &[])])
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        Ok(Some(Arc::new(Self { size: b.axes().resolve(self.size), ..*self })))
    }

    fn lower(&self, b: &mut Builder, _: &[Value]) -> Result<Option<Vec<Value>>> {
        Ok(self.size.number().map(|number| vec![b.scalar(self.dtype, number as f64)]))
    }

    fn attributes(&self) -> Option<String> {
        Some(self.size.to_string())
    }
}

impl Builder {
    /// A size as a scalar.
    pub fn size(&mut self, dtype: DType, size: Size) -> Result<Value> {
        self.apply(SizeOf { size, dtype }, &[])
    }

    /// Combines the elements along any `axes`, which with `keep` stay with size 1.
    pub fn reduce(&mut self, mut reduction: Reduction, mut x: Value, axes: &[usize], keep: bool) -> Result<Value> {
        let mut sorted = axes.to_vec();
        sorted.sort_unstable();
        ensure!(sorted.is_sorted_by(|a, b| a < b), Invalid, "the axes {axes:?} repeat{}", self.origin);
        if axes.is_empty() && reduction == Reduction::SumSquares {
            return self.mul(x, x);
        }
        for run in sorted.chunk_by(|a, b| a + 1 == *b).rev() {
            x = self.apply(Reduce { reduction, axes: run[0]..run[0] + run.len(), keep }, &[x])?;
            reduction = reduction.of_parts();
        }
        Ok(x)
    }

    /// 0, 1, 2 and so on, as `i64`. It takes no memory until it is needed.
    pub fn iota(&mut self, len: Dim) -> Result<Value> {
        let ones = self.fill(DType::I64, &[len], 1.0)?;
        self.apply(CumSum { axis: 0, reverse: false, exclusive: true }, &[ones])
    }

    /// Combines all elements into a scalar.
    pub fn reduce_all(&mut self, reduction: Reduction, x: Value) -> Result<Value> {
        self.reduce(reduction, x, &(0..self.rank(x)).collect::<Vec<_>>(), false)
    }

    /// The mean along `axes`.
    pub fn mean(&mut self, x: Value, axes: &[usize], keep: bool) -> Result<Value> {
        let sum = self.reduce(Reduction::Sum, x, axes, keep)?;
        let count = self.apply(Extent { axes: axes.to_vec() }, &[x])?;
        self.apply(Binary::Div, &[sum, count])
    }

    /// The transpose of a broadcast: sums `x` down to the shape of `like`.
    pub fn sum_like(&mut self, x: Value, like: Value) -> Result<Value> {
        let from = self.shape(x);
        let to = self.shape(like);
        let added = from.len() - to.len();
        let axes: Vec<usize> = (0..from.len()).filter(|&axis| axis < added || to[axis - added] != from[axis]).collect();
        let sum = self.reduce(Reduction::Sum, x, &axes, true)?;
        self.reshape(sum, &to)
    }
}

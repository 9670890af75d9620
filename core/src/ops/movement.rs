//! Ops that rearrange whole axes.

use std::sync::Arc;

use super::sharding::{broadcasting, einsum, trailing};
use super::{Along, Backward, Gradients, Index, OnBand, Op, Sharding, operands, with_resolved};
use crate::ir::{Builder, Dim, Shape, Type, Value};
use crate::{DType, Result, ensure};

/// The input unchanged, as a value of its own that passes do not look through.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// Whether gradients flow through it.
    pub differentiable: bool,
}

impl Op for Identity {
    fn name(&self) -> &str {
        if self.differentiable { "identity" } else { "detach" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![operands::<1>(inputs)?[0].clone()])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[]))
    }

    fn gradient(&self, _: &mut Builder, at: &Backward) -> Result<Gradients> {
        Ok(vec![self.differentiable.then_some(at.gradient()?)])
    }

    fn is_view(&self) -> bool {
        true
    }

    fn attributes(&self) -> Option<String> {
        None
    }
}

/// The same elements under another shape.
#[derive(Clone, Debug)]
pub struct Reshape {
    /// The new shape. One axis may be [`Dim::Unknown`], and takes what is left.
    pub shape: Shape,
}

/// The product of the known sizes, and the other axes.
fn factor(shape: &[Dim]) -> (usize, Vec<Dim>) {
    let product = shape.iter().filter_map(|dim| dim.fixed()).fold(1, usize::saturating_mul);
    (product, shape.iter().copied().filter(|dim| dim.fixed().is_none()).collect())
}

/// Where the elements of a shape fall into `runs`, and the fixed size that is left of that axis in each.
fn locate(shape: &[Dim], runs: Dim) -> Option<(Along, usize)> {
    (0..shape.len()).find_map(|axis| {
        let outer = runs.over(Dim::product(&shape[..axis]))?;
        let left = shape[axis].over(outer)?.fixed().filter(|&left| left > 1)?;
        Some((Along { axis, outer }, left))
    })
}

impl Reshape {
    /// The open axis stays unknown if it takes numbers to find it.
    fn symbolic_shape(&self, x: &Type, open: Option<usize>) -> Result<Shape> {
        let have = Dim::product(&x.shape);
        let Some(axis) = open else {
            let want = Dim::product(&self.shape);
            ensure!(have == want, Invalid, "{have} elements do not fit {:?}, of {want}", self.shape);
            return Ok(self.shape.clone());
        };
        let others = Dim::product(&self.shape.with(axis, 1));
        Ok(self.shape.with(axis, have.over(others).unwrap_or(Dim::Unknown)))
    }
}

impl Op for Reshape {
    fn name(&self) -> &str {
        "reshape"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        let open: Vec<usize> = (0..self.shape.len()).filter(|&axis| self.shape[axis] == Dim::Unknown).collect();
        ensure!(open.len() <= 1, Invalid, "only one axis of {:?} can be left open", self.shape);
        if x.shape.iter().chain(&*self.shape).any(|dim| matches!(dim, Dim::Symbolic(_))) {
            return Ok(vec![Type::new(x.dtype, self.symbolic_shape(x, open.first().copied())?)]);
        }
        let (have, mut spare) = factor(&x.shape);
        let (want, mut missing) = factor(&self.shape);
        missing.retain(|dim| {
            *dim != Dim::Unknown && spare.iter().position(|other| other == dim).map(|at| spare.remove(at)).is_none()
        });
        let mut shape = self.shape.clone();
        match (&spare[..], &missing[..], open.first()) {
            ([], [], None) => ensure!(have == want, Invalid, "{have} elements do not fit {shape:?}, of {want}"),
            ([], [], Some(&axis)) => {
                ensure!(want > 0 && have % want == 0, Invalid, "{have} elements do not fit {shape:?}");
                shape[axis] = Dim::Fixed(have / want);
            }
            ([only], [], Some(&axis)) if have == want => shape[axis] = *only,
            _ => {}
        }
        Ok(vec![Type::new(x.dtype, shape)])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        let shapes = [&inputs[0].shape, &outputs[0].shape];
        let dims = || shapes.iter().flat_map(|shape| shape.iter());
        if dims().any(|dim| matches!(dim, Dim::Named(_) | Dim::Unknown | Dim::Fixed(0))) {
            return None;
        }

        // An index begins wherever an axis of either shape does, if that is within an axis of the other.
        let starts = shapes.iter().flat_map(|shape| (0..shape.len()).map(|axis| Dim::product(&shape[..axis])));
        let mut indices = Vec::<Index>::new();
        for start in starts {
            let [Some((from, before)), Some((to, after))] = shapes.map(|shape| locate(shape, start)) else { continue };
            if indices.iter().all(|index| index.inputs[0] != Some(from)) {
                let size = num_integer::gcd(before, after).into();
                let outputs = vec![Sharding::Split(to)];
                indices.push(Index { size, inputs: vec![Some(from)], outputs, needs_band: false });
            }
        }
        Some(indices)
    }

    fn on_band(&self, b: &mut Builder, at: &OnBand) -> Result<Option<Vec<Value>>> {
        Ok(Some(vec![b.reshape(at.inputs[0], &at.outputs[0].shape)?]))
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        with_resolved(b, &self.shape, |shape| Self { shape })
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        Ok(vec![Some(b.reshape(at.gradient()?, &b.shape(at.inputs[0]))?)])
    }

    fn is_view(&self) -> bool {
        true
    }

    fn attributes(&self) -> Option<String> {
        None
    }
}

/// Reorders the axes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transpose {
    /// For each axis of the output, the input's axis that it is.
    pub axes: Vec<usize>,
}

impl Transpose {
    /// The transpose that undoes this one.
    pub fn inverse(&self) -> Self {
        let mut axes = vec![0; self.axes.len()];
        self.axes.iter().enumerate().for_each(|(to, &from)| axes[from] = to);
        Self { axes }
    }

    /// This transpose and then `next`, as one.
    pub fn then(&self, next: &Self) -> Self {
        Self { axes: next.axes.iter().map(|&axis| self.axes[axis]).collect() }
    }

    /// Moves one of `rank` axes to another position.
    pub fn moving(rank: usize, from: usize, to: usize) -> Self {
        let mut axes: Vec<usize> = (0..rank).filter(|&axis| axis != from).collect();
        axes.insert(to.min(axes.len()), from);
        Self { axes }
    }
}

impl Op for Transpose {
    fn name(&self) -> &str {
        "transpose"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        let complete = self.axes.len() == x.rank() && (0..x.rank()).all(|axis| self.axes.contains(&axis));
        ensure!(complete, Invalid, "{:?} must name each of the {} axes once", self.axes, x.rank());
        Ok(vec![Type::new(x.dtype, self.axes.iter().map(|&axis| x.shape[axis]).collect::<Shape>())])
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        let rank = self.axes.len();
        Some(einsum(inputs, &[trailing(rank, rank)], std::slice::from_ref(&self.axes), &[]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        Ok(vec![Some(b.apply(self.inverse(), &[at.gradient()?])?)])
    }

    fn flops(&self, _: &[&Type], _: &[&Type]) -> u64 {
        0
    }
}

/// Repeats the input along new leading axes and along its axes of size 1.
#[derive(Clone, Debug)]
pub struct Broadcast {
    /// The shape of the output.
    pub shape: Shape,
}

impl Op for Broadcast {
    fn name(&self) -> &str {
        "broadcast"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        ensure!(!self.shape.contains(&Dim::Unknown), Invalid, "each axis of {:?} needs a size or a name", self.shape);
        let fits = Shape::broadcast(&x.shape, &self.shape)?.unify(&self.shape).is_some();
        ensure!(fits, Invalid, "it does not broadcast to {:?}", self.shape);
        Ok(vec![Type::new(x.dtype, self.shape.clone())])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[]))
    }

    fn on_band(&self, b: &mut Builder, at: &OnBand) -> Result<Option<Vec<Value>>> {
        Ok(Some(vec![b.broadcast(at.inputs[0], &at.outputs[0].shape)?]))
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        with_resolved(b, &self.shape, |shape| Self { shape })
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        Ok(vec![Some(b.sum_like(at.gradient()?, at.inputs[0])?)])
    }

    fn flops(&self, _: &[&Type], _: &[&Type]) -> u64 {
        0
    }

    fn attributes(&self) -> Option<String> {
        None
    }
}

impl Builder {
    /// `x` under another shape.
    pub fn reshape(&mut self, x: Value, sizes: &[impl Into<Dim> + Copy]) -> Result<Value> {
        let shape = Shape::from(sizes);
        if self.ty(x).shape == shape { Ok(x) } else { self.apply(Reshape { shape }, &[x]) }
    }

    /// `x` repeated to a shape.
    pub fn broadcast(&mut self, x: Value, sizes: &[impl Into<Dim> + Copy]) -> Result<Value> {
        let shape = Shape::from(sizes);
        if self.ty(x).shape == shape { Ok(x) } else { self.apply(Broadcast { shape }, &[x]) }
    }

    /// A tensor of one repeated number.
    pub fn fill(&mut self, dtype: DType, sizes: &[impl Into<Dim> + Copy], number: f64) -> Result<Value> {
        let number = self.scalar(dtype, number);
        self.broadcast(number, sizes)
    }

    /// Runs `apply` on `x` with `axis` moved to the end, and moves the last axis of its result back.
    pub fn on_last_axis(
        &mut self,
        x: Value,
        axis: usize,
        apply: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let rank = self.rank(x);
        if axis + 1 == rank {
            return apply(self, x);
        }
        ensure!(axis < rank, Invalid, "there is no axis {axis} in {}{}", self.ty(x), self.origin);
        let to_end = Transpose::moving(rank, axis, rank);
        let back = to_end.inverse();
        let moved = self.apply(to_end, &[x])?;
        let result = apply(self, moved)?;
        self.apply(back, &[result])
    }
}

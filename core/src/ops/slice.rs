//! Ops that cut and join along one axis.

use std::sync::Arc;

use super::sharding::broadcasting;
use super::{Along, Backward, Gradients, Index, OnBand, Op, Sharding, check_axis, operands, same_dtype, with_resolved};
use crate::ir::{Builder, Dim, Shape, Type, Value};
use crate::{Result, ensure, error};

/// Evenly spaced positions of one axis.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    /// The axis.
    pub axis: usize,
    /// The first position.
    pub start: Dim,
    /// How many positions.
    pub len: Dim,
    /// From one to the next; negative runs backwards.
    pub step: isize,
}

impl Slice {
    /// Neighbouring positions.
    pub fn run(axis: usize, start: impl Into<Dim>, len: impl Into<Dim>) -> Self {
        Self { axis, start: start.into(), len: len.into(), step: 1 }
    }

    /// Sizes that are not numbers yet are checked when they are.
    fn check(&self, size: Dim) -> Result<()> {
        let Self { axis, start, len, step } = *self;
        ensure!(step != 0, Invalid, "the step must not be 0");
        let (Dim::Fixed(start), Dim::Fixed(len)) = (start, len) else { return Ok(()) };
        let last = start as i128 + (len as i128 - 1) * step as i128;
        let inside = size.fixed().is_none_or(|size| len == 0 || (start < size && (0..size as i128).contains(&last)));
        ensure!(inside, Invalid, "positions {start} to {last} lie outside axis {axis}, of size {size}");
        Ok(())
    }
}

impl Op for Slice {
    fn name(&self) -> &str {
        "slice"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        check_axis(self.axis, x)?;
        self.check(x.shape[self.axis])?;
        Ok(vec![Type::new(x.dtype, x.shape.with(self.axis, self.len))])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[self.axis]))
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        with_resolved(b, &[self.start, self.len], |sizes| Self { start: sizes[0], len: sizes[1], ..*self })
    }

    fn attributes(&self) -> Option<String> {
        let Self { axis, start, len, step } = self;
        Some(format!("{{ axis: {axis}, start: {start}, len: {len}, step: {step} }}"))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let size = b.shape(at.inputs[0])[self.axis];
        Ok(vec![Some(b.apply(Unslice { slice: *self, size }, &[at.gradient()?])?)])
    }

    fn flops(&self, _: &[&Type], _: &[&Type]) -> u64 {
        0
    }
}

/// Zeros, with the input at the positions of a slice.
#[derive(Clone, Copy, Debug)]
pub struct Unslice {
    /// Where the input goes.
    pub slice: Slice,
    /// The size of that axis in the output.
    pub size: Dim,
}

impl Op for Unslice {
    fn name(&self) -> &str {
        "unslice"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        let Slice { axis, len, .. } = self.slice;
        check_axis(axis, x)?;
        ensure!(x.shape[axis].unify(len).is_some(), Invalid, "axis {axis} must have size {len}");
        self.slice.check(self.size)?;
        Ok(vec![Type::new(x.dtype, x.shape.with(axis, self.size))])
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        with_resolved(b, &[self.slice.start, self.slice.len, self.size], |sizes| Self {
            slice: Slice { start: sizes[0], len: sizes[1], ..self.slice },
            size: sizes[2],
        })
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        Ok(vec![Some(b.apply(self.slice, &[at.gradient()?])?)])
    }

    fn flops(&self, _: &[&Type], _: &[&Type]) -> u64 {
        0
    }
}

/// If all parts have one fixed size along an axis: that size, and where their positions lie once they are joined.
fn equal_parts(parts: &[&Type], axis: usize) -> Option<(Dim, Along)> {
    let size = parts[0].shape[axis];
    let are_equal = size.fixed().is_some() && parts.iter().all(|part| part.shape[axis] == size);
    are_equal.then_some((size, Along { axis, outer: parts.len().into() }))
}

/// Joins its inputs along an axis.
#[derive(Clone, Copy, Debug)]
pub struct Concat {
    /// The axis.
    pub axis: usize,
}

impl Op for Concat {
    fn name(&self) -> &str {
        "concat"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let dtype = same_dtype(inputs)?;
        let axis = self.axis;
        for input in inputs.iter() {
            check_axis(axis, input)?;
        }
        let others = inputs[0].shape.with(axis, Dim::Unknown);
        let others = inputs.iter().try_fold(others, |shape, input| shape.unify(&input.shape.with(axis, Dim::Unknown)));
        let others = others.ok_or_else(|| error!(Invalid, "all axes but {axis} must have equal sizes"))?;
        let total = inputs.iter().fold(Dim::Fixed(0), |total, input| total.plus(input.shape[axis]));
        Ok(vec![Type::new(dtype, others.with(axis, total))])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        let mut indices = broadcasting(inputs, outputs, &[self.axis]);
        indices.extend(equal_parts(inputs, self.axis).map(|(size, joined)| Index {
            size,
            inputs: vec![Some(Along::axis(self.axis)); inputs.len()],
            outputs: vec![Sharding::Split(joined)],
            needs_band: false,
        }));
        Some(indices)
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let sizes = at.inputs.iter().map(|&input| b.shape(input)[self.axis]).collect();
        Ok(b.apply_all(Split { axis: self.axis, sizes }, &[at.gradient()?])?.into_iter().map(Some).collect())
    }

    fn flops(&self, _: &[&Type], _: &[&Type]) -> u64 {
        0
    }
}

/// Cuts its input into consecutive parts along an axis.
#[derive(Clone, Debug)]
pub struct Split {
    /// The axis.
    pub axis: usize,
    /// The size of each part.
    pub sizes: Shape,
}

impl Op for Split {
    fn name(&self) -> &str {
        "split"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        let Self { axis, sizes } = self;
        check_axis(*axis, x)?;
        let total = sizes.iter().fold(Dim::Fixed(0), |total, &size| total.plus(size));
        let whole = !sizes.is_empty() && x.shape[*axis].unify(total).is_some();
        ensure!(whole, Invalid, "the parts {sizes:?} must add up to the size of axis {axis}, {}", x.shape[*axis]);
        Ok(sizes.iter().map(|&size| Type::new(x.dtype, x.shape.with(*axis, size))).collect())
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        let mut indices = broadcasting(inputs, outputs, &[self.axis]);
        indices.extend(equal_parts(outputs, self.axis).map(|(size, joined)| Index {
            size,
            inputs: vec![Some(joined)],
            outputs: vec![Sharding::Split(Along::axis(self.axis)); outputs.len()],
            needs_band: false,
        }));
        Some(indices)
    }

    fn on_band(&self, b: &mut Builder, at: &OnBand) -> Result<Option<Vec<Value>>> {
        let sizes = at.outputs.iter().map(|part| part.shape[self.axis]).collect();
        b.apply_all(Self { sizes, axis: self.axis }, at.inputs).map(Some)
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        with_resolved(b, &self.sizes, |sizes| Self { sizes, axis: self.axis })
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let part = |(&output, gradient): (_, &Option<_>)| match gradient {
            Some(gradient) => Ok(*gradient),
            None => b.fill(b.dtype(output), &b.shape(output), 0.0),
        };
        let parts = at.outputs.iter().zip(at.gradients).map(part).collect::<Result<Vec<_>>>()?;
        Ok(vec![Some(b.apply(Concat { axis: self.axis }, &parts)?)])
    }

    fn flops(&self, _: &[&Type], _: &[&Type]) -> u64 {
        0
    }
}

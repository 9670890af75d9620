//! One optimizer step on one weight, with PyTorch's formulas.
//!
//! The ops are pure: they take the weight and its state and give the new ones, and the planner puts those in the old
//! ones' memory. After the state come the gradient and an `f64[3]` of the learning rate, the factor by which to scale
//! the gradient, and the number of the step, from 1.

use std::sync::Arc;

use super::sharding::{einsum, trailing};
use super::{Index, OnBand, Op, Reduction, Sharding, Slice, Unslice, expect, operands, same_float};
use crate::ir::{Builder, Type, Value};
use crate::{DType, Result, ensure};

fn infer_update(inputs: &[&Type], updated: usize) -> Result<Vec<Type>> {
    ensure!(inputs.len() == updated + 2, Invalid, "it takes {} inputs, not {}", updated + 2, inputs.len());
    same_float(&inputs[..=updated])?;
    for input in &inputs[..=updated] {
        expect("the state and the gradient", input, inputs[0])?;
    }
    expect("the settings of the step", inputs[updated + 1], &Type::fixed(DType::F64, &[3]))?;
    Ok(vec![inputs[0].clone(); updated])
}

fn update_indices(inputs: &[&Type], updated: usize) -> Vec<Index> {
    let all = trailing(inputs[0].rank(), inputs[0].rank());
    let mut labels = vec![all.clone(); updated + 1];
    labels.push(Vec::new());
    einsum(inputs, &labels, &vec![all; updated], &[])
}

/// Gradient descent. With momentum, its state is one velocity; without, it has none.
#[derive(Clone, Copy, Debug)]
pub struct Sgd {
    /// How much of the velocity is kept.
    pub momentum: f64,
    /// The multiple of the weight that is added to the gradient.
    pub weight_decay: f64,
}

impl Sgd {
    /// The weight and its state.
    fn updated(&self) -> usize {
        if self.momentum == 0.0 { 1 } else { 2 }
    }
}

impl Op for Sgd {
    fn name(&self) -> &str {
        "sgd"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        infer_update(inputs, self.updated())
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        Some(update_indices(inputs, self.updated()))
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        7 * inputs[0].elements() as u64
    }

    fn in_place(&self, output: usize, input: usize) -> bool {
        output == input && output < self.updated()
    }
}

/// Adam. Its state is the running means of the gradient and of its square.
#[derive(Clone, Copy, Debug)]
pub struct Adam {
    /// How much of each running mean is kept.
    pub betas: [f64; 2],
    /// Added to the denominator.
    pub epsilon: f64,
    /// The strength of weight decay.
    pub weight_decay: f64,
    /// Whether decay shrinks the weight directly, as in AdamW, instead of going through the gradient.
    pub decoupled: bool,
}

impl Op for Adam {
    fn name(&self) -> &str {
        "adam"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        infer_update(inputs, 3)
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        Some(update_indices(inputs, 3))
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        17 * inputs[0].elements() as u64
    }

    fn in_place(&self, output: usize, input: usize) -> bool {
        output == input && output < 3
    }
}

/// An update that also gives an *alarm* of one element: 0, or NaN if the gradient or its factor is not finite. The weight
/// then stays as it was wherever that would reach it, so that the step can be run again to find the cause.
#[derive(Clone, Debug)]
pub struct Guarded(pub Arc<dyn Op>);

impl Guarded {
    /// The update of an op, guarded or not.
    pub fn update(op: &dyn Op) -> &dyn Op {
        op.downcast::<Self>().map_or(op, |guarded| &*guarded.0)
    }
}

impl Op for Guarded {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let mut outputs = self.0.infer(inputs)?;
        outputs.push(Type::fixed(inputs[0].dtype, &[1]));
        Ok(outputs)
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        let mut indices = self.0.indices(inputs, outputs)?;
        for index in &mut indices {
            index.outputs.push(Sharding::Partial(Reduction::Sum));
        }
        Some(indices)
    }

    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        self.0.flops(inputs, outputs)
    }

    fn in_place(&self, output: usize, input: usize) -> bool {
        self.0.in_place(output, input)
    }

    fn attributes(&self) -> Option<String> {
        self.0.attributes()
    }
}

/// The elements of a block of [`BlockSquares`]. Replicas cut a gradient between blocks.
pub const BLOCK: usize = 4096;

/// The sum of the squares of each block of a tensor's elements, as a vector. A norm that is taken from these does not
/// depend on which replica has which blocks.
#[derive(Clone, Copy, Debug)]
pub struct BlockSquares;

impl Op for BlockSquares {
    fn name(&self) -> &str {
        "block_squares"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        ensure!(x.shape.is_fixed(), Invalid, "each axis needs a fixed size");
        Ok(vec![Type::fixed(same_float(inputs)?, &[x.elements().div_ceil(BLOCK)])])
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        let rank = inputs[0].rank();
        Some(einsum(inputs, &[trailing(rank, rank)], &[Vec::new()], &[]))
    }

    /// A band has other blocks than the whole, and fewer. Only their total is the same.
    fn on_band(&self, b: &mut Builder, at: &OnBand) -> Result<Option<Vec<Value>>> {
        let own = b.apply(Self, at.inputs)?;
        let slice = Slice::run(0, 0, b.shape(own)[0]);
        b.apply_all(Unslice { slice, size: at.outputs[0].shape[0] }, &[own]).map(Some)
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        2 * inputs[0].elements() as u64
    }
}

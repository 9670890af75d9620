//! Random tensors. They are pure: each element follows from a key, the op's stream and the element's position.
//!
//! The key is an `i64[2]` of seed and step, so draws need no order and repeat exactly.

use std::sync::Arc;

use super::{Binary, Compare, Op, Select, expect, operands, same_float, with_resolved};
use crate::ir::{Builder, Dim, Shape, Type, Value};
use crate::{DType, Result, ensure};

/// What is drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    /// Uniform in [0, 1).
    Uniform,
    /// Normal, with mean 0 and variance 1.
    Normal,
}

/// Draws `f32` numbers under the key that is its input.
#[derive(Clone, Debug)]
pub struct Random {
    /// What is drawn.
    pub distribution: Distribution,
    /// Tells this op's draws from those of others.
    pub stream: u64,
    /// The shape of the output.
    pub shape: Shape,
    /// Where it lies in the tensor that is drawn for the whole batch, unless it is all of that.
    pub rows: Option<Rows>,
}

/// A shard's part of the axis that has the batch in it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rows {
    /// The axis.
    pub axis: usize,
    /// The positions that other shards have before this one's.
    pub before: usize,
    /// Those that they have after.
    pub after: usize,
}

fn check_key(key: &Type) -> Result<()> {
    expect("the key", key, &Type::fixed(DType::I64, &[2]))
}

impl Op for Random {
    fn name(&self) -> &str {
        "random"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        check_key(operands::<1>(inputs)?[0])?;
        ensure!(!self.shape.contains(&Dim::Unknown), Invalid, "each axis of {:?} needs a size or a name", self.shape);
        Ok(vec![Type::new(DType::F32, self.shape.clone())])
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        with_resolved(b, &self.shape, |shape| Self { shape, ..*self })
    }

    fn flops(&self, _: &[&Type], outputs: &[&Type]) -> u64 {
        10 * outputs[0].elements() as u64
    }
}

/// Draws in the shape and type of its first input, under the key that is its second.
#[derive(Clone, Copy, Debug)]
pub struct RandomLike {
    /// What is drawn.
    pub distribution: Distribution,
    /// Tells this op's draws from those of others.
    pub stream: u64,
    /// The axis that has the batch in it, if the input is a shard's.
    pub batch_axis: Option<usize>,
}

impl Op for RandomLike {
    fn name(&self) -> &str {
        "random_like"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x, key] = operands(inputs)?;
        same_float(&[x])?;
        check_key(key)?;
        Ok(vec![x.clone()])
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let Self { distribution, stream, batch_axis } = *self;
        let rows = batch_axis.map(|axis| Rows { axis, ..Rows::default() });
        let draws = b.apply(Random { distribution, stream, shape: b.shape(inputs[0]), rows }, &inputs[1..])?;
        Ok(Some(vec![b.cast(draws, b.dtype(inputs[0]))?]))
    }
}

/// Zeroes elements of its first input at random, under the key that is its second, and scales the others to keep the
/// mean. It also gives which elements were kept.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    /// The chance that an element is zeroed.
    pub rate: f64,
    /// Tells this op's draws from those of others.
    pub stream: u64,
    /// The axis that has the batch in it, if the input is a shard's.
    pub batch_axis: Option<usize>,
}

impl Op for Dropout {
    fn name(&self) -> &str {
        "dropout"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x, key] = operands(inputs)?;
        same_float(&[x])?;
        check_key(key)?;
        ensure!((0.0..1.0).contains(&self.rate), Invalid, "the rate must be at least 0 and below 1, not {}", self.rate);
        Ok(vec![x.clone(), Type::new(DType::Bool, x.shape.clone())])
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let x = inputs[0];
        let key = inputs[1];
        let rows = self.batch_axis.map(|axis| Rows { axis, ..Rows::default() });
        let random = Random { distribution: Distribution::Uniform, stream: self.stream, shape: b.shape(x), rows };
        let draws = b.apply(random, &[key])?;
        let kept = b.number_with(self.rate, Compare::LessEqual, draws)?;
        let scaled = b.with_number(x, Binary::Mul, 1.0 / (1.0 - self.rate))?;
        let zero = b.scalar(b.dtype(x), 0.0);
        Ok(Some(vec![b.apply(Select, &[kept, scaled, zero])?, kept]))
    }
}

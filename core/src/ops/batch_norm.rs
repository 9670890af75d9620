//! Batch norm of the last axis. Each pass over the input is an op, so that shards can pool their sums in between.

use std::sync::Arc;

use super::norm::check_features;
use super::sharding::{broadcasting, einsum, trailing};
use super::{
    Backward, BatchExtent, Binary, Combine, Concat, Extent, Gradients, Identity, Index, MeanOfShards, Op, Reduction,
    Split, Unary, expect, operands,
};
use crate::ir::{Builder, Size, Type, Value};
use crate::{DType, Result};

/// Standardises each feature of its first input over all rows, and scales and shifts it by the other two.
/// It also gives the whole batch's means and biased variances, through which no gradient passes.
#[derive(Clone, Copy, Debug)]
pub struct BatchNorm {
    /// Added to the variance.
    pub epsilon: f64,
}

impl Op for BatchNorm {
    fn name(&self) -> &str {
        "batch_norm"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x, scale, shift] = operands(inputs)?;
        let moments = check_features(x, &[("the scale", scale), ("the shift", shift)])?;
        Ok(vec![x.clone(), moments.clone(), moments])
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let detached = b.apply(Identity { differentiable: false }, &inputs[..1])?;
        let own = b.apply_all(Moments, &[detached])?;
        let all = if b.position.shard.is_some() { pool_moments(b, own[0], own[1])? } else { own.clone() };
        let pooled = b.position.shard.is_some_and(|shard| !shard.local_norm);
        let rows = Extent { axes: (0..b.rank(inputs[0]) - 1).collect() }.of(b.ty(inputs[0]));
        let (used, rows) = if pooled { (&all, b.of_batch(rows)) } else { (&own, rows) };
        let y = b.apply(Standardize { epsilon: self.epsilon, rows, pooled }, &[inputs, used].concat())?;
        Ok(Some(vec![y, all[0], all[1]]))
    }
}

/// One exchange does for both moments. It is in `f64`, so that a large mean leaves enough bits for the variance.
fn pool_moments(b: &mut Builder, mean: Value, variance: Value) -> Result<Vec<Value>> {
    let dtype = b.dtype(mean);
    let mean = b.cast(mean, DType::F64)?;
    let variance = b.cast(variance, DType::F64)?;
    let square = b.mul(mean, mean)?;
    let square = b.apply(Binary::Add, &[variance, square])?;
    let pooled = together(b, MeanOfShards, &[mean, square])?;
    let square = b.mul(pooled[0], pooled[0])?;
    let variance = b.apply(Binary::Sub, &[pooled[1], square])?;
    let variance = b.with_number(variance, Binary::Max, 0.0)?;
    Ok(vec![b.cast(pooled[0], dtype)?, b.cast(variance, dtype)?])
}

/// Applies `op` to vectors of one length as if they were one.
fn together(b: &mut Builder, op: impl Op, vectors: &[Value]) -> Result<Vec<Value>> {
    let joined = b.apply(Concat { axis: 0 }, vectors)?;
    let joined = b.apply(op, &[joined])?;
    b.apply_all(Split { axis: 0, sizes: vectors.iter().map(|&vector| b.shape(vector)[0]).collect() }, &[joined])
}

/// The mean and the biased variance of each feature.
#[derive(Clone, Copy, Debug)]
pub struct Moments;

impl Op for Moments {
    fn name(&self) -> &str {
        "batch_moments"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![check_features(operands::<1>(inputs)?[0], &[])?; 2])
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        let rank = inputs[0].rank();
        Some(einsum(inputs, &[trailing(rank, rank)], &[vec![rank - 1], vec![rank - 1]], &Vec::from_iter(0..rank - 1)))
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        4 * inputs[0].elements() as u64
    }
}

/// Batch norm of its input, given the scale, the shift, the mean and the variance. Its gradient takes the last two to
/// be the moments of the input.
#[derive(Clone, Copy, Debug)]
pub struct Standardize {
    /// Added to the variance.
    pub epsilon: f64,
    /// The rows that the moments are of.
    pub rows: Size,
    /// Whether those are the rows of all shards.
    pub pooled: bool,
}

fn check_lines<const N: usize>(inputs: &[&Type], matrices: usize) -> Result<Type> {
    let inputs: [&Type; N] = operands(inputs)?;
    expect("the gradient", inputs[0], inputs[matrices - 1])?;
    check_features(
        inputs[0],
        &inputs[matrices..].iter().map(|&line| ("each moment and weight", line)).collect::<Vec<_>>(),
    )
}

impl Standardize {
    fn resolved(self, b: &Builder) -> Self {
        Self { rows: b.axes().resolve(self.rows), ..self }
    }

    fn inverse_deviation(self, b: &mut Builder, variance: Value) -> Result<Value> {
        let variance = b.with_number(variance, Binary::Add, self.epsilon)?;
        let deviation = b.apply(Unary::Sqrt, &[variance])?;
        b.number_with(1.0, Binary::Div, deviation)
    }
}

/// Has `compute` work in `f32` on inputs of `bf16`, so that only its result is rounded.
fn widely<const N: usize>(
    b: &mut Builder,
    inputs: &[Value],
    compute: impl FnOnce(&mut Builder, [Value; N]) -> Result<Value>,
) -> Result<Option<Vec<Value>>> {
    let dtype = b.dtype(inputs[0]);
    let mut wide: [Value; N] = inputs.try_into().expect("the shape rule has counted them");
    for input in wide.iter_mut().filter(|_| dtype == DType::Bf16) {
        *input = b.cast(*input, DType::F32)?;
    }
    let result = compute(b, wide)?;
    Ok(Some(vec![b.cast(result, dtype)?]))
}

impl Op for Standardize {
    fn name(&self) -> &str {
        "batch_standardize"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        check_lines::<5>(inputs, 1).map(|_| vec![inputs[0].clone()])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &Vec::from_iter(0..inputs[0].rank() - 1)))
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        Ok(Some(Arc::new(self.resolved(b))))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let g = at.gradient()?;
        let [x, scale, mean, variance] = [0, 1, 3, 4].map(|index| at.inputs[index]);
        let own = b.apply_all(StandardizeSums(*self), &[g, x, mean, variance])?;
        let all = if self.pooled { together(b, Combine(Reduction::Sum), &own)? } else { own.clone() };
        let to_x = b.apply(StandardizeGrad(*self), &[g, x, scale, mean, variance, all[0], all[1]])?;
        Ok(vec![Some(to_x), Some(own[0]), Some(own[1])])
    }

    fn can_expand(&self) -> bool {
        true
    }

    fn expand(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        widely(b, inputs, |b, [x, scale, shift, mean, variance]| {
            let inverse = self.inverse_deviation(b, variance)?;
            let factor = b.mul(scale, inverse)?;
            let centred = b.apply(Binary::Sub, &[x, mean])?;
            let scaled = b.mul(centred, factor)?;
            b.apply(Binary::Add, &[scaled, shift])
        })
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        3 * inputs[0].elements() as u64
    }
}

/// The gradients of the scale and the shift, from that of the output, the input, the mean and the variance.
#[derive(Clone, Copy, Debug)]
pub struct StandardizeSums(pub Standardize);

impl Op for StandardizeSums {
    fn name(&self) -> &str {
        "batch_standardize_sums"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![check_lines::<4>(inputs, 2)?; 2])
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        Ok(Some(Arc::new(Self(self.0.resolved(b)))))
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        4 * inputs[0].elements() as u64
    }
}

/// The gradient of the input, from that of the output, the input, the scale, the moments and [`StandardizeSums`].
#[derive(Clone, Copy, Debug)]
pub struct StandardizeGrad(pub Standardize);

impl Op for StandardizeGrad {
    fn name(&self) -> &str {
        "batch_standardize_grad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        check_lines::<7>(inputs, 2).map(|_| vec![inputs[0].clone()])
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        Ok(Some(Arc::new(Self(self.0.resolved(b)))))
    }

    fn can_expand(&self) -> bool {
        true
    }

    fn expand(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let rows = self.0.rows.bound() as f64;
        widely(b, inputs, |b, [to_y, x, scale, mean, variance, to_scale, to_shift]| {
            let inverse = self.0.inverse_deviation(b, variance)?;
            let factor = b.mul(scale, inverse)?;
            let slope = b.mul(to_scale, inverse)?;
            let slope = b.with_number(slope, Binary::Div, rows)?;
            let offset = b.with_number(to_shift, Binary::Div, rows)?;

            let centred = b.apply(Binary::Sub, &[x, mean])?;
            let along = b.mul(centred, slope)?;
            let rest = b.apply(Binary::Sub, &[to_y, offset])?;
            let rest = b.apply(Binary::Sub, &[rest, along])?;
            b.mul(rest, factor)
        })
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        5 * inputs[0].elements() as u64
    }

    fn in_place(&self, _: usize, input: usize) -> bool {
        input == 0
    }
}

/// Batch norm of the last axis as in inference. After the input come the scale, the shift, the mean and the variance.
#[derive(Clone, Copy, Debug)]
pub struct Normalize {
    /// Added to the variance.
    pub epsilon: f64,
}

impl Op for Normalize {
    fn name(&self) -> &str {
        "normalize"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x, scale, shift, mean, variance] = operands(inputs)?;
        let trained = BatchNorm { epsilon: self.epsilon }.infer(&[x, scale, shift])?;
        expect("the mean", mean, &trained[1])?;
        expect("the variance", variance, &trained[2])?;
        Ok(vec![x.clone()])
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let variance = b.with_number(inputs[4], Binary::Add, self.epsilon)?;
        let deviation = b.apply(Unary::Sqrt, &[variance])?;
        let factor = b.apply(Binary::Div, &[inputs[1], deviation])?;
        let centred = b.apply(Binary::Sub, &[inputs[0], inputs[3]])?;
        let scaled = b.mul(centred, factor)?;
        b.apply_all(Binary::Add, &[scaled, inputs[2]]).map(Some)
    }
}

impl Builder {
    /// Batch norm of the last axis with the batch's statistics. It also gives the running mean and variance, moved
    /// towards the batch's by the fraction `momentum`.
    pub fn train_batch_norm(
        &mut self,
        x: Value,
        [scale, shift, mean, variance]: [Value; 4],
        epsilon: f64,
        momentum: f64,
        unbiased: bool,
    ) -> Result<[Value; 3]> {
        let batch = self.apply_all(BatchNorm { epsilon }, &[x, scale, shift])?;
        let spread = if unbiased { self.unbias(batch[2], x)? } else { batch[2] };
        Ok([batch[0], self.blend(mean, batch[1], momentum)?, self.blend(variance, spread, momentum)?])
    }

    /// The unbiased form of `variance`, taken over all axes of `x` but the last. That of one element stays zero.
    fn unbias(&mut self, variance: Value, x: Value) -> Result<Value> {
        let count = self.apply(BatchExtent(Extent { axes: (0..self.rank(x) - 1).collect() }), &[x])?;
        let freedom = self.with_number(count, Binary::Sub, 1.0)?;
        let freedom = self.with_number(freedom, Binary::Max, 1.0)?;
        let correction = self.apply(Binary::Div, &[count, freedom])?;
        self.mul(variance, correction)
    }

    /// `old`, moved towards `new` by the fraction `weight`.
    fn blend(&mut self, old: Value, new: Value, weight: f64) -> Result<Value> {
        let kept = self.with_number(old, Binary::Mul, 1.0 - weight)?;
        let added = self.with_number(new, Binary::Mul, weight)?;
        self.apply(Binary::Add, &[kept, added])
    }
}

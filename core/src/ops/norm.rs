//! Layer and batch normalisation. Both see their input as rows, with the features on the last axis.

use super::{Backward, Binary, Extent, Gradients, Identity, Op, Unary, expect, operands, same_float};
use crate::ir::{Builder, Type, Value};
use crate::{Result, ensure};

/// The elements that share a mean and a variance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Population {
    /// The features of one row: layer norm.
    Row,
    /// One feature of all rows: batch norm.
    Column,
}

/// Standardises its first input, and scales and shifts each feature by the other two.
/// It also gives the means and the biased variances.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// What is standardised together.
    pub over: Population,
    /// Added to the variance.
    pub epsilon: f64,
}

impl Op for Norm {
    fn name(&self) -> &str {
        if self.over == Population::Row { "layer_norm" } else { "batch_norm" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let ([x, scale, shift], dtype) = (operands(inputs)?, same_float(inputs)?);
        ensure!(x.rank() > 0, Invalid, "the input needs an axis of features");
        let (rows, features) = x.shape.split_at(x.rank() - 1);
        expect("the scale", scale, &Type::new(dtype, features))?;
        expect("the shift", shift, &Type::new(dtype, features))?;
        let moments = Type::new(dtype, if self.over == Population::Row { rows } else { features });
        Ok(vec![x.clone(), moments.clone(), moments])
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let inputs = [at.gradient()?, at.inputs[0], at.inputs[1], at.outputs[1], at.outputs[2]];
        Ok(b.apply_all(NormGrad { norm: *self }, &inputs)?.into_iter().map(Some).collect())
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        7 * inputs[0].elements() as u64
    }
}

/// The gradients of a norm's three inputs, from that of its output, its input, scale, means and variances.
#[derive(Clone, Copy, Debug)]
pub struct NormGrad {
    /// The forward op.
    pub norm: Norm,
}

impl Op for NormGrad {
    fn name(&self) -> &str {
        if self.norm.over == Population::Row { "layer_norm_grad" } else { "batch_norm_grad" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [gradient, x, scale, mean, variance] = operands(inputs)?;
        for (given, forward) in [gradient, mean, variance].into_iter().zip(self.norm.infer(&[x, scale, scale])?) {
            expect("what stands for an output of the norm", given, &forward)?;
        }
        Ok(vec![x.clone(), scale.clone(), scale.clone()])
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        11 * inputs[0].elements() as u64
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
        let trained = Norm { over: Population::Column, epsilon: self.epsilon }.infer(&[x, scale, shift])?;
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
        let batch = self.apply_all(Norm { over: Population::Column, epsilon }, &[x, scale, shift])?;
        let detach = Identity { differentiable: false };
        let (centre, spread) = (self.apply(detach, &[batch[1]])?, self.apply(detach, &[batch[2]])?);
        let spread = if unbiased { self.unbias(spread, x)? } else { spread };
        Ok([batch[0], self.blend(mean, centre, momentum)?, self.blend(variance, spread, momentum)?])
    }

    /// The unbiased form of `variance`, taken over all axes of `x` but the last. That of one element stays zero.
    fn unbias(&mut self, variance: Value, x: Value) -> Result<Value> {
        let count = self.apply(Extent { axes: (0..self.rank(x) - 1).collect() }, &[x])?;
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

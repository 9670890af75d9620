//! Layer norm and RMS norm. Each sees its input as rows, with the features on the last axis.

use super::sharding::{broadcasting, einsum, trailing};
use super::{Backward, Gradients, Index, Op, expect, operands, same_float};
use crate::ir::{Builder, Type};
use crate::{Result, ensure};

/// The type of a number for each feature of `x`, which each of `lines` must have.
pub(super) fn check_features(x: &Type, lines: &[(&str, &Type)]) -> Result<Type> {
    let dtype = same_float(&[x].into_iter().chain(lines.iter().map(|line| line.1)).collect::<Vec<_>>())?;
    ensure!(x.rank() > 0, Invalid, "the input needs an axis of features");
    let features = Type::new(dtype, &x.shape[x.rank() - 1..]);
    for (what, line) in lines.iter() {
        expect(what, line, &features)?;
    }
    Ok(features)
}

/// Standardises each row of its first input, and scales and shifts each feature by the other two.
/// It also gives the means and the biased variances.
#[derive(Clone, Copy, Debug)]
pub struct LayerNorm {
    /// Added to the variance.
    pub epsilon: f64,
}

impl Op for LayerNorm {
    fn name(&self) -> &str {
        "layer_norm"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x, scale, shift] = operands(inputs)?;
        check_features(x, &[("the scale", scale), ("the shift", shift)])?;
        let moments = Type::new(x.dtype, &x.shape[..x.rank() - 1]);
        Ok(vec![x.clone(), moments.clone(), moments])
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        let rank = inputs[0].rank();
        let all = trailing(rank, rank);
        let rows = all[..rank - 1].to_vec();
        let features = vec![rank - 1];
        Some(einsum(inputs, &[all.clone(), features.clone(), features], &[all, rows.clone(), rows], &[rank - 1]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let inputs = [at.gradient()?, at.inputs[0], at.inputs[1], at.outputs[1], at.outputs[2]];
        Ok(b.apply_all(LayerNormGrad(*self), &inputs)?.into_iter().map(Some).collect())
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        7 * inputs[0].elements() as u64
    }
}

/// The gradients of a layer norm's three inputs, from that of its output, its input, scale, means and variances.
#[derive(Clone, Copy, Debug)]
pub struct LayerNormGrad(pub LayerNorm);

impl Op for LayerNormGrad {
    fn name(&self) -> &str {
        "layer_norm_grad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [gradient, x, scale, mean, variance] = operands(inputs)?;
        for (given, forward) in [gradient, mean, variance].into_iter().zip(self.0.infer(&[x, scale, scale])?) {
            expect("what stands for an output of the norm", given, &forward)?;
        }
        Ok(vec![x.clone(), scale.clone(), scale.clone()])
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        11 * inputs[0].elements() as u64
    }
}

/// Divides each row of its first input by the root of its mean square, and scales each feature by the second.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm {
    /// Added to the mean square.
    pub epsilon: f64,
}

impl Op for RmsNorm {
    fn name(&self) -> &str {
        "rms_norm"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x, scale] = operands(inputs)?;
        check_features(x, &[("the scale", scale)])?;
        Ok(vec![x.clone()])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[inputs[0].rank() - 1]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let inputs = [at.gradient()?, at.inputs[0], at.inputs[1]];
        Ok(b.apply_all(RmsNormGrad(*self), &inputs)?.into_iter().map(Some).collect())
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        4 * inputs[0].elements() as u64
    }
}

/// The gradients of an RMS norm's two inputs, from that of its output and those inputs.
#[derive(Clone, Copy, Debug)]
pub struct RmsNormGrad(pub RmsNorm);

impl Op for RmsNormGrad {
    fn name(&self) -> &str {
        "rms_norm_grad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [gradient, x, scale] = operands(inputs)?;
        expect("the gradient", gradient, &self.0.infer(&[x, scale])?[0])?;
        Ok(vec![x.clone(), scale.clone()])
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        11 * inputs[0].elements() as u64
    }
}

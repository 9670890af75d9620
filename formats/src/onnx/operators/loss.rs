//! Losses that a model computes itself. Their classes are on axis 1.

use polyreme_core::ir::Value;
use polyreme_core::ops::{CrossEntropy, Gather, IGNORED_LABEL, Reduction, Softmax, Unary};
use polyreme_core::{DType, Result};

use super::index::gather_elements;
use super::{Call, Operator, one, several};
use crate::onnx::call::{ONE, position};
use crate::onnx::import::Mode;

const ATTRIBUTES: &str = "ignore_index reduction=none|sum|mean";

pub(super) const ALL: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", ATTRIBUTES, likelihood).differentiable(1),
    several("SoftmaxCrossEntropyLoss", ATTRIBUTES, cross_entropy).differentiable(1),
];

/// The scores with their classes last, which labels are ignored, and the labels with 0 in place of those.
fn operands(c: &Call) -> Result<[Value; 3]> {
    let rank = c.rank(c.x()?);
    let labels = c.cast(c.input(1)?, DType::I64)?;
    let ignored = c.equal(labels, c.int("ignore_index", i64::MIN) as f64)?;
    Ok([c.move_axis(c.x()?, position(1, rank)?, rank)?, ignored, c.select(ignored, 0.0, labels)?])
}

fn likelihood(c: &Call) -> Result<Value> {
    let [scores, ignored, labels] = operands(c)?;
    let sizes = c.shape(labels);
    let classes = c.rank(scores) - 1;
    let checked = c.op(Gather { axis: 0, from_end: false }, &[c.iota(c.shape(scores)[classes])?, labels])?;
    let picked = gather_elements(c, scores, classes, c.reshape(checked, &[&sizes[..], &[ONE]].concat())?)?;
    combine(c, c.select(ignored, 0.0, c.op(Unary::Neg, &[c.reshape(picked, &sizes)?])?)?, ignored, labels)
}

fn cross_entropy(c: &Call) -> Result<Vec<Value>> {
    let [scores, ignored, labels] = operands(c)?;
    let losses = c.op(CrossEntropy, &[scores, c.select(ignored, IGNORED_LABEL as f64, labels)?])?;
    let logarithms = c.move_axis(c.op(Softmax { log: true }, &[scores])?, c.rank(scores) - 1, 1)?;
    Ok(vec![combine(c, losses, ignored, labels)?, logarithms])
}

fn combine(c: &Call, losses: Value, ignored: Value, labels: Value) -> Result<Value> {
    let weights = match c.optional(2) {
        Some(table) => c.select(ignored, 0.0, c.gather(table, 0, labels)?)?,
        None => c.cast(c.not(ignored)?, c.dtype(losses))?,
    };
    let weighted = c.mul(losses, weights)?;
    let has_rows = c.batch_axis(losses).is_some();
    let sum = |x: Value| {
        let own = c.b().reduce_all(Reduction::Sum, x)?;
        if has_rows { c.b().over_shards(Reduction::Sum, own) } else { Ok(own) }
    };
    match c.text("reduction", "mean") {
        "none" => Ok(weighted),
        "sum" => sum(weighted),
        _ if matches!(c.importer.mode, Mode::AsWritten) => c.div(sum(weighted)?, sum(weights)?),
        _ => {
            // A batch without a label that counts has loss 0, as it has under our own cross-entropy.
            let count = sum(weights)?;
            c.div(sum(weighted)?, c.select(c.equal(count, 0.0)?, 1.0, count)?)
        }
    }
}

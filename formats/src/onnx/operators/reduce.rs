//! Operators that combine elements along axes.

use polyreme_core::ir::Value;
use polyreme_core::ops::{ArgExtreme, BatchExtent, CumSum, Extent, Identity, Reduction, Softmax, Unary};
use polyreme_core::{DType, Result};

use super::elementwise::in_floats;
use super::shape::flatten;
use super::{Call, Operator, one};
use crate::onnx::call::{position, positions};

const fn reduction(name: &'static str, import: fn(&Call) -> Result<Value>) -> Operator {
    one(name, "axes keepdims noop_with_empty_axes", import).differentiable(1)
}

pub(super) const ALL: &[Operator] = &[
    reduction("ReduceSum", |c| reduce(c, Reduction::Sum, c.x()?)),
    reduction("ReduceProd", |c| reduce(c, Reduction::Product, c.x()?)),
    reduction("ReduceMax", |c| reduce(c, Reduction::Max, c.x()?)),
    reduction("ReduceMin", |c| reduce(c, Reduction::Min, c.x()?)),
    reduction("ReduceSumSquare", |c| reduce(c, Reduction::SumSquares, c.x()?)),
    reduction("ReduceL1", |c| reduce(c, Reduction::Sum, c.op(Unary::Abs, &[c.x()?])?)),
    reduction("ReduceL2", |c| in_floats(c, |x| root(c, reduce(c, Reduction::SumSquares, x)?))),
    reduction("ReduceLogSum", |c| in_floats(c, |x| c.op(Unary::Log, &[reduce(c, Reduction::Sum, x)?]))),
    reduction("ReduceLogSumExp", |c| in_floats(c, |x| log_sum_exp(c, x))),
    reduction("ReduceMean", mean),
    one("LpNormalization", "axis p=1|2", normalize),
    one("ArgMax", "axis keepdims select_last_index", |c| extreme(c, true)).differentiable(0),
    one("ArgMin", "axis keepdims select_last_index", |c| extreme(c, false)).differentiable(0),
    one("CumSum", "exclusive reverse", cumsum).differentiable(1),
    one("Softmax", "axis", |c| softmax(c, false)),
    one("LogSoftmax", "axis", |c| softmax(c, true)),
];

fn axes(c: &Call) -> Result<Vec<usize>> {
    let axes = c.setting("axes", 1)?.unwrap_or_default();
    let rank = c.rank(c.x()?);
    if axes.is_empty() && !c.flag("noop_with_empty_axes", false) {
        Ok((0..rank).collect())
    } else {
        positions(&axes, rank)
    }
}

fn crosses_shards(c: &Call, x: Value, axes: &[usize]) -> bool {
    c.batch_axis(x).is_some_and(|batch| axes.contains(&batch))
}

fn reduce_as(c: &Call, reduction: Reduction, x: Value, keep: bool) -> Result<Value> {
    let axes = axes(c)?;
    let own = c.b().reduce(reduction, x, &axes, keep)?;
    if crosses_shards(c, x, &axes) && reduction != Reduction::Product {
        c.b().over_shards(reduction, own)
    } else {
        Ok(own)
    }
}

fn reduce(c: &Call, reduction: Reduction, x: Value) -> Result<Value> {
    reduce_as(c, reduction, x, c.flag("keepdims", true))
}

fn mean(c: &Call) -> Result<Value> {
    // The sum may not fit a type that the mean fits.
    let dtype = c.dtype(c.x()?);
    let x = if dtype.is_float() { c.x()? } else { c.cast(c.x()?, DType::I64)? };
    let sum = reduce(c, Reduction::Sum, x)?;

    let extent = Extent { axes: axes(c)? };
    let count = match crosses_shards(c, x, &extent.axes) {
        true => c.op(BatchExtent(extent), &[x])?,
        false => c.op(extent, &[x])?,
    };
    c.cast(c.div(sum, count)?, dtype)
}

/// The square root, with PyTorch's gradient for a norm of zero, which is zero.
fn root(c: &Call, squares: Value) -> Result<Value> {
    let zero = c.equal(squares, 0.0)?;
    c.select(zero, 0.0, c.op(Unary::Sqrt, &[c.select(zero, 1.0, squares)?])?)
}

fn log_sum_exp(c: &Call, x: Value) -> Result<Value> {
    let top = reduce_as(c, Reduction::Max, x, true)?;
    let top = c.op(Identity { differentiable: false }, &[top])?;
    let top = c.select(c.less(c.op(Unary::Abs, &[top])?, f64::INFINITY)?, top, 0.0)?;
    let sum = reduce(c, Reduction::Sum, c.op(Unary::Exp, &[c.sub(x, top)?])?)?;
    c.add(c.op(Unary::Log, &[sum])?, c.reshape(top, &c.shape(sum))?)
}

fn normalize(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let axis = c.axis(-1)?;
    let squared = c.int("p", 2) == 2;
    let terms = if squared { c.mul(x, x)? } else { c.op(Unary::Abs, &[x])? };
    let sum = c.b().reduce(Reduction::Sum, terms, &[axis], true)?;
    let norm = if squared { root(c, sum)? } else { sum };
    c.div(x, c.select(c.equal(norm, 0.0)?, 1.0, norm)?)
}

fn extreme(c: &Call, largest: bool) -> Result<Value> {
    c.op(
        ArgExtreme {
            axis: c.axis(0)?,
            largest,
            last: c.flag("select_last_index", false),
            keep: c.flag("keepdims", true),
        },
        &[c.x()?],
    )
}

fn cumsum(c: &Call) -> Result<Value> {
    let axis = position(c.known(c.input(1)?)?.item()? as i64, c.rank(c.x()?))?;
    c.op(CumSum { axis, reverse: c.flag("reverse", false), exclusive: c.flag("exclusive", false) }, &[c.x()?])
}

fn softmax(c: &Call, log: bool) -> Result<Value> {
    let x = c.x()?;
    let axis = c.int("axis", if c.opset < 13 { 1 } else { -1 });
    if c.opset < 13 && position(axis, c.rank(x)).ok().is_none_or(|axis| axis + 1 < c.rank(x)) {
        // It then took all axes from this one on together.
        return c.reshape(c.op(Softmax { log }, &[flatten(c, x, axis)?])?, &c.shape(x));
    }
    let axis = position(axis, c.rank(x))?;
    c.b().on_last_axis(x, axis, |b, x| b.apply(Softmax { log }, &[x]))
}

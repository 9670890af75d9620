//! Random tensors. As for dropout, a draw follows from the seed of the run, the step, the node and the position in the
//! whole batch, so it is the same on any layout. A node's own `seed` is not used.

use polyreme_core::ir::{Shape, Value};
use polyreme_core::ops::{Compare, CumSum, Distribution, Random, Reduction, Rows, Softmax};
use polyreme_core::{DType, Result, ensure};

use super::{Call, Operator, one};
use crate::onnx::call::{ONE, counts};

pub(super) const ALL: &[Operator] = &[
    one("RandomNormal", "dtype seed shape mean scale", |c| normal(c, declared(c)?, DType::F32)),
    one("RandomUniform", "dtype seed shape low high", |c| uniform(c, declared(c)?, DType::F32)),
    one("RandomNormalLike", "dtype seed mean scale", |c| normal(c, c.shape(c.x()?), c.dtype(c.x()?))).differentiable(0),
    one("RandomUniformLike", "dtype seed low high", |c| uniform(c, c.shape(c.x()?), c.dtype(c.x()?))).differentiable(0),
    one("Bernoulli", "dtype seed", bernoulli).differentiable(0),
    one("Multinomial", "dtype seed sample_size", multinomial).differentiable(0),
];

fn declared(c: &Call) -> Result<Shape> {
    Ok(Shape::fixed(&counts(&c.ints("shape").unwrap_or_default())?))
}

fn draw(c: &Call, distribution: Distribution, shape: Shape) -> Result<Value> {
    let (key, stream) = c.importer.random();
    let batch_axis = c.importer.rebatch.and_then(|rebatch| rebatch.axis(c.node.output(0), &shape));
    let rows = batch_axis.map(|axis| Rows { axis, ..Rows::default() });
    c.op(Random { distribution, stream, shape, rows }, &[key])
}

fn normal(c: &Call, shape: Shape, default: DType) -> Result<Value> {
    let draws = draw(c, Distribution::Normal, shape)?;
    let numbers = c.add(c.scale(draws, c.float("scale", 1.0))?, c.float("mean", 0.0))?;
    c.cast(numbers, c.element_type("dtype", default)?)
}

fn uniform(c: &Call, shape: Shape, default: DType) -> Result<Value> {
    let low = c.float("low", 0.0);
    let draws = draw(c, Distribution::Uniform, shape)?;
    let numbers = c.add(c.scale(draws, c.float("high", 1.0) - low)?, low)?;
    c.cast(numbers, c.element_type("dtype", default)?)
}

fn bernoulli(c: &Call) -> Result<Value> {
    let chances = c.x()?;
    let draws = draw(c, Distribution::Uniform, c.shape(chances))?;
    let hits = c.less(draws, c.cast(chances, DType::F32)?)?;
    c.cast(hits, c.element_type("dtype", c.dtype(chances))?)
}

/// The input has logits. A sample's class is the number of running sums of the chances that its draw has reached.
fn multinomial(c: &Call) -> Result<Value> {
    let [rows, classes] = c.exactly(c.x()?)?;
    ensure!(classes != 0.into(), Data, "it has no classes to draw from");
    let samples = counts(&[c.int("sample_size", 1)])?[0];
    let chances = c.op(Softmax { log: false }, &[c.cast(c.x()?, DType::F32)?])?;
    let sums = c.op(CumSum { axis: 1, reverse: false, exclusive: false }, &[chances])?;
    let sums = c.reshape(sums, &[rows, ONE, classes])?;

    // Rounding leaves the last sum a little off 1.
    let total = c.b().reduce(Reduction::Max, sums, &[2], true)?;
    let draws = draw(c, Distribution::Uniform, [rows, samples.into(), ONE][..].into())?;
    let reached = c.cast(c.op(Compare::LessEqual, &[sums, c.mul(draws, total)?])?, DType::I64)?;
    let drawn = c.b().reduce(Reduction::Sum, reached, &[2], false)?;
    c.cast(drawn, c.element_type("dtype", DType::I32)?)
}

//! Fourier transforms, as products with a matrix, and the windows that go with them.
//!
//! A signal's last axis holds a real number, or the two parts of a complex one.

use std::f64::consts::TAU;

use polyreme_core::ir::{Dim, Value};
use polyreme_core::ops::MatMul;
use polyreme_core::{DType, Result, ensure};

use super::{Call, Operator, one};
use crate::onnx::call::{ONE, counts, position};

const WINDOW: &str = "output_datatype periodic";

pub(super) const ALL: &[Operator] = &[
    one("DFT", "axis inverse onesided", dft).differentiable(1),
    one("STFT", "onesided", stft).differentiable(3),
    one("HannWindow", WINDOW, |c| window(c, [0.5, 0.5, 0.0])).differentiable(0),
    one("HammingWindow", WINDOW, |c| window(c, [25.0 / 46.0, 21.0 / 46.0, 0.0])).differentiable(0),
    one("BlackmanWindow", WINDOW, |c| window(c, [0.42, 0.5, 0.08])).differentiable(0),
];

/// The longest transform. Its matrix has up to four times the square of this.
const MAX_LEN: usize = 4096;

fn count(c: &Call, input: usize) -> Result<Option<usize>> {
    c.optional(input).map(|_| Ok(counts(&[c.integer(input)?])?[0])).transpose()
}

/// A sum of cosines with these weights and alternating signs.
fn window(c: &Call, weights: [f64; 3]) -> Result<Value> {
    let len = counts(&[c.integer(0)?])?[0];
    let period = if c.flag("periodic", true) { len as f64 } else { len as f64 - 1.0 };
    let heights = c.table(len, |at| {
        let angle = TAU * at as f64 / period;
        weights[0] - weights[1] * angle.cos() + weights[2] * (2.0 * angle).cos()
    })?;
    c.cast(heights, c.element_type("output_datatype", DType::F32)?)
}

struct Transform {
    /// The length of the signal in time.
    len: usize,
    inverse: bool,
    /// Whether the signal is real, so that half of its spectrum tells the rest.
    onesided: bool,
}

impl Transform {
    /// Transforms the last axis but one.
    fn apply(&self, c: &Call, x: Value) -> Result<Value> {
        let &Self { len, inverse, onesided } = self;
        ensure!((1..=MAX_LEN).contains(&len), Data, "its length, {len}, must be from 1 to the limit of {MAX_LEN}");
        let shape = c.shape(x);
        let axis = shape.len() - 2;
        let parts = c.pin(shape[axis + 1]);
        ensure!((1..=2).contains(&parts), Data, "the last axis of its input, {shape:?}, must have size 1 or 2");

        let half = len / 2 + 1;
        let gives_real = inverse && onesided;
        let sources = c.pin(shape[axis]).min(if gives_real { half } else { len });
        let results = [if onesided && !inverse { half } else { len }, if gives_real { 1 } else { 2 }].map(Dim::Fixed);
        let dtype = c.wide_float(x);
        let rows = c.cast(c.narrow(x, axis, 0, sources)?, dtype)?;
        let rows = c.reshape(rows, &[Dim::product(&shape[..axis]), (sources * parts).into()])?;

        let matrix = self.matrix(c, dtype, [sources, parts].map(Dim::Fixed), results)?;
        let product = c.op(MatMul::default(), &[rows, matrix])?;
        c.cast(c.reshape(product, &[&shape[..axis], &results].concat())?, c.dtype(x))
    }

    /// With a row for each position and part of the input, and a column for each of the output.
    fn matrix(&self, c: &Call, dtype: DType, sources: [Dim; 2], results: [Dim; 2]) -> Result<Value> {
        let len = self.len;
        let index = |dim: Dim, axis| c.along(c.iota(dim)?, axis, 4);
        let source = index(sources[0], 0)?;
        let steps = c.mul(c.mul(source, index(results[0], 2)?)?, if self.inverse { 4.0 } else { -4.0 })?;
        // A factor of i is a quarter turn, so each entry is a cosine, of a multiple of a quarter step.
        let quarters = c.mul(c.sub(index(sources[1], 1)?, index(results[1], 3)?)?, len as f64)?;
        let turn = 4 * len;
        let scale = if self.inverse { 1.0 / len as f64 } else { 1.0 };
        let cosines = c.cast(c.table(turn, |at| scale * cosine(at, turn))?, dtype)?;
        let mut matrix = c.gather(cosines, 0, c.rem(c.add(steps, quarters)?, turn as f64)?)?;

        if self.inverse && self.onesided {
            // A frequency also stands for its mirror image, unless it is its own.
            let is_own = c.equal(c.rem(c.mul(source, 2.0)?, len as f64)?, 0.0)?;
            matrix = c.select(is_own, matrix, c.mul(matrix, 2.0)?)?;
        }
        c.reshape(matrix, &[Dim::product(&sources), Dim::product(&results)])
    }
}

/// The cosine of a fraction of a turn. It is exactly zero at the quarters, so that a real number gets no phase.
fn cosine(steps: usize, turn: usize) -> f64 {
    if [turn, 3 * turn].contains(&(4 * steps)) { 0.0 } else { (TAU * steps as f64 / turn as f64).cos() }
}

fn dft(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let rank = c.rank(x);
    let axis = if c.optional(2).is_some() { c.integer(2)? } else { c.int("axis", if c.opset < 20 { 1 } else { -2 }) };
    let axis = position(axis, rank)?;
    ensure!(axis + 1 < rank, Data, "it cannot transform the last axis, which holds the parts of a number");

    let inverse = c.flag("inverse", false);
    let onesided = c.flag("onesided", false);
    let given = c.pin(c.shape(x)[axis]);
    let len = count(c, 1)?.unwrap_or(if inverse && onesided { 2 * given.saturating_sub(1) } else { given });
    let transformed = Transform { len, inverse, onesided }.apply(c, c.move_axis(x, axis, rank - 2)?)?;
    c.move_axis(transformed, rank - 2, axis)
}

fn stft(c: &Call) -> Result<Value> {
    // PyTorch's exporters leave the last axis off a real signal.
    let shape = c.shape(c.x()?);
    let signal = if shape.len() == 2 { c.reshape(c.x()?, &[shape[0], shape[1], ONE])? } else { c.x()? };
    let samples = c.pin(c.exactly::<3>(signal)?[1]);
    let window = c.optional(2);
    let window_len = window.map(|window| c.pin(Dim::product(&c.shape(window))));
    let len = count(c, 3)?.or(window_len).unwrap_or(samples);
    let step = count(c, 1)?.unwrap_or(0);
    ensure!(step > 0 && len <= samples, Data, "frames of {len} in steps of {step} do not fit a signal of {samples}");

    let starts = c.mul(c.along(c.iota((samples - len) / step + 1)?, 0, 2)?, step as f64)?;
    let mut frames = c.gather(signal, 1, c.add(starts, c.iota(len)?)?)?;
    if let Some(window) = window {
        frames = c.mul(frames, c.along(window, 0, 2)?)?;
    }
    Transform { len, inverse: false, onesided: c.flag("onesided", true) }.apply(c, frames)
}

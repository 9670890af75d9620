//! Activations that let an element pass or not.

use polyreme_core::ir::Value;
use polyreme_core::ops::{ArgExtreme, Unary};
use polyreme_core::{DType, Result};

use super::shape::flatten;
use super::{Call, Operator, one};

pub(super) const ALL: &[Operator] = &[
    one("ThresholdedRelu", "alpha", |c| c.select(c.less(c.float("alpha", 1.0), c.x()?)?, c.x()?, 0.0)),
    one("Shrink", "bias lambd", shrink),
    one("SwiGLU", "alpha", swiglu),
    one("Hardmax", "axis", hardmax).differentiable(0),
];

fn shrink(c: &Call) -> Result<Value> {
    let dtype = c.dtype(c.x()?);
    let x = c.cast(c.x()?, if dtype.is_float() { dtype } else { DType::F64 })?;
    let bias = c.float("bias", 0.0);
    let threshold = c.float("lambd", 0.5);
    let above = c.select(c.less(threshold, x)?, c.sub(x, bias)?, 0.0)?;
    c.cast(c.select(c.less(x, -threshold)?, c.add(x, bias)?, above)?, dtype)
}

fn swiglu(c: &Call) -> Result<Value> {
    let gate = c.x()?;
    let opening = c.op(Unary::Sigmoid, &[c.scale(gate, c.float("alpha", 1.0))?])?;
    c.mul(c.mul(gate, opening)?, c.input(1)?)
}

fn hardmax(c: &Call) -> Result<Value> {
    let x = c.x()?;
    if c.opset < 13 {
        // It then took all axes from this one on together.
        let rows = flatten(c, x, c.int("axis", 1))?;
        return c.reshape(first_largest(c, rows, 1)?, &c.shape(x));
    }
    first_largest(c, x, c.axis(-1)?)
}

fn first_largest(c: &Call, x: Value, axis: usize) -> Result<Value> {
    let winner = c.op(ArgExtreme { axis, largest: true, last: false, keep: true }, &[x])?;
    c.cast(c.equal(winner, c.positions_along(x, axis)?)?, c.dtype(x))
}

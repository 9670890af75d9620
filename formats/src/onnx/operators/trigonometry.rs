//! The inverse and the hyperbolic functions, built from the core's few.
//!
//! Each keeps its relative accuracy near zero, where the textbook formulas cancel. A branch that is not taken gets a
//! harmless argument, since its infinite slope would otherwise turn the gradient into NaN.

use std::f64::consts::FRAC_PI_2;

use polyreme_core::DType;
use polyreme_core::Result;
use polyreme_core::ir::Value;
use polyreme_core::ops::Unary;

use super::{Call, Operator, one};

pub(super) const ALL: &[Operator] = &[
    one("Asin", "", |c| widened(c, asin)),
    one("Acos", "", |c| widened(c, acos)),
    one("Atan", "", |c| widened(c, atan)),
    one("Sinh", "", |c| widened(c, sinh)),
    one("Cosh", "", |c| widened(c, cosh)),
    one("Asinh", "", |c| widened(c, asinh)),
    one("Acosh", "", |c| widened(c, acosh)),
    one("Atanh", "", |c| widened(c, atanh)),
];

/// The largest argument of [`series`].
const SMALL: f64 = 0.2;

/// So many steps would each round in 16 bits.
fn widened(c: &Call, function: fn(&Call, Value) -> Result<Value>) -> Result<Value> {
    let x = c.x()?;
    c.cast(function(c, c.cast(x, c.wide_float(x))?)?, c.dtype(x))
}

fn sqrt(c: &Call, x: Value) -> Result<Value> {
    c.op(Unary::Sqrt, &[x])
}

fn abs(c: &Call, x: Value) -> Result<Value> {
    c.op(Unary::Abs, &[x])
}

/// The root of `1 + x²`.
fn hypotenuse(c: &Call, x: Value) -> Result<Value> {
    sqrt(c, c.add(c.mul(x, x)?, 1.0)?)
}

/// `x + sign x³/3 + x⁵/5 + sign x⁷/7 ..`, to the precision of its type: `atanh` for a sign of 1, `atan` for -1.
fn series(c: &Call, x: Value, sign: f64) -> Result<Value> {
    let terms = if c.dtype(x) == DType::F64 { 12 } else { 6 };
    let ratio = c.scale(c.mul(x, x)?, sign)?;
    let coefficient = |term: i32| 1.0 / f64::from(2 * term + 1);
    let mut tail = c.mul(ratio, coefficient(terms - 1))?;
    for term in (1..terms - 1).rev() {
        tail = c.mul(ratio, c.add(tail, coefficient(term))?)?;
    }
    c.mul(x, c.add(tail, 1.0)?)
}

fn atan(c: &Call, x: Value) -> Result<Value> {
    let is_large = c.less(1.0, abs(c, x)?)?;
    let mut tangent = c.select(is_large, c.div(1.0, c.select(is_large, x, 1.0)?)?, x)?;
    // Halving an angle of up to 45 degrees twice leaves a tangent below `SMALL`.
    for _ in 0..2 {
        tangent = c.div(tangent, c.add(hypotenuse(c, tangent)?, 1.0)?)?;
    }
    let angle = c.mul(series(c, tangent, -1.0)?, 4.0)?;
    let right_angle = c.mul(c.op(Unary::Sign, &[x])?, FRAC_PI_2)?;
    c.select(is_large, c.sub(right_angle, angle)?, angle)
}

fn asin(c: &Call, x: Value) -> Result<Value> {
    let cosine = sqrt(c, c.mul(c.sub(1.0, x)?, c.add(1.0, x)?)?)?;
    c.mul(atan(c, c.div(x, c.add(cosine, 1.0)?)?)?, 2.0)
}

fn acos(c: &Call, x: Value) -> Result<Value> {
    let half_tangent = sqrt(c, c.div(c.sub(1.0, x)?, c.add(1.0, x)?)?)?;
    c.mul(atan(c, half_tangent)?, 2.0)
}

fn cosh(c: &Call, x: Value) -> Result<Value> {
    let rising = c.op(Unary::Exp, &[x])?;
    let falling = c.op(Unary::Exp, &[c.op(Unary::Neg, &[x])?])?;
    c.mul(c.add(rising, falling)?, 0.5)
}

fn sinh(c: &Call, x: Value) -> Result<Value> {
    c.mul(c.op(Unary::Tanh, &[x])?, cosh(c, x)?)
}

fn atanh(c: &Call, x: Value) -> Result<Value> {
    let is_small = c.less(abs(c, x)?, SMALL)?;
    let logarithm = c.op(Unary::Log, &[c.div(c.add(1.0, x)?, c.sub(1.0, x)?)?])?;
    c.select(is_small, series(c, x, 1.0)?, c.mul(logarithm, 0.5)?)
}

fn asinh(c: &Call, x: Value) -> Result<Value> {
    let is_large = c.less(1.0, abs(c, x)?)?;
    let small = c.select(is_large, 0.0, x)?;
    let near = atanh(c, c.div(small, hypotenuse(c, small)?)?)?;

    // The square of a large number is never taken.
    let large = c.select(is_large, abs(c, x)?, 1.0)?;
    let factor = c.add(hypotenuse(c, c.div(1.0, large)?)?, 1.0)?;
    let far = c.add(c.op(Unary::Log, &[large])?, c.op(Unary::Log, &[factor])?)?;
    c.select(is_large, c.mul(far, c.op(Unary::Sign, &[x])?)?, near)
}

fn acosh(c: &Call, x: Value) -> Result<Value> {
    let half_sine = sqrt(c, c.mul(c.sub(x, 1.0)?, 0.5)?)?;
    c.mul(asinh(c, half_sine)?, 2.0)
}

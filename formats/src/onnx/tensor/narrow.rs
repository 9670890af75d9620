//! ONNX's element types that are held in wider ones, and the ops that keep a value within such a type.

use std::ops::RangeInclusive;

use polyreme_core::ir::Value;
use polyreme_core::ops::{Binary, Compare, Identity, Unary};
use polyreme_core::{Array, DType, Result};

use super::{HALF, encoding};
use crate::onnx::call::{Call, ONE};
use crate::onnx::import::Mode;
use crate::stored::Encoding;

/// Converts `x` to the ONNX type `code`, and gives it in the type that this is held in.
pub(in crate::onnx) fn cast(c: &Call, x: Value, code: i64) -> Result<Value> {
    let encoding = encoding(code)?;
    if encoding == Encoding::F16 && !trains_in_f32(c) {
        return round_to_half(c, x);
    }
    wrap(c, convert(c, x, encoding.dtype())?, code)
}

/// The core's cast, except that a float wraps around a byte, as it does in NumPy and ONNX Runtime.
pub(in crate::onnx) fn convert(c: &Call, x: Value, dtype: DType) -> Result<Value> {
    let x = if c.dtype(x).is_float() && dtype == DType::U8 { c.cast(x, DType::I64)? } else { x };
    c.cast(x, dtype)
}

/// A model with `float16` weights is trained and evaluated in `f32` throughout. Its casts only lead back from the parts
/// that it computes in `f32` itself, and rounding there would hide its attention and its norms from the compiler.
fn trains_in_f32(c: &Call) -> bool {
    let weights = &c.importer.network.graph().initializers;
    !matches!(c.importer.mode, Mode::AsWritten)
        && weights.iter().any(|tensor| tensor.element == HALF && tensor.sizes.len() > 1)
}

/// The numbers of an integer type that a wider one holds with room to spare.
fn range(code: i64) -> Option<RangeInclusive<f64>> {
    match encoding(code).ok()? {
        Encoding::I8 => Some(i8::MIN.into()..=i8::MAX.into()),
        Encoding::I16 => Some(i16::MIN.into()..=i16::MAX.into()),
        Encoding::U16 => Some(0.0..=u16::MAX.into()),
        Encoding::U32 => Some(0.0..=u32::MAX.into()),
        _ => None,
    }
}

/// Drops the bits of an integer that the ONNX type `code` does not have. Other values pass.
pub(in crate::onnx) fn wrap(c: &Call, x: Value, code: i64) -> Result<Value> {
    if encoding(code)? == Encoding::U64 {
        return check_unsigned(c, x);
    }
    let Some(range) = range(code) else { return Ok(x) };
    let lowest = *range.start();
    let count = range.end() - lowest + 1.0;

    // A remainder has the sign of its dividend, so it takes a second one to leave no negative number.
    let remainder = c.b().with_number(x, Binary::Rem, count)?;
    let positive = c.add(remainder, count - lowest)?;
    let above_lowest = c.b().with_number(positive, Binary::Rem, count)?;
    c.add(above_lowest, lowest)
}

/// Stops an integer at the ends of the ONNX type `code`. Other values pass.
pub(in crate::onnx) fn saturate(c: &Call, x: Value, code: i64) -> Result<Value> {
    if encoding(code)? == Encoding::U64 {
        let raised = c.b().with_number(x, Binary::Max, 0.0)?;
        return check_unsigned(c, raised);
    }
    let Some(range) = range(code) else { return Ok(x) };
    let raised = c.b().with_number(x, Binary::Max, *range.start())?;
    c.b().with_number(raised, Binary::Min, *range.end())
}

/// `i64` cannot hold the upper half of `uint64`. A result there is looked up beyond a table, which stops the run.
fn check_unsigned(c: &Call, x: Value) -> Result<Value> {
    let saturated = c.b().constant(Array::scalar(i64::MAX));
    let is_beyond = c.or(c.less(x, 0.0)?, c.equal(x, saturated)?)?;

    let origin = c.b().origin.clone();
    let cause = format!("{}, whose uint64 results must be below 2^63 - 1", c.node.title());
    c.b().origin.name = Some(cause.into());
    let table = c.b().fill(DType::I64, &[ONE], 0.0)?;
    let zeros = c.gather(table, 0, is_beyond)?;
    c.b().origin = origin;
    c.add(x, zeros)
}

/// The nearest `float16`, as an `f32`. The gradient passes as it does through any cast between floats.
fn round_to_half(c: &Call, x: Value) -> Result<Value> {
    /// The bits of a normal number's significand.
    const DIGITS: u32 = half::f16::MANTISSA_DIGITS;
    /// Halfway from the largest number to the next power of two.
    const OVERFLOW: f64 = 65520.0;

    let is_double = c.dtype(x) == DType::F64;
    let x = if is_double { x } else { c.cast(x, DType::F32)? };
    let fixed = c.op(Identity { differentiable: false }, &[x])?;
    let magnitude = c.op(Unary::Abs, &[fixed])?;

    // Veltkamp's splitting: the sum has no room for the low bits, and rounds them away, with ties to even.
    let spare_digits = if is_double { f64::MANTISSA_DIGITS } else { f32::MANTISSA_DIGITS } - DIGITS;
    let sum = c.add(c.mul(fixed, (1u64 << spare_digits) as f64)?, fixed)?;
    let normal = c.sub(sum, c.sub(sum, fixed)?)?;

    let spacing = half::f16::MIN_POSITIVE_SUBNORMAL.to_f64();
    let subnormal = c.mul(c.op(Unary::Round, &[c.div(fixed, spacing)?])?, spacing)?;
    let rounded = c.select(c.less(magnitude, half::f16::MIN_POSITIVE.to_f64())?, subnormal, normal)?;

    let with_gradient = c.sub(rounded, c.sub(fixed, x)?)?;
    let is_finite = c.b().with_number(magnitude, Compare::Less, OVERFLOW)?;
    c.cast(c.select(is_finite, with_gradient, c.mul(fixed, f64::INFINITY)?)?, DType::F32)
}

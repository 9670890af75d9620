//! Logic on the bits of integers. The core has no such ops, so the bits go on an axis of their own.

use polyreme_core::ir::Value;
use polyreme_core::ops::{Binary, Compare, Op, Reduction};
use polyreme_core::{DType, Result, ensure};

use super::{Call, Operator, one};
use crate::onnx::call::ONE;

pub(super) const ALL: &[Operator] = &[
    one("BitwiseAnd", "", |c| bitwise(c, Binary::Min)).differentiable(0),
    one("BitwiseOr", "", |c| bitwise(c, Binary::Max)).differentiable(0),
    one("BitwiseXor", "", |c| bitwise(c, Compare::NotEqual)).differentiable(0),
];

/// `logic` is an op on truth values.
fn bitwise(c: &Call, logic: impl Op) -> Result<Value> {
    let dtype = c.dtype(c.x()?);
    ensure!(!dtype.is_float(), Data, "it needs integers, not {dtype}");
    // The last bit of a signed type is worth its most negative number.
    let width = 8 * dtype.size();
    let is_sign = |bit: usize| bit + 1 == width && dtype != DType::U8;
    let worths = c.table(width, |bit| if is_sign(bit) { -1i64 << bit } else { 1 << bit })?;

    let set = c.op(logic, &[bits(c, c.x()?, worths)?, bits(c, c.input(1)?, worths)?])?;
    let terms = c.select(set, worths, 0.0)?;
    let last = c.rank(terms) - 1;
    let sum = c.b().reduce(Reduction::Sum, terms, &[last], false)?;
    c.cast(sum, dtype)
}

/// Whether each bit is set, on a new last axis.
fn bits(c: &Call, x: Value, worths: Value) -> Result<Value> {
    let x = c.reshape(c.cast(x, DType::I64)?, &[&c.shape(x)[..], &[ONE]].concat())?;
    // A negative number has the opposite bits of its complement, which is not negative.
    let is_negative = c.less(x, 0.0)?;
    let magnitude = c.select(is_negative, c.sub(-1.0, x)?, x)?;
    let digits = c.rem(c.div(magnitude, worths)?, 2.0)?;
    c.equal(c.equal(digits, 0.0)?, is_negative)
}

//! Small powers, GELU, SiLU and SwiGLU.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::numbers::{combine, evaluate};
use super::{Uses, either_order};
use crate::Result;
use crate::ir::{Builder, Value};
use crate::ops::{Binary, Unary};

pub(super) fn small_power(b: &mut Builder, x: Value, exponent: Value) -> Result<Option<Value>> {
    let Some(exponent) = b.number(exponent).filter(|exponent| [2.0, 3.0].contains(exponent)) else { return Ok(None) };
    let square = b.mul(x, x)?;
    if exponent == 2.0 { Ok(square) } else { b.mul(square, x) }.map(Some)
}

/// GELU is written in too many ways to list. So an expression of one value that is made of smooth ops is taken for it
/// if both agree, to the rounding of `f32` constants, at points all over their range.
pub(super) fn gelu(b: &Builder, op: Binary, operands: [Value; 2]) -> Option<(Unary, Value)> {
    const POINTS: [f64; 12] = [-300.0, -6.1, -3.3, -2.2, -1.4, -0.6, -0.01, 0.3, 0.9, 1.7, 2.9, 300.0];
    const DEPTH: usize = 9;
    let inputs_of = |value: &Value| {
        b.producer(*value).filter(|node| node.op::<Binary>().is_some()).map_or(&[][..], |node| &node.inputs)
    };
    // In every form, both the input and the `erf` or `tanh` lie within a few ops of the end.
    let mut near = operands.to_vec();
    for _ in 0..3 {
        near.extend(near.iter().flat_map(inputs_of).copied().collect::<Vec<_>>());
    }
    let exact = near.iter().find_map(|&value| match b.made_by(value)?.0 {
        Unary::Erf => Some(true),
        Unary::Tanh => Some(false),
        _ => None,
    })?;
    let gate = |x: f64| match exact {
        true => libm::erf(x * FRAC_1_SQRT_2),
        false => libm::tanh(FRAC_1_SQRT_2 * FRAC_2_SQRT_PI * (x + 0.044715 * x * x * x)),
    };
    let agrees = |input: Value, x: f64| {
        let side = |index: usize| evaluate(b, operands[index], Some((input, x)), DEPTH);
        combine(op, || Some([side(0)?, side(1)?]))
            .is_some_and(|y| (y - 0.5 * x * (1.0 + gate(x))).abs() <= 1e-7 * x.abs())
    };
    let input = near.into_iter().find(|&input| POINTS.iter().all(|&x| agrees(input, x)))?;
    Some((if exact { Unary::Gelu } else { Unary::GeluTanh }, input))
}

/// `x sigmoid(x)`, or that times a tensor of its shape.
pub(super) fn gated(b: &mut Builder, uses: &Uses, factors: [Value; 2]) -> Result<Option<Value>> {
    for [one, other] in either_order(factors) {
        if b.operands(one, Unary::Sigmoid) == Some([other]) {
            return b.apply(Unary::Silu, &[other]).map(Some);
        }
        if let Some([gate]) = b.operands(one, Unary::Silu)
            && uses.is_single(one)
            && b.ty(gate) == b.ty(other)
        {
            return b.apply(Binary::SwiGlu, &[gate, other]).map(Some);
        }
    }
    Ok(None)
}

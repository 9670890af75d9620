//! Numbers that a program computes from constants.

use crate::ir::{Builder, Dim, Value};
use crate::ops::{Binary, Broadcast, Cast, Identity, Unary};

/// How many ops deep a constant is looked for.
const DEPTH: usize = 8;

impl Builder {
    /// The value of one element that is known already. Exporters compute some of their constants.
    pub(crate) fn number(&self, value: Value) -> Option<f64> {
        is_single(self, value).then(|| evaluate(self, value, None, DEPTH))?
    }
}

/// The same, for a tensor that repeats one number.
pub(super) fn repeated_number(b: &Builder, mut value: Value) -> Option<f64> {
    while let Some((_, source)) = b.made_by::<Broadcast>(value) {
        value = source;
    }
    b.number(value)
}

fn is_single(b: &Builder, value: Value) -> bool {
    b.ty(value).shape.iter().all(|&dim| dim == Dim::Fixed(1))
}

/// What a value is a view of. An identity stands for a value that must not be gone around.
pub(super) fn viewed(b: &Builder, value: Value) -> Option<Value> {
    b.producer(value).filter(|node| node.is_view() && node.op::<Identity>().is_none()).map(|node| node.inputs[0])
}

/// What `value` is where `input` has the given number, if at most `depth` smooth ops lie between.
pub(super) fn evaluate(b: &Builder, value: Value, input: Option<(Value, f64)>, depth: usize) -> Option<f64> {
    match (input, b.as_constant(value)) {
        (Some((input, number)), _) if input == value => return Some(number),
        (_, Some(array)) => return array.item().ok(),
        _ => {}
    }
    let node = b.producer(value).filter(|_| depth > 0)?;
    let operand = |index: usize| evaluate(b, node.inputs[index], input, depth - 1);
    let is_float = b.dtype(value).is_float();
    if is_single(b, value) && (viewed(b, value).is_some() || (node.op::<Cast>().is_some() && is_float)) {
        return operand(0);
    }
    match node.op::<Unary>() {
        _ if !is_float => None,
        Some(Unary::Erf) => operand(0).map(libm::erf),
        Some(Unary::Tanh) => operand(0).map(libm::tanh),
        Some(Unary::Sqrt) if input.is_none() => operand(0).map(f64::sqrt),
        Some(Unary::Sqrt) => b.number(value),
        _ => combine(*node.op()?, || Some([operand(0)?, operand(1)?])),
    }
}

pub(super) fn combine(op: Binary, operands: impl Fn() -> Option<[f64; 2]>) -> Option<f64> {
    match op {
        Binary::Add => operands().map(|[a, b]| a + b),
        Binary::Mul => operands().map(|[a, b]| a * b),
        Binary::Div => operands().map(|[a, b]| a / b),
        _ => None,
    }
}

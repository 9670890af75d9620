//! Finds functions that exporters spell out in small ops, and puts the one op that there is for each in their place.

use std::collections::HashMap;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::prune;
use crate::Result;
use crate::ir::{Builder, Node, Operation, Program, Value};
use crate::ops::{Binary, LayerNorm, Reduce, Reduction, Unary};

pub(crate) fn recognize(program: Program) -> Result<Program> {
    let is_sign = |node: &Node| {
        matches!(node.op(), Some(Unary::Erf | Unary::Tanh | Unary::Sqrt)) || node.op() == Some(&Binary::Pow)
    };
    // The spelled-out forms have second derivatives, and the ops do not.
    let gradients =
        program.main.nodes.iter().filter(|node| node.contains(&|node| matches!(node.operation, Operation::Gradients)));
    if gradients.count() > 1 || !program.main.nodes.iter().any(|node| node.contains(&is_sign)) {
        return Ok(program);
    }
    let uses = program.uses();
    // The layer norms that have been found, and how many of their scale and shift have been.
    let mut norms = HashMap::<Value, usize>::new();
    let recognized = program.rewrite(|b, node, inputs| {
        let Some(&op) = node.op::<Binary>().filter(|_| b.dtype(inputs[0]).is_float()) else { return Ok(None) };
        let [left, right] = [inputs[0], inputs[1]];
        for (own, other) in [(0, 1), (1, 0)] {
            let index = match (op, norms.get(&inputs[own])) {
                (Binary::Mul, Some(0)) => 1,
                (Binary::Add, Some(0 | 1)) => 2,
                _ => continue,
            };
            let Some(norm) = b.producer(inputs[own]).filter(|_| uses[node.inputs[own].index()] == 1) else { continue };
            if b.ty(inputs[other]) == b.ty(norm.inputs[index]) {
                let (operation, mut operands) = (norm.operation.clone(), norm.inputs.clone());
                operands[index] = inputs[other];
                let y = b.add(operation, &operands, Vec::new())?[0];
                norms.insert(y, index);
                return Ok(Some(vec![y]));
            }
        }
        let found = match op {
            Binary::Pow => small_power(b, left, right)?,
            Binary::Div if b.operands::<_, 1>(right, Unary::Sqrt).is_some() => {
                let norm = layer_norm(b, left, right)?;
                norms.extend(norm.map(|norm| (norm, 0)));
                norm
            }
            Binary::Mul | Binary::Div => gelu(b, op, [left, right]).map(|(op, x)| b.apply(op, &[x])).transpose()?,
            _ => None,
        };
        Ok(found.filter(|&found| b.ty(found) == program.ty(node.outputs[0])).map(|found| vec![found]))
    });
    recognized.map(prune)
}

fn is_single(b: &Builder, value: Value) -> bool {
    b.ty(value).shape.iter().all(|dim| dim.fixed() == Some(1))
}

/// The value of one element that is known already. Exporters compute some of their constants.
fn number(b: &Builder, value: Value) -> Option<f64> {
    Some(value).filter(|&value| is_single(b, value)).and_then(|value| evaluate(b, value, None, 4))
}

/// What `value` is where `input` has the given number, if at most `depth` smooth ops lie between.
fn evaluate(b: &Builder, value: Value, input: Option<(Value, f64)>, depth: usize) -> Option<f64> {
    match (input, b.as_constant(value)) {
        (Some((input, number)), _) if input == value => return Some(number),
        (_, Some(array)) => return is_single(b, value).then(|| array.to_f64s()[0]),
        _ => {}
    }
    let node = b.producer(value).filter(|_| depth > 0 && b.dtype(value).is_float())?;
    let operand = |index: usize| evaluate(b, node.inputs[index], input, depth - 1);
    match node.op::<Unary>() {
        Some(Unary::Erf) => operand(0).map(libm::erf),
        Some(Unary::Tanh) => operand(0).map(libm::tanh),
        Some(Unary::Sqrt) if input.is_none() => operand(0).map(f64::sqrt),
        Some(Unary::Sqrt) => number(b, value),
        _ => combine(*node.op()?, || Some([operand(0)?, operand(1)?])),
    }
}

fn combine(op: Binary, operands: impl Fn() -> Option<[f64; 2]>) -> Option<f64> {
    match op {
        Binary::Add => operands().map(|[a, b]| a + b),
        Binary::Mul => operands().map(|[a, b]| a * b),
        Binary::Div => operands().map(|[a, b]| a / b),
        _ => None,
    }
}

fn small_power(b: &mut Builder, x: Value, exponent: Value) -> Result<Option<Value>> {
    let Some(exponent) = number(b, exponent).filter(|exponent| [2.0, 3.0].contains(exponent)) else { return Ok(None) };
    let square = b.mul(x, x)?;
    if exponent == 2.0 { Ok(square) } else { b.mul(square, x) }.map(Some)
}

/// GELU is written in too many ways to list. So an expression of one value that is made of smooth ops is taken for it
/// if both agree, to the rounding of `f32` constants, at points all over their range.
fn gelu(b: &Builder, op: Binary, operands: [Value; 2]) -> Option<(Unary, Value)> {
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

/// What `mean` is the mean of, over the last axis.
fn mean_of(b: &Builder, mean: Value) -> Option<Value> {
    let [total, count] = b.operands(mean, Binary::Div)?;
    let (Reduce { reduction, axes, .. }, x) = b.made_by(total)?;
    let over_rows = axes.len() == 1 && axes.end == b.rank(x) && b.rank(mean) == b.rank(x);
    (reduction == Reduction::Sum && over_rows && number(b, count)? == b.shape(x)[axes.start].fixed()? as f64)
        .then_some(x)
}

/// `(x - mean(x)) / sqrt(mean((x - mean(x))²) + epsilon)`, as a layer norm that neither scales nor shifts.
fn layer_norm(b: &mut Builder, centred: Value, deviation: Value) -> Result<Option<Value>> {
    let uncentred = |centred: Value| {
        b.operands(centred, Binary::Sub).filter(|&[x, mean]| mean_of(b, mean) == Some(x)).map(|[x, _]| x)
    };
    let found = || {
        let [padded] = b.operands(deviation, Unary::Sqrt)?;
        let [variance, epsilon] = b.operands(padded, Binary::Add)?;
        let (x, factors) = (uncentred(centred)?, b.operands::<_, 2>(mean_of(b, variance)?, Binary::Mul)?);
        (factors.map(uncentred) == [Some(x); 2]).then_some((x, number(b, epsilon)?))
    };
    let Some((x, epsilon)) = found() else { return Ok(None) };
    let (dtype, features) = (b.dtype(x), [b.shape(x)[b.rank(x) - 1]]);
    let (ones, zeros) = (b.fill(dtype, &features, 1.0)?, b.fill(dtype, &features, 0.0)?);
    b.apply(LayerNorm { epsilon }, &[x, ones, zeros]).map(Some)
}

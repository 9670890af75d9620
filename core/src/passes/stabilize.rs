//! Makes safe again the functions that exporters spell unsafely, so that they are finite wherever PyTorch's are.
//!
//! Each rule fits the spelling of one function. What is just as unsafe in PyTorch, such as the root of a ReLU, stays
//! as it is, and training then names it.

use super::prune;
use crate::Result;
use crate::ir::{Builder, Dim, Node, Program, Value};
use crate::ops::{
    Binary, Broadcast, Cast, Combine, Compare, Op, Reduce, Reduction, Reshape, Select, Softmax, Spread, Unary,
};

/// How many ops deep a spelling is followed.
const DEPTH: usize = 12;

pub(crate) fn stabilize(program: Program) -> Result<Program> {
    let can_be_unsafe = |node: &Node| {
        matches!(node.op(), Some(Unary::Log | Unary::Sqrt | Unary::Sin))
            || node.op() == Some(&Binary::Pow)
            || node.op::<Softmax>().is_some()
    };
    if !program.contains(can_be_unsafe) {
        return Ok(program);
    }
    let stable = program.rewrite(|b, node, inputs| {
        let found = safe_form(b, node, inputs)?;
        // A number with axes of its own may have given the spelled-out form more of them.
        Ok(found.filter(|&safe| b.ty(safe) == program.ty(node.outputs[0])).map(|safe| vec![safe]))
    });
    stable.map(prune)
}

fn safe_form(b: &mut Builder, node: &Node, inputs: &[Value]) -> Result<Option<Value>> {
    if !inputs.last().is_some_and(|&input| b.dtype(input).is_float()) {
        return Ok(None);
    }
    match (node.op::<Unary>(), node.op::<Binary>(), inputs) {
        (Some(Unary::Log), _, &[x]) => logarithm(b, x),
        (Some(Unary::Sqrt), _, &[x]) if is_sum_of_powers(b, x, DEPTH) => root(b, x).map(Some),
        (_, Some(Binary::Pow), &[x, exponent]) => fractional_power(b, x, exponent),
        (_, Some(Binary::Max), &[x, floor]) => floored(b, x, floor),
        (_, Some(Binary::Div), &[dot, norms]) => cosine(b, dot, norms),
        (_, _, &[condition, special, usual]) if node.op::<Select>().is_some() => {
            special_case(b, condition, special, usual)
        }
        _ => Ok(None),
    }
}

/// Log-sigmoid, softplus and `logaddexp`.
fn logarithm(b: &mut Builder, x: Value) -> Result<Option<Value>> {
    if let Some(safe) = b.log_of_sigmoid(x)? {
        return Ok(Some(safe));
    }
    let Some(terms) = b.operands::<_, 2>(x, Binary::Add) else { return Ok(None) };
    let exponents = terms.map(|term| b.operands(term, Unary::Exp).map(|[exponent]| exponent));
    let are_one = terms.map(|term| b.number(term) == Some(1.0));
    match (exponents, are_one) {
        ([Some(exponent), _], [_, true]) | ([_, Some(exponent)], [true, _]) => {
            b.apply(Unary::Softplus, &[exponent]).map(Some)
        }
        ([Some(one), Some(other)], _) => log_add_exp(b, one, other).map(Some),
        _ => Ok(None),
    }
}

fn log_add_exp(b: &mut Builder, one: Value, other: Value) -> Result<Value> {
    let larger = b.apply(Binary::Max, &[one, other])?;
    let smaller = b.apply(Binary::Min, &[one, other])?;
    let gap = b.apply(Binary::Sub, &[smaller, larger])?;
    // Two equal infinities have no difference.
    let are_equal = b.apply(Compare::Equal, &[one, other])?;
    let gap = replaced(b, are_equal, 0.0, gap)?;
    let rest = b.apply(Unary::Softplus, &[gap])?;
    b.apply(Binary::Add, &[larger, rest])
}

/// `x`, but `number` where the condition holds.
fn replaced(b: &mut Builder, condition: Value, number: f64, x: Value) -> Result<Value> {
    let number = b.scalar(b.dtype(x), number);
    b.apply(Select, &[condition, number, x])
}

/// `op` of `x` and `others`, but `limit` and no gradient where `x` is zero.
fn flat_at_zero(b: &mut Builder, op: impl Op, x: Value, others: &[Value], limit: f64) -> Result<Value> {
    let is_zero = b.with_number(x, Compare::Equal, 0.0)?;
    let nonzero = replaced(b, is_zero, 1.0, x)?;
    let result = b.apply(op, &[&[nonzero], others].concat())?;
    replaced(b, is_zero, limit, result)
}

fn root(b: &mut Builder, x: Value) -> Result<Value> {
    flat_at_zero(b, Unary::Sqrt, x, &[], 0.0)
}

/// What [`root`] has made a value of.
fn under_root(b: &Builder, value: Value) -> Option<Value> {
    let unreplaced = |value: Value| Some(b.producer(value).filter(|node| node.op::<Select>().is_some())?.inputs[2]);
    let [nonzero] = b.operands(unreplaced(value)?, Unary::Sqrt)?;
    unreplaced(nonzero)
}

/// Whether a value is what a norm or a deviation takes the root of, or a product of such.
fn is_sum_of_powers(b: &Builder, value: Value, depth: usize) -> bool {
    let Some(node) = b.producer(value).filter(|_| depth > 0) else { return false };
    let input_is = |index: usize| is_sum_of_powers(b, node.inputs[index], depth - 1);
    let is_single = |index: usize| b.ty(node.inputs[index]).shape.iter().all(|&dim| dim == Dim::Fixed(1));
    if let Some(Reduce { reduction, .. }) = node.op() {
        return match reduction {
            Reduction::SumSquares => true,
            Reduction::Sum => is_power(b, node.inputs[0]) || input_is(0),
            _ => false,
        };
    }
    match node.op::<Binary>() {
        Some(Binary::Mul) if input_is(0) => is_single(1) || input_is(1),
        Some(Binary::Mul) => is_single(0) && input_is(1),
        Some(Binary::Div) => is_single(1) && input_is(0),
        _ => keeps_numbers(node) && input_is(0),
    }
}

fn keeps_numbers(node: &Node) -> bool {
    node.op::<Reshape>().is_some()
        || node.op::<Broadcast>().is_some()
        || node.op::<Cast>().is_some()
        || node.op::<Spread>().is_some()
        || node.op::<Combine>().is_some()
}

/// Whether a value is a square, or a power of a magnitude.
fn is_power(b: &Builder, value: Value) -> bool {
    let is_magnitude = |x: Value| b.operands::<_, 1>(x, Unary::Abs).is_some();
    match (b.operands(value, Binary::Mul), b.operands(value, Binary::Pow)) {
        (Some([one, other]), _) => one == other || is_magnitude(other),
        (_, Some([base, exponent])) => is_magnitude(base) || b.number(exponent).is_some_and(|power| power % 2.0 == 0.0),
        _ => false,
    }
}

/// The end of a p-norm.
fn fractional_power(b: &mut Builder, x: Value, exponent: Value) -> Result<Option<Value>> {
    let is_root = b.number(exponent).is_some_and(|exponent| 0.0 < exponent && exponent < 1.0);
    if is_root && is_sum_of_powers(b, x, DEPTH) {
        flat_at_zero(b, Binary::Pow, x, &[exponent], 0.0).map(Some)
    } else {
        Ok(None)
    }
}

/// The squares of two norms, if a value is their product.
fn two_norms(b: &Builder, value: Value) -> Option<[Value; 2]> {
    let squares = b.operands::<_, 2>(under_root(b, value)?, Binary::Mul)?;
    squares.iter().all(|&square| is_sum_of_powers(b, square, DEPTH)).then_some(squares)
}

/// The logarithm in a binary cross-entropy, and the divisor of a cosine similarity. PyTorch floors each of its norms,
/// and not their product.
fn floored(b: &mut Builder, x: Value, floor: Value) -> Result<Option<Value>> {
    if b.number(floor).is_none() {
        return Ok(None);
    }
    if let Some([p]) = b.operands(x, Unary::Log) {
        let logarithm = flat_at_zero(b, Unary::Log, p, &[], f64::NEG_INFINITY)?;
        return b.apply(Binary::Max, &[logarithm, floor]).map(Some);
    }
    let Some(squares) = two_norms(b, x) else { return Ok(None) };
    let mut norms = Vec::new();
    for square in squares {
        let norm = root(b, square)?;
        norms.push(b.apply(Binary::Max, &[norm, floor])?);
    }
    b.apply(Binary::Mul, &norms).map(Some)
}

/// The cosine in PyTorch's embedding loss, whose epsilon is so small that the exporter takes it for zero.
fn cosine(b: &mut Builder, dot: Value, norms: Value) -> Result<Option<Value>> {
    const EPSILON: f64 = 1e-12;
    let Some([one, other]) = two_norms(b, norms) else { return Ok(None) };
    let one = b.with_number(one, Binary::Add, EPSILON)?;
    let other = b.with_number(other, Binary::Add, EPSILON)?;
    let product = b.mul(one, other)?;
    let norms = b.apply(Unary::Sqrt, &[product])?;
    b.apply(Binary::Div, &[dot, norms]).map(Some)
}

/// A function that is given a value of its own where its formula has none. The formula must then stay finite there,
/// or its gradient would be zero times NaN.
fn special_case(b: &mut Builder, condition: Value, special: Value, usual: Value) -> Result<Option<Value>> {
    let is_nan = b.operands(condition, Compare::NotEqual) == Some([usual; 2]);
    if is_nan && let Some((Softmax { log: false }, scores)) = b.made_by(usual) {
        let top = b.reduce(Reduction::Max, scores, &[b.rank(scores) - 1], true)?;
        let sees_nothing = b.with_number(top, Compare::Equal, f64::NEG_INFINITY)?;
        let finite = replaced(b, sees_nothing, 0.0, scores)?;
        let weights = b.apply(Softmax { log: false }, &[finite])?;
        return b.apply(Select, &[sees_nothing, special, weights]).map(Some);
    }

    // As in `xlogy` and `sinc`.
    let is_at_zero = b.operands(condition, Compare::Equal).is_some_and(|[_, zero]| b.number(zero) == Some(0.0));
    let Some(safe) = is_at_zero.then(|| without_poles(b, usual, condition, 3)).transpose()?.flatten() else {
        return Ok(None);
    };
    b.apply(Select, &[condition, special, safe]).map(Some)
}

/// A formula whose divisors and logarithms take 1 where the condition holds, if it has any in its last `depth` ops.
fn without_poles(b: &mut Builder, value: Value, condition: Value, depth: usize) -> Result<Option<Value>> {
    let Some(node) = b.producer(value).filter(|_| depth > 0).cloned() else { return Ok(None) };
    let mut inputs = node.inputs.clone();
    let last = inputs.len().saturating_sub(1);
    if node.op() == Some(&Unary::Log) || node.op() == Some(&Binary::Div) {
        inputs[last] = replaced(b, condition, 1.0, inputs[last])?;
    } else if node.op() == Some(&Binary::Mul) || node.op::<Select>().is_some() {
        let Some(safe) = without_poles(b, inputs[last], condition, depth - 1)? else { return Ok(None) };
        inputs[last] = safe;
    } else {
        return Ok(None);
    }
    Ok(Some(b.add(node.operation, &inputs, Vec::new())?[0]))
}

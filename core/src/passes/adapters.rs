//! Has each product with an adapted weight take the weight as it is, and the adapter's two thin factors beside it. The
//! weight then stays frozen and packed, and no gradient of its size is made.

use super::prune;
use crate::Result;
use crate::ir::{Builder, Node, Program, Value};
use crate::ops::{Adapted, Binary, Cast, MatMul, Op, Transpose};

/// No [`Adapted`] is left afterwards.
pub(crate) fn factor_adapters(program: Program) -> Result<Program> {
    if !program.contains(|node| node.op::<Adapted>().is_some()) {
        return Ok(program);
    }
    let factored = program.rewrite(|b, node, inputs| match node.op::<MatMul>() {
        Some(&product) => factor(b, product, inputs),
        None => pass_through(b, node, inputs),
    })?;
    prune(factored).rewrite(|b, node, inputs| match node.op::<Adapted>() {
        Some(op) => op.expand(b, inputs),
        None => Ok(None),
    })
}

/// The op that has made a value, with its weight and its two factors.
fn adapted(b: &Builder, value: Value) -> Option<(Adapted, [Value; 3])> {
    let node = b.producer(value)?;
    Some((*node.op()?, node.inputs[..].try_into().ok()?))
}

/// Transposes or casts the weight before it is adapted, instead of after.
fn pass_through(b: &mut Builder, node: &Node, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
    let Some((mut op, [weight, down, up])) = inputs.first().and_then(|&input| adapted(b, input)) else {
        return Ok(None);
    };
    if node.op::<Transpose>().is_some_and(|order| order.axes == [1, 0]) {
        op.inputs_first = !op.inputs_first;
    } else if !node.op::<Cast>().is_some_and(|cast| cast.to.is_float()) {
        return Ok(None);
    }
    let weight = b.add(node.operation.clone(), &[weight], Vec::new())?[0];
    b.apply_all(op, &[weight, down, up]).map(Some)
}

fn factor(b: &mut Builder, product: MatMul, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
    let Some((op, [weight, down, up])) = adapted(b, inputs[1]) else { return Ok(None) };
    if product.transpose_left || product.transpose_right == op.inputs_first {
        return Ok(None);
    }
    let frozen = b.apply(product, &[&[inputs[0], weight], &inputs[2..]].concat())?;

    let by_rows = MatMul { transpose_left: false, transpose_right: true };
    let x = b.cast(inputs[0], b.dtype(down))?;
    let thin = b.apply(by_rows, &[x, down])?;
    let thin = b.with_number(thin, Binary::Mul, op.scale)?;
    let change = b.apply(by_rows, &[thin, up])?;
    let change = b.cast(change, b.dtype(frozen))?;
    b.apply_all(Binary::Add, &[frozen, change]).map(Some)
}

//! Rotary position embedding, in the form that pairs each feature with the one half a head away.

use super::either_order;
use crate::Result;
use crate::ir::{Builder, Value};
use crate::ops::{Binary, Concat, Op, Rotary, Slice, Split, Unary};

/// The embedding that the sum of two `terms` is.
pub(super) fn find(b: &mut Builder, terms: [Value; 2]) -> Result<Option<Value>> {
    let op = Rotary { transposed: false };
    let inputs = either_order(terms).into_iter().find_map(|[straight, across]| inputs(b, straight, across));
    let inputs = inputs.filter(|inputs| op.infer(&inputs.map(|input| b.ty(input))).is_ok());
    inputs.map(|inputs| b.apply(op, &inputs)).transpose()
}

/// `x`, `cos` and `sin`, if the two are `x cos` and `turned(x) sin`.
fn inputs(b: &Builder, straight: Value, across: Value) -> Option<[Value; 3]> {
    let factors = either_order(b.operands(across, Binary::Mul)?);
    let (x, sin) = factors.into_iter().find_map(|[turned, sin]| Some((unturned(b, turned)?, sin)))?;
    let [_, cos] = either_order(b.operands(straight, Binary::Mul)?).into_iter().find(|&[own, _]| own == x)?;
    Some([x, cos, sin])
}

fn unturned(b: &Builder, turned: Value) -> Option<Value> {
    let node = b.producer(turned)?;
    let [negated, first] = node.inputs[..] else { return None };
    node.op::<Concat>().filter(|concat| concat.axis + 1 == b.rank(turned))?;
    let [second] = b.operands(negated, Unary::Neg)?;
    let x = whole_of(b, first, 0)?;
    (whole_of(b, second, 1)? == x).then_some(x)
}

/// What a value is the first or the second half of, along the last axis.
fn whole_of(b: &Builder, half: Value, which: usize) -> Option<Value> {
    let node = b.producer(half)?;
    let whole = *node.inputs.first()?;
    let axis = b.rank(whole).checked_sub(1)?;
    let len = b.shape(whole)[axis].over(2)?;
    let is_slice = node.op::<Slice>().is_some_and(|slice| {
        slice.axis == axis && slice.step == 1 && slice.len == len && slice.start == len.times(which)
    });
    let is_part = node
        .op::<Split>()
        .is_some_and(|split| split.axis == axis && *split.sizes == [len; 2] && node.outputs[which] == half);
    (is_slice || is_part).then_some(whole)
}

//! `TopK`, and operators whose work is a pass along one axis in order.
//!
//! Sorting is a network of comparisons, so it is made of ops that every device has.

use polyreme_core::ir::Value;
use polyreme_core::ops::{ArgExtreme, Concat, Reduction, Slice};
use polyreme_core::{DType, Result, ensure};

use super::index::gather_elements;
use super::{Call, Operator, one, several};
use crate::onnx::call::{counts, position, size};

pub(super) const ALL: &[Operator] = &[
    several("TopK", "axis k largest sorted", top_k).differentiable(1),
    one("CumProd", "exclusive reverse", running_product).differentiable(1),
    one("ReverseSequence", "batch_axis time_axis", reverse_sequence).differentiable(1),
];

/// Up to so many elements are picked one by one, which is cheaper than a sort and leaves the axis free.
const FEW: usize = 16;

/// Equal elements keep their order. NaN counts as infinity.
fn top_k(c: &Call) -> Result<Vec<Value>> {
    let x = c.x()?;
    let axis = c.axis(-1)?;
    let len = c.shape(x)[axis];
    let k = if c.optional(1).is_some() { c.integer(1)? } else { c.int("k", -1) };
    ensure!(k >= 0 && c.is_at_most(k.into(), size(len)), Data, "it cannot take {k} elements from an axis of {len}");
    let k = counts(&[k])?[0];

    let largest = c.flag("largest", true);
    let keys = if c.dtype(x).is_float() { c.select(c.equal(x, x)?, x, f64::INFINITY)? } else { x };
    let picks = if (1..=FEW).contains(&k) {
        pick_best(c, keys, axis, largest, k)?
    } else {
        c.narrow(sorted_positions(c, keys, axis, largest)?, axis, 0, k)?
    };
    Ok(vec![gather_elements(c, x, axis, picks)?, picks])
}

/// The positions of the `count` largest or smallest keys, the best first.
fn pick_best(c: &Call, keys: Value, axis: usize, largest: bool, count: usize) -> Result<Value> {
    let reduction = if largest { Reduction::Max } else { Reduction::Min };
    let worst = if largest { f64::NEG_INFINITY } else { f64::INFINITY };
    let positions = c.positions_along(keys, axis)?;
    let mut picks = Vec::new();
    let mut is_left = c.b().scalar(DType::Bool, 1.0);
    for _ in 0..count {
        let left = c.select(is_left, keys, worst)?;
        let best = c.b().reduce(reduction, left, &[axis], true)?;
        // A key that is left may be as bad as what stands in for those that are taken.
        let candidates = c.cast(c.and(c.equal(left, best)?, is_left)?, DType::F32)?;
        let pick = c.op(ArgExtreme { axis, largest: true, last: false, keep: true }, &[candidates])?;
        is_left = c.and(is_left, c.not(c.equal(positions, pick)?)?)?;
        picks.push(pick);
    }
    c.op(Concat { axis }, &picks)
}

/// The positions that sort the keys along an axis. Equal keys keep their order.
///
/// It is a bitonic sort in which every comparison puts the better key first. Positions past the end would hold the
/// worst keys and never move, so any length will do.
pub(super) fn sorted_positions(c: &Call, mut keys: Value, axis: usize, descending: bool) -> Result<Value> {
    let shape = c.shape(keys);
    let len = c.pin(shape[axis]);
    let own = c.iota(len)?;
    let start = c.along(own, axis, shape.len())?;
    let mut positions = c.b().broadcast(start, &shape)?;

    for level in 1..=len.next_power_of_two().ilog2() {
        let mirror = (1 << level) - 1;
        let halves = (0..level - 1).rev().map(|bit| 1 << bit);
        for flipped in [mirror].into_iter().chain(halves) {
            let partners = c.table(len, |at| if at ^ flipped < len { (at ^ flipped) as i64 } else { at as i64 })?;
            let other_keys = c.gather(keys, axis, partners)?;
            let other_positions = c.gather(positions, axis, partners)?;

            let is_better = if descending { c.less(keys, other_keys)? } else { c.less(other_keys, keys)? };
            let wins_tie = c.and(c.equal(keys, other_keys)?, c.less(other_positions, positions)?)?;
            let is_first = c.along(c.less(own, partners)?, axis, shape.len())?;
            let swaps = c.equal(c.or(is_better, wins_tie)?, is_first)?;
            keys = c.select(swaps, other_keys, keys)?;
            positions = c.select(swaps, other_positions, positions)?;
        }
    }
    Ok(positions)
}

/// `x` moved towards the end of an axis, with `filler` at the start.
pub(super) fn shifted(c: &Call, x: Value, axis: usize, distance: usize, filler: f64) -> Result<Value> {
    let dtype = c.dtype(x);
    let shape = c.shape(x);
    let len = c.pin(shape[axis]);
    let start = c.b().fill(dtype, &shape.with(axis, distance), filler)?;
    c.op(Concat { axis }, &[start, c.narrow(x, axis, 0, len - distance)?])
}

/// The distances 1, 2, 4 and so on, over which a running result reaches back across `len` positions.
pub(super) fn doublings(len: usize) -> impl Iterator<Item = usize> {
    (0..usize::BITS).map(|bit| 1 << bit).take_while(move |&distance| distance < len)
}

/// It never divides, so the gradient is right at zeros too.
fn running_product(c: &Call) -> Result<Value> {
    let axis = position(c.integer(1)?, c.rank(c.x()?))?;
    let len = c.pin(c.shape(c.x()?)[axis]);
    if len == 0 {
        return c.x();
    }
    let backwards = Slice { axis, start: (len - 1).into(), len: len.into(), step: -1 };
    let turned = |x| if c.flag("reverse", false) { c.op(backwards, &[x]) } else { Ok(x) };

    let mut product = turned(c.x()?)?;
    if c.flag("exclusive", false) {
        product = shifted(c, product, axis, 1, 1.0)?;
    }
    for distance in doublings(len) {
        product = c.mul(product, shifted(c, product, axis, distance, 1.0)?)?;
    }
    turned(product)
}

fn reverse_sequence(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let shape = c.shape(x);
    let time = position(c.int("time_axis", 0), shape.len())?;
    let batch = position(c.int("batch_axis", 1), shape.len())?;
    let lengths = c.along(c.cast(c.input(1)?, DType::I64)?, batch, shape.len())?;
    let steps = c.positions_along(x, time)?;
    let sources = c.select(c.less(steps, lengths)?, c.sub(c.sub(lengths, 1.0)?, steps)?, steps)?;
    let sources = c.b().broadcast(sources, &shape)?;
    gather_elements(c, x, time, sources)
}

//! Operators that write elements at given positions. The core can only add there, so each first finds the one update
//! that stays at a position: the last, as in ONNX's reference.

use polyreme_core::ir::{Dim, Value};
use polyreme_core::ops::{Binary, Gather, ScatterAdd};
use polyreme_core::{DType, Result, ensure};

use super::index::{addressed, flat_positions, gather_elements};
use super::order::{doublings, shifted, sorted_positions};
use super::{Call, Operator, one};
use crate::onnx::call::size;

pub(super) const ALL: &[Operator] = &[
    one("Scatter", "axis", scatter_elements),
    one("ScatterElements", "axis reduction=none|add|mul|max|min", scatter_elements),
    one("ScatterND", "reduction=none|add|mul|max|min", scatter_nd),
];

/// Updates for the first axis of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Updates {
    /// Where each goes.
    pub targets: Value,
    /// With the axes of `targets`, and then the tensor's others.
    pub values: Value,
    /// The only axis of `targets` along which a target can repeat.
    pub axis: usize,
}

fn scatter_elements(c: &Call) -> Result<Value> {
    let shape = c.shape(c.x()?);
    let axis = c.axis(0)?;
    let targets = flat_positions(c, &shape, axis, c.input(1)?)?;

    // PyTorch lets the updates be larger than the indices, and exports them so.
    let mut values = c.input(2)?;
    ensure!(c.rank(values) == shape.len(), Data, "its updates, of shape {:?}, do not fit its indices", c.shape(values));
    for (axis, &len) in c.shape(targets).iter().enumerate() {
        values = c.narrow(values, axis, 0, len)?;
    }
    let flat = c.reshape(c.x()?, &[Dim::product(&shape)])?;
    c.reshape(scatter(c, flat, Updates { targets, values, axis })?, &shape)
}

fn scatter_nd(c: &Call) -> Result<Value> {
    let (rows, targets) = addressed(c, 0)?;
    let row = c.shape(rows)[1..].to_vec();
    let expected = [&c.shape(targets)[..], &row].concat();
    let given = c.shape(c.input(2)?);
    ensure!(*given == *expected, Data, "its updates, of shape {given:?}, do not fit its indices");

    let count = Dim::product(&c.shape(targets));
    let targets = c.reshape(targets, &[count])?;
    let values = c.reshape(c.input(2)?, &[&[count], &row[..]].concat())?;
    c.reshape(scatter(c, rows, Updates { targets, values, axis: 0 })?, &c.shape(c.x()?))
}

fn scatter(c: &Call, rows: Value, updates: Updates) -> Result<Value> {
    let len = c.shape(rows)[0];
    let op = match c.text("reduction", "none") {
        "none" => return replace(c, rows, updates),
        "add" => return c.add(rows, add_up(c, updates.values, updates.targets, len)?),
        "mul" => Binary::Mul,
        "max" => Binary::Max,
        _ => Binary::Min,
    };
    let totals = running_totals(c, updates, op)?;
    let combined = c.op(op, &[c.gather(rows, 0, totals.targets)?, totals.values])?;
    replace(c, rows, Updates { values: combined, ..totals })
}

/// An axis of `len` zeros, to which the terms are added at their targets.
fn add_up(c: &Call, terms: Value, targets: Value, len: Dim) -> Result<Value> {
    let op = ScatterAdd { gather: Gather { axis: 0, from_end: false }, size: len };
    let sum = |terms| c.op(op, &[terms, targets]);
    if c.dtype(terms).is_float() { sum(terms) } else { in_halves(c, terms, sum) }
}

/// A sum of integers by an op that takes floats. `f64` cannot hold an `i64`, so each half is summed apart.
fn in_halves(c: &Call, x: Value, sum: impl Fn(Value) -> Result<Value>) -> Result<Value> {
    const HALF: f64 = (1u64 << 32) as f64;
    let summed = |half| c.cast(sum(c.cast(half, DType::F64)?)?, DType::I64);
    let wide = c.cast(x, DType::I64)?;
    let high = c.div(wide, HALF)?;
    let low = c.sub(wide, c.mul(high, HALF)?)?;
    c.cast(c.add(c.mul(summed(high)?, HALF)?, summed(low)?)?, c.dtype(x))
}

/// `x` with axes of size 1 at its end, so that it has as many as `like`.
fn widened(c: &Call, x: Value, like: Value) -> Result<Value> {
    let mut shape = c.shape(x).to_vec();
    shape.resize(c.rank(like), 1.into());
    c.reshape(x, &shape)
}

/// `rows`, with the last update of each target in its place.
pub(super) fn replace(c: &Call, rows: Value, updates: Updates) -> Result<Value> {
    let len = c.shape(rows)[0];
    let stays = is_last(c, updates, len)?;
    let values = c.select(widened(c, stays, updates.values)?, updates.values, 0.0)?;
    let is_written = add_up(c, c.cast(stays, DType::F32)?, updates.targets, len)?;
    let is_written = widened(c, c.less(0.0, is_written)?, rows)?;
    c.select(is_written, add_up(c, values, updates.targets, len)?, rows)
}

/// Whether no later update has the same target.
///
/// Updates are numbered, and the numbers compared digit by digit. Each digit has a weight that dwarfs any sum of smaller
/// ones, so the sum of the weights at a target shows the largest digit there.
fn is_last(c: &Call, updates: Updates, len: Dim) -> Result<Value> {
    const BASE: usize = 32;
    const DWARFING: f64 = (1u64 << 32) as f64;
    let Updates { targets, axis, .. } = updates;
    let shape = c.shape(targets);
    let numbers = c.positions_along(targets, axis)?;
    let weights = c.table(BASE, |digit| DWARFING.powi(digit as i32 - BASE as i32 / 2))?;

    let mut places = Vec::new();
    let mut place: i64 = 1;
    while !c.is_at_most(size(shape[axis]), place.into()) {
        places.push(place);
        place = place.saturating_mul(BASE as i64);
    }

    let mut may_be_last = c.b().fill(DType::Bool, &shape, 1.0)?;
    for place in places.into_iter().rev() {
        let digits = c.rem(c.div(numbers, place as f64)?, BASE as f64)?;
        let own = c.select(may_be_last, c.gather(weights, 0, digits)?, 0.0)?;
        let all = c.gather(add_up(c, own, targets, len)?, 0, targets)?;
        may_be_last = c.less(all, c.mul(own, DWARFING)?)?;
    }
    Ok(may_be_last)
}

/// The updates sorted by their targets, and each combined with all earlier ones of its target.
fn running_totals(c: &Call, updates: Updates, op: Binary) -> Result<Updates> {
    let axis = updates.axis;
    let order = sorted_positions(c, updates.targets, axis, false)?;
    let targets = gather_elements(c, updates.targets, axis, order)?;
    let shape = c.shape(updates.values);
    let order = widened(c, order, updates.values)?;
    let order = c.b().broadcast(order, &shape)?;
    let mut values = gather_elements(c, updates.values, axis, order)?;

    for distance in doublings(c.pin(shape[axis])) {
        let is_same = c.equal(targets, shifted(c, targets, axis, distance, -1.0)?)?;
        let combined = c.op(op, &[values, shifted(c, values, axis, distance, 0.0)?])?;
        values = c.select(widened(c, is_same, values)?, combined, values)?;
    }
    Ok(Updates { targets, values, axis })
}

//! Operators that pick and place elements by position. Each turns its positions into those of one flat axis.

use polyreme_core::ir::{Dim, Value};
use polyreme_core::ops::{Compare, Gather, ScatterAdd};
use polyreme_core::{DType, Result, ensure};

use super::{Call, Operator, one};
use crate::onnx::call::{ONE, counts, position, size};

pub(super) const ALL: &[Operator] = &[
    one("Gather", "axis", |c| c.settled(c.gather(c.x()?, c.axis(0)?, c.input(1)?)?)).weights(&[0]),
    one("GatherElements", "axis", |c| gather_elements(c, c.x()?, c.axis(0)?, c.input(1)?)),
    one("GatherND", "batch_dims", gather_nd),
    one("ScatterND", "reduction=none|add", scatter_nd),
    one("Trilu", "upper", trilu),
    one("OneHot", "axis", one_hot).differentiable(0),
];

/// Positions from 0. One out of range is an error when it runs, instead of a position on a neighbouring axis.
fn checked(c: &Call, positions: Value, size: Dim) -> Result<Value> {
    c.gather(c.iota(size)?, 0, positions)
}

pub(super) fn gather_elements(c: &Call, x: Value, axis: usize, picks: Value) -> Result<Value> {
    let sizes = c.shape(x);
    let shape = c.shape(picks);
    let fits = sizes.len() == shape.len()
        && (0..sizes.len()).all(|own| own == axis || c.is_at_most(size(shape[own]), size(sizes[own])));
    ensure!(fits, Data, "indices of shape {shape:?} do not fit an input of shape {sizes:?}");
    let mut flat = c.b().scalar(DType::I64, 0.0);
    for (own, &size) in sizes.iter().enumerate() {
        let positions =
            if own == axis { checked(c, picks, size)? } else { c.along(c.iota(shape[own])?, own, sizes.len())? };
        flat = c.add(c.mul(flat, c.scalar_of(size)?)?, positions)?;
    }
    c.gather(c.reshape(x, &[Dim::product(&sizes)])?, 0, flat)
}

/// The first input with its addressed axes as one, and for each tuple of the second input its position on that axis.
fn addressed(c: &Call, shared: usize) -> Result<(Value, Value)> {
    let sizes = c.shape(c.x()?);
    let tuples = c.input(1)?;
    let mut shape = c.shape(tuples).to_vec();
    let depth = shape
        .pop()
        .map(|len| shared + c.pin(len))
        .filter(|&depth| depth <= sizes.len() && shape.get(..shared) == sizes.get(..shared));
    let Some(depth) = depth else {
        polyreme_core::bail!(Data, "indices of shape {:?} do not fit an input of shape {sizes:?}", c.shape(tuples))
    };
    let mut flat = c.b().fill(DType::I64, &shape, 0.0)?;
    for (axis, &size) in sizes[..depth].iter().enumerate() {
        let positions = match axis.checked_sub(shared) {
            None => c.along(c.iota(size)?, axis, shape.len())?,
            Some(entry) => checked(c, c.reshape(c.narrow(tuples, shape.len(), entry, 1)?, &shape)?, size)?,
        };
        flat = c.add(c.mul(flat, c.scalar_of(size)?)?, positions)?;
    }
    Ok((c.reshape(c.x()?, &[&[Dim::product(&sizes[..depth])], &sizes[depth..]].concat())?, flat))
}

fn gather_nd(c: &Call) -> Result<Value> {
    let (rows, flat) = addressed(c, counts(&[c.int("batch_dims", 0)])?[0])?;
    c.gather(rows, 0, flat)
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

fn scatter_nd(c: &Call) -> Result<Value> {
    let ((rows, flat), updates) = (addressed(c, 0)?, c.input(2)?);
    let (size, tuples) = (c.shape(rows)[0], c.shape(flat));
    let scatter = |terms| c.op(ScatterAdd { gather: Gather { axis: 0, from_end: false }, size }, &[terms, flat]);
    let placed = if c.dtype(updates).is_float() { scatter(updates)? } else { in_halves(c, updates, scatter)? };
    let result = if c.text("reduction", "none") == "add" {
        c.add(rows, placed)?
    } else {
        let ones = c.b().fill(DType::F32, &tuples, 1.0)?;
        c.select(c.along(c.less(0.0, scatter(ones)?)?, 0, c.rank(rows))?, placed, rows)?
    };
    c.reshape(result, &c.shape(c.x()?))
}

/// For each element of a matrix, how far it lies above the diagonal.
fn above_diagonal(c: &Call, rows: Dim, columns: Dim) -> Result<Value> {
    c.sub(c.iota(columns)?, c.along(c.iota(rows)?, 0, 2)?)
}

fn trilu(c: &Call) -> Result<Value> {
    let sizes = c.shape(c.x()?);
    let rows = position(-2, sizes.len())?;
    let above = above_diagonal(c, sizes[rows], sizes[rows + 1])?;
    let diagonal = c.optional(1).map_or_else(|| Ok(c.b().scalar(DType::I64, 0.0)), |k| c.reshape(k, &[]))?;
    let kept = c.op(Compare::LessEqual, &if c.flag("upper", true) { [diagonal, above] } else { [above, diagonal] })?;
    c.select(kept, c.x()?, 0.0)
}

fn one_hot(c: &Call) -> Result<Value> {
    let (mut sizes, depth) = (c.shape(c.x()?).to_vec(), c.known(c.input(1)?)?.item()? as usize);
    let (axis, picks) = (position(c.int("axis", -1), sizes.len() + 1)?, c.cast(c.x()?, DType::I64)?);
    sizes.insert(axis, ONE);
    let picks = c.reshape(c.select(c.less(picks, 0.0)?, c.add(picks, depth as f64)?, picks)?, &sizes)?;
    let hot = c.equal(picks, c.along(c.iota(depth)?, axis, sizes.len())?)?;
    let level = |index| c.narrow(c.input(2)?, 0, index, 1);
    c.select(hot, level(1)?, level(0)?)
}

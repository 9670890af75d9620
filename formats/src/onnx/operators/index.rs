//! Operators that pick elements by position. Each turns its positions into those of one flat axis.

use polyreme_core::ir::{Dim, Shape, Value};
use polyreme_core::ops::{Compare, Identity};
use polyreme_core::{Array, DType, Result, ensure, error};

use super::{Call, Operator, one};
use crate::onnx::call::{ONE, counts, position, size};
use crate::onnx::import::Mode;

pub(super) const ALL: &[Operator] = &[
    one("Gather", "axis", gather).weights(&[0]),
    one("GatherElements", "axis", |c| gather_elements(c, c.x()?, c.axis(0)?, c.input(1)?)),
    one("GatherND", "batch_dims", gather_nd),
    one("Trilu", "upper", trilu),
    one("OneHot", "axis", one_hot).differentiable(0),
    one("EyeLike", "dtype k", eye_like).differentiable(0),
    one("NonZero", "", non_zero).differentiable(0),
    one("Compress", "axis", compress).differentiable(1),
];

fn gather(c: &Call) -> Result<Value> {
    let table = c.x()?;
    let picks = c.input(1)?;
    let picked = c.settled(c.gather(table, c.axis(0)?, picks)?)?;
    let learns = matches!(c.importer.mode, Mode::Training(learning) if learning.contains(c.node.input(0)));
    let Some(row) = c.node.padding_row().filter(|_| learns && c.rank(table) == 2) else { return Ok(picked) };

    let is_padding = c.reshape(c.equal(picks, row as f64)?, &[&c.shape(picks)[..], &[ONE]].concat())?;
    c.select(is_padding, c.op(Identity { differentiable: false }, &[picked])?, picked)
}

/// Positions from 0. One out of range is an error when it runs, instead of a position on a neighbouring axis.
fn checked(c: &Call, positions: Value, size: Dim) -> Result<Value> {
    c.gather(c.iota(size)?, 0, positions)
}

pub(super) fn gather_elements(c: &Call, x: Value, axis: usize, picks: Value) -> Result<Value> {
    let sizes = c.shape(x);
    c.gather(c.reshape(x, &[Dim::product(&sizes)])?, 0, flat_positions(c, &sizes, axis, picks)?)
}

/// Where each pick lies among all elements of a tensor of `sizes`. On the other axes, it has its own position.
pub(super) fn flat_positions(c: &Call, sizes: &[Dim], axis: usize, picks: Value) -> Result<Value> {
    let shape = c.shape(picks);
    let fits = sizes.len() == shape.len()
        && (0..sizes.len()).all(|own| own == axis || c.is_at_most(size(shape[own]), size(sizes[own])));
    ensure!(fits, Data, "indices of shape {shape:?} do not fit an input of shape {:?}", Shape::from(sizes));
    let mut flat = c.b().scalar(DType::I64, 0.0);
    for (own, &size) in sizes.iter().enumerate() {
        let positions =
            if own == axis { checked(c, picks, size)? } else { c.along(c.iota(shape[own])?, own, sizes.len())? };
        flat = c.add(c.mul(flat, c.scalar_of(size)?)?, positions)?;
    }
    Ok(flat)
}

/// The first input with its addressed axes as one, and for each tuple of the second input its position on that axis.
pub(super) fn addressed(c: &Call, shared: usize) -> Result<(Value, Value)> {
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
    let mut sizes = c.shape(c.x()?).to_vec();
    let depth = c.known(c.input(1)?)?.item()? as usize;
    let axis = position(c.int("axis", -1), sizes.len() + 1)?;
    let picks = c.cast(c.x()?, DType::I64)?;
    sizes.insert(axis, ONE);
    let picks = c.reshape(c.select(c.less(picks, 0.0)?, c.add(picks, depth as f64)?, picks)?, &sizes)?;
    let hot = c.equal(picks, c.along(c.iota(depth)?, axis, sizes.len())?)?;
    let level = |index| c.narrow(c.input(2)?, 0, index, 1);
    c.select(hot, level(1)?, level(0)?)
}

fn eye_like(c: &Call) -> Result<Value> {
    let [rows, columns] = c.exactly(c.x()?)?;
    let is_on = c.equal(above_diagonal(c, rows, columns)?, c.int("k", 0) as f64)?;
    c.cast(is_on, c.element_type("dtype", c.dtype(c.x()?))?)
}

/// The flat positions of the elements that are not zero. Their number is a size, so it must be known.
fn hits(c: &Call, x: Value) -> Result<Vec<i64>> {
    let known = c.importer.known(&c.b(), x, true)?.ok_or_else(|| {
        error!(
            Data,
            "the length of its output depends on the data, but must follow from shapes and constants; \
            mask with torch.where instead of picking by a mask"
        )
    })?;
    Ok((0..).zip(known.iter_f64()).filter(|&(_, number)| number != 0.0).map(|(at, _)| at).collect())
}

fn non_zero(c: &Call) -> Result<Value> {
    let hits = hits(c, c.x()?)?;
    let sizes = c.sizes(c.x()?);
    let mut coordinates = Vec::new();
    for (axis, &len) in sizes.iter().enumerate() {
        let stride = sizes[axis + 1..].iter().product::<usize>() as i64;
        coordinates.extend(hits.iter().map(|hit| hit / stride % len as i64));
    }
    Ok(c.b().constant(Array::new(&[sizes.len(), hits.len()], &coordinates)?))
}

fn compress(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let hits = hits(c, c.input(1)?)?;
    let picks = c.b().constant(Array::new(&[hits.len()], &hits)?);
    match c.node.attribute("axis") {
        Some(_) => c.gather(x, c.axis(0)?, picks),
        None => c.gather(c.reshape(x, &[Dim::product(&c.shape(x))])?, 0, picks),
    }
}

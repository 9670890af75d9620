//! Operators that make constants, or rearrange, cut and join.

use polyreme_core::ir::{Dim, Shape, Size, Value};
use polyreme_core::ops::{Concat, Reshape, Slice, Split, Unslice};
use polyreme_core::{Array, DType, Result, bail, ensure, error};

use super::{Call, Operator, one, several};
use crate::onnx::call::{ONE, counts, position, positions, size};
use crate::onnx::sizes::{larger, smaller};

pub(super) const ALL: &[Operator] = &[
    one("Constant", "value value_float value_floats value_int value_ints", constant),
    one("ConstantOfShape", "value", constant_of_shape).differentiable(0),
    one("Range", "stash_type", range).differentiable(0),
    one("Shape", "start end", shape).differentiable(0),
    one("Size", "", |c| c.scalar_of(Dim::product(&c.shape(c.x()?)))).differentiable(0),
    one("Reshape", "allowzero", reshape).differentiable(1).since(5),
    one("Flatten", "axis", |c| flatten(c, c.x()?, c.int("axis", 1))),
    one("Squeeze", "axes", squeeze).differentiable(1),
    one("Unsqueeze", "axes", unsqueeze).differentiable(1),
    one("Transpose", "perm", transpose),
    one("Expand", "", expand).differentiable(1),
    one("Tile", "", tile).differentiable(1).since(6),
    one("Concat", "axis", concat).since(4),
    several("Split", "axis split num_outputs", split).differentiable(1).since(2),
    one("Slice", "starts ends axes", slice).differentiable(1),
    one("Pad", "mode=constant|reflect|edge|wrap pads value", pad).differentiable(1).since(2),
    one("DepthToSpace", "blocksize mode=DCR|CRD", depth_to_space),
];

fn constant(c: &Call) -> Result<Value> {
    let attribute = c.node.attributes.first().ok_or_else(|| error!(Data, "it has no value"))?;
    let array = match (attribute.name.as_str(), &attribute.tensor) {
        (_, Some(tensor)) => tensor.array()?,
        ("value_float", _) => Array::scalar(attribute.float.unwrap_or(0.0)),
        ("value_int", _) => Array::scalar(attribute.int.unwrap_or(0)),
        ("value_floats", _) => Array::new(&[attribute.floats.len()], &attribute.floats)?,
        _ => Array::new(&[attribute.ints.len()], &attribute.ints)?,
    };
    Ok(c.b().constant(array))
}

fn constant_of_shape(c: &Call) -> Result<Value> {
    let given = c.node.attribute("value").and_then(|attribute| attribute.tensor.as_ref());
    let number = given.map_or(Ok(Array::scalar(0f32)), |tensor| tensor.array()?.reshape(&[]))?;
    let sizes = c.dims(&c.size_list(0)?)?;
    let number = c.b().constant(number);
    c.b().broadcast(number, &sizes)
}

fn range(c: &Call) -> Result<Value> {
    let dtype = c.dtype(c.x()?);
    let len = if dtype.is_float() { float_range_len(c)? } else { integer_range_len(c)? };

    // `bf16` cannot count beyond 256.
    let wide = if dtype == DType::Bf16 { DType::F32 } else { dtype };
    let scalar = |index| c.cast(c.reshape(c.input(index)?, &[])?, wide);
    let steps = c.cast(c.iota(len)?, wide)?;
    c.cast(c.add(c.mul(steps, scalar(2)?)?, scalar(0)?)?, dtype)
}

fn float_range_len(c: &Call) -> Result<Dim> {
    let [start, limit, step] = [0, 1, 2].map(|index| c.known(c.input(index)?)?.item());
    let len = ((limit? - start?) / step?).ceil();
    ensure!(len.is_finite(), Data, "its step is 0, or a bound is not finite");
    Ok(Dim::Fixed(len as usize))
}

fn integer_range_len(c: &Call) -> Result<Dim> {
    let (&[start], &[limit], &[step]) = (&c.size_list(0)?[..], &c.size_list(1)?[..], &c.size_list(2)?[..]) else {
        bail!(Data, "its start, limit and step must be one number each");
    };
    if let Some(len @ Size::Symbolic(_)) = (limit - start).exactly_over(step) {
        let len = larger(&c.b(), len, 0.into());
        return Ok(c.dims(&[len])?[0]);
    }
    let [start, limit, step] = [start, limit, step].map(|size| i128::from(c.b().axes().pin(size)));
    ensure!(step != 0, Data, "its step is 0");
    let span = ((limit - start) * step.signum()).max(0);
    Ok(Dim::Fixed(span.unsigned_abs().div_ceil(step.unsigned_abs()) as usize))
}

/// A position in `0..=size`, from one that may be counted from the end or lie outside.
fn bounded(position: i64, size: usize) -> usize {
    (if position < 0 { position + size as i64 } else { position }).clamp(0, size as i64) as usize
}

fn shape(c: &Call) -> Result<Value> {
    let all = c.shape(c.x()?);
    let [start, end] = [c.int("start", 0), c.int("end", i64::MAX)].map(|at| bounded(at, all.len()));
    let dims = Shape::from(&all[start..end.max(start)]);
    if dims.is_fixed() {
        return c.table(dims.len(), |axis| dims[axis].size() as i64);
    }
    let entries = dims.iter().map(|&dim| c.reshape(c.scalar_of(dim)?, &[ONE]));
    c.op(Concat { axis: 0 }, &entries.collect::<Result<Vec<_>>>()?)
}

fn reshape(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let sizes = c.shape(x);
    let dim = |(axis, &size): (usize, &Size)| match size {
        Size::Number(-1) => Ok(Dim::Unknown),
        Size::Number(0) if !c.flag("allowzero", false) => Ok(sizes[position(axis as i64, sizes.len())?]),
        Size::Symbolic(_) if !c.is_at_most(1.into(), size) => bail!(Data, "it takes the number that {size} is"),
        size => Ok(c.dims(&[size])?[0]),
    };
    let mut shape: Shape = c.size_list(1)?.iter().enumerate().map(dim).collect::<Result<_>>()?;
    if let Some(rebatch) = c.importer.rebatch {
        rebatch.mend(c.node.output(0), &sizes, &mut shape)?;
    }
    c.op(Reshape { shape }, &[x])
}

/// `x` as a matrix whose rows are the axes before `axis`.
pub(super) fn flatten(c: &Call, x: Value, axis: i64) -> Result<Value> {
    let sizes = c.shape(x);
    let (rows, columns) =
        sizes.split_at(if axis == sizes.len() as i64 { sizes.len() } else { position(axis, sizes.len())? });
    c.reshape(x, &[Dim::product(rows), Dim::product(columns)])
}

fn squeeze(c: &Call) -> Result<Value> {
    let sizes = c.shape(c.x()?);
    let axes = c.setting("axes", 1)?.map(|axes| positions(&axes, sizes.len())).transpose()?;
    let is_one = |axis: usize| c.b().axes().are_equal(size(sizes[axis]), 1.into());
    ensure!(
        axes.iter().flatten().all(|&axis| is_one(axis)),
        Data,
        "the axes {:?} of {sizes:?} are not all of size 1",
        axes.unwrap_or_default()
    );
    let kept = |axis: &usize| axes.as_ref().map_or_else(|| !is_one(*axis), |axes| !axes.contains(axis));
    c.reshape(c.x()?, &(0..sizes.len()).filter(kept).map(|axis| sizes[axis]).collect::<Vec<_>>())
}

fn unsqueeze(c: &Call) -> Result<Value> {
    let mut sizes = c.shape(c.x()?).to_vec();
    let axes = c.setting("axes", 1)?.unwrap_or_default();
    let mut axes = positions(&axes, sizes.len() + axes.len())?;
    axes.sort_unstable();
    for axis in axes {
        sizes.insert(axis, ONE);
    }
    c.reshape(c.x()?, &sizes)
}

fn transpose(c: &Call) -> Result<Value> {
    let rank = c.rank(c.x()?);
    c.permute(c.x()?, &c.ints("perm").map_or(Ok((0..rank).rev().collect()), |axes| positions(&axes, rank))?)
}

fn expand(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let sizes = Shape::broadcast(&c.shape(x), &c.dims(&c.size_list(1)?)?)?;
    c.b().broadcast(x, &sizes)
}

fn tile(c: &Call) -> Result<Value> {
    let sizes = c.shape(c.x()?);
    let repeats = c.dims(&c.size_list(1)?)?;
    ensure!(sizes.len() == repeats.len(), Data, "it has {} repeats for {} axes", repeats.len(), sizes.len());
    let pairs = || repeats.iter().zip(&*sizes);
    let spread = c.reshape(c.x()?, &Vec::from_iter(sizes.iter().flat_map(|&size| [ONE, size])))?;
    let repeated = c.b().broadcast(spread, &Vec::from_iter(pairs().flat_map(|(&times, &size)| [times, size])))?;
    c.reshape(repeated, &Vec::from_iter(pairs().map(|(&times, &size)| times.times(size))))
}

fn concat(c: &Call) -> Result<Value> {
    // PyTorch lets an empty vector stand for nothing, beside parts of any shape.
    let mut parts = c.inputs(0)?;
    let widest = parts.iter().map(|&part| c.rank(part)).max().unwrap_or(0);
    parts.retain(|&part| widest == 1 || *c.shape(part) != [Dim::Fixed(0)]);
    c.op(Concat { axis: position(c.int("axis", 0), widest)? }, &parts)
}

fn split(c: &Call) -> Result<Vec<Value>> {
    let x = c.x()?;
    let axis = c.axis(0)?;
    let parts = c.node.outputs.len().max(1);
    let sizes = match c.size_setting("split", 1)? {
        Some(sizes) => c.dims(&sizes)?,
        None => even_parts(c, c.shape(x)[axis], parts),
    };
    c.b().apply_all(Split { axis, sizes }, &[x])
}

/// Equal parts, of which the last may be shorter.
fn even_parts(c: &Call, whole: Dim, parts: usize) -> Shape {
    if let Some(part) = whole.over(parts) {
        return std::iter::repeat_n(part, parts).collect();
    }
    let whole = c.pin(whole);
    let longest = whole.div_ceil(parts);
    (0..parts).map(|part| Dim::Fixed(longest.min(whole.saturating_sub(part * longest)))).collect()
}

fn slice(c: &Call) -> Result<Value> {
    let mut x = c.x()?;
    let starts = c.size_setting("starts", 1)?.unwrap_or_default();
    let ends = c.size_setting("ends", 2)?.unwrap_or_default();
    let sizes = c.shape(x);
    let axes = positions(&c.setting("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect()), sizes.len())?;
    let steps = c.setting("steps", 4)?.unwrap_or_else(|| vec![1; axes.len()]);
    ensure!(
        [starts.len(), ends.len(), steps.len()] == [axes.len(); 3],
        Data,
        "it needs a start, an end and a step for each axis"
    );
    for (index, axis) in axes.into_iter().enumerate() {
        let slice = slice_of(c, axis, size(sizes[axis]), [starts[index], ends[index]], steps[index])?;
        x = if slice.step == 1 { c.narrow(x, axis, slice.start, slice.len)? } else { c.op(slice, &[x])? };
    }
    c.settled(x)
}

/// The positions between two bounds, which may be counted from the end or lie outside an axis of `whole`.
fn slice_of(c: &Call, axis: usize, whole: Size, bounds: [Size; 2], step: i64) -> Result<Slice> {
    let [zero, one] = [0, 1].map(Size::Number);
    let [start, end] = bounds.map(|at| if c.is_at_most(zero, at) { at } else { at + whole });
    let clamp = |at: Size, low: Size, high: Size| {
        let b = c.b();
        smaller(&b, larger(&b, at, low), high)
    };
    let start = clamp(start, zero, if step > 0 { whole } else { whole - one });
    let span = match step {
        0 => bail!(Data, "a step is 0"),
        1.. => clamp(end, zero, whole) - start,
        _ => start - clamp(end, -one, whole - one),
    };
    let [start, span] = [start, span].map(|size| larger(&c.b(), size, zero));
    let [start, span] = c.dims(&[start, span])?[..] else { unreachable!("one for each size") };
    let stride = step.unsigned_abs() as usize;
    let len = span.over(stride).unwrap_or_else(|| c.pin(span).div_ceil(stride).into());
    Ok(Slice { axis, start, len, step: step as isize })
}

fn pad(c: &Call) -> Result<Value> {
    let mut x = c.x()?;
    let pads = c.setting("pads", 1)?.unwrap_or_default();
    let mode = c.text("mode", "constant");
    let sizes = c.shape(x);
    let axes = c.setting("axes", 3)?.map_or(Ok((0..sizes.len()).collect()), |axes| positions(&axes, sizes.len()))?;
    ensure!(pads.len() == 2 * axes.len(), Data, "it has {} pads for {} axes", pads.len(), axes.len());
    let filler = c.optional(2).map(|value| c.reshape(value, &[])).transpose()?;
    let filler = filler.unwrap_or_else(|| {
        let dtype = c.dtype(x);
        c.b().scalar(dtype, c.float("value", 0.0))
    });
    for (index, &axis) in axes.iter().enumerate() {
        let sides = [pads[index], pads[index + axes.len()]];
        let cut = counts(&sides.map(|side| side.saturating_neg().max(0)))?;
        let added = counts(&sides.map(|side| side.max(0)))?;
        let removed = size(Dim::Fixed(cut[0] + cut[1]));
        let padded = size(sizes[axis].plus(added[0] + added[1]));
        ensure!(c.is_at_most(removed, padded), Data, "it cuts more from axis {axis} than there is");
        let kept = larger(&c.b(), size(sizes[axis]) - removed, 0.into());
        let [size, kept] = c.dims(&[padded - removed, kept])?[..] else { unreachable!("one for each size") };
        x = c.narrow(x, axis, cut[0], kept)?;
        if size == kept {
            continue;
        }
        if mode == "constant" {
            let spread = Unslice { slice: Slice::run(axis, added[0], kept), size };
            x = c.op(spread, &[x])?;
            if c.constant_number(filler)? != Some(0.0) {
                let trues = c.b().fill(DType::Bool, &[kept], 1.0)?;
                let inside = c.op(Unslice { slice: Slice::run(0, added[0], kept), size }, &[trues])?;
                x = c.select(c.along(inside, axis, sizes.len())?, x, filler)?;
            }
            continue;
        }
        let [size, kept] = [size, kept].map(|dim| c.pin(dim));
        ensure!(kept > 0, Data, "an empty axis cannot be padded from itself");
        let first = added[0] as i64;
        let last = kept as i64 - 1;
        let source = |at: usize| match (mode, at as i64 - first) {
            ("edge", at) => at.clamp(0, last),
            ("wrap", at) => at.rem_euclid(last + 1),
            (_, at) => last - (at.rem_euclid((2 * last).max(1)) - last).abs(),
        };
        x = c.gather(x, axis, c.table(size, source)?)?;
    }
    Ok(x)
}

fn depth_to_space(c: &Call) -> Result<Value> {
    let [batch, channels, height, width] = c.exactly(c.x()?)?;
    let side = c.int("blocksize", 0).clamp(1, 1 << 16) as usize;
    let depth = Dim::Fixed(c.pin(channels) / (side * side));
    let side = Dim::Fixed(side);
    let (sizes, order) = match c.text("mode", "DCR") {
        "DCR" => ([batch, side, side, depth, height, width], [0, 3, 4, 1, 5, 2]),
        _ => ([batch, depth, side, side, height, width], [0, 1, 4, 2, 5, 3]),
    };
    c.reshape(c.permute(c.reshape(c.x()?, &sizes)?, &order)?, &[batch, depth, height.times(side), width.times(side)])
}

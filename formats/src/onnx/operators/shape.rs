//! Operators that make constants, or rearrange, cut and join.

use polyreme_core::ir::{Dim, Shape, Value};
use polyreme_core::ops::{Concat, Reshape, Slice, Split, Unslice};
use polyreme_core::{Array, Result, bail, ensure, error};

use super::{Call, Operator, one, several};
use crate::onnx::call::{counts, position, positions};

pub(super) const ALL: &[Operator] = &[
    one("Constant", "value value_float value_floats value_int value_ints", constant),
    one("ConstantOfShape", "value", constant_of_shape).differentiable(0),
    one("Range", "stash_type", range).differentiable(0),
    one("Shape", "start end", shape).differentiable(0),
    one("Size", "", |c| {
        c.reshape(c.table(1, |_| c.x().map_or(0, |x| c.sizes(x).iter().product::<usize>() as i64))?, &[])
    })
    .differentiable(0),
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
    let (number, sizes) =
        (given.map_or(Ok(Array::scalar(0f32)), |tensor| tensor.array()?.reshape(&[]))?, counts(&c.list(0)?)?);
    let number = c.b().constant(number);
    c.b().broadcast(number, &sizes)
}

fn range(c: &Call) -> Result<Value> {
    let [start, limit, step] = [0, 1, 2].map(|index| c.known(c.input(index)?)?.item());
    let len = ((limit? - start?) / step?).ceil();
    ensure!(len.is_finite(), Data, "its step is 0, or a bound is not finite");
    let steps = c.cast(c.iota(len as usize)?, c.dtype(c.x()?))?;
    c.add(c.mul(steps, c.reshape(c.input(2)?, &[])?)?, c.reshape(c.x()?, &[])?)
}

/// A position in `0..=size`, from one that may be counted from the end or lie outside.
fn bounded(position: i64, size: usize) -> usize {
    (if position < 0 { position + size as i64 } else { position }).clamp(0, size as i64) as usize
}

fn shape(c: &Call) -> Result<Value> {
    let sizes = c.sizes(c.x()?);
    let [start, end] = [c.int("start", 0), c.int("end", i64::MAX)].map(|at| bounded(at, sizes.len()));
    c.table(end.saturating_sub(start), |axis| sizes[start + axis] as i64)
}

fn reshape(c: &Call) -> Result<Value> {
    let (x, asked) = (c.x()?, c.list(1)?);
    let sizes = c.sizes(x);
    let size = |(axis, &size): (usize, &i64)| match size {
        -1 => Ok(None),
        0 if !c.flag("allowzero", false) => Ok(Some(sizes[position(axis as i64, sizes.len())?])),
        size => Ok(Some(counts(&[size])?[0])),
    };
    let mut target: Vec<Option<usize>> = asked.iter().enumerate().map(size).collect::<Result<_>>()?;
    if let Some(rebatch) = c.importer.rebatch {
        rebatch.mend(c.node.output(0), &sizes, &mut target)?;
    }
    c.op(Reshape { shape: target.into_iter().map(|size| size.map_or(Dim::Unknown, Dim::Fixed)).collect() }, &[x])
}

/// `x` as a matrix whose rows are the axes before `axis`.
pub(super) fn flatten(c: &Call, x: Value, axis: i64) -> Result<Value> {
    let sizes = c.sizes(x);
    let (rows, columns) =
        sizes.split_at(if axis == sizes.len() as i64 { sizes.len() } else { position(axis, sizes.len())? });
    c.reshape(x, &[rows.iter().product(), columns.iter().product()])
}

fn squeeze(c: &Call) -> Result<Value> {
    let sizes = c.sizes(c.x()?);
    let axes = c.setting("axes", 1)?.map(|axes| positions(&axes, sizes.len())).transpose()?;
    ensure!(
        axes.iter().flatten().all(|&axis| sizes[axis] == 1),
        Data,
        "the axes {:?} of {sizes:?} are not all of size 1",
        axes.unwrap_or_default()
    );
    let kept = |axis: &usize| axes.as_ref().map_or(sizes[*axis] != 1, |axes| !axes.contains(axis));
    c.reshape(c.x()?, &(0..sizes.len()).filter(kept).map(|axis| sizes[axis]).collect::<Vec<_>>())
}

fn unsqueeze(c: &Call) -> Result<Value> {
    let (mut sizes, axes) = (c.sizes(c.x()?), c.setting("axes", 1)?.unwrap_or_default());
    let mut axes = positions(&axes, sizes.len() + axes.len())?;
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| sizes.insert(axis, 1));
    c.reshape(c.x()?, &sizes)
}

fn transpose(c: &Call) -> Result<Value> {
    let rank = c.rank(c.x()?);
    c.permute(c.x()?, &c.ints("perm").map_or(Ok((0..rank).rev().collect()), |axes| positions(&axes, rank))?)
}

fn expand(c: &Call) -> Result<Value> {
    let (x, target) = (c.x()?, Shape::fixed(&counts(&c.list(1)?)?));
    let sizes = Shape::broadcast(&Shape::fixed(&c.sizes(x)), &target)?.sizes();
    c.b().broadcast(x, &sizes)
}

fn tile(c: &Call) -> Result<Value> {
    let (sizes, repeats) = (c.sizes(c.x()?), counts(&c.list(1)?)?);
    ensure!(sizes.len() == repeats.len(), Data, "it has {} repeats for {} axes", repeats.len(), sizes.len());
    let spread = c.reshape(c.x()?, &sizes.iter().flat_map(|&size| [1, size]).collect::<Vec<_>>())?;
    let repeated = c
        .b()
        .broadcast(spread, &repeats.iter().zip(&sizes).flat_map(|(&times, &size)| [times, size]).collect::<Vec<_>>())?;
    c.reshape(repeated, &repeats.iter().zip(sizes).map(|(times, size)| times * size).collect::<Vec<_>>())
}

fn concat(c: &Call) -> Result<Value> {
    // PyTorch lets an empty vector stand for nothing, beside parts of any shape.
    let mut parts = c.inputs(0)?;
    let widest = parts.iter().map(|&part| c.rank(part)).max().unwrap_or(0);
    parts.retain(|&part| widest == 1 || c.sizes(part) != [0]);
    c.op(Concat { axis: position(c.int("axis", 0), widest)? }, &parts)
}

fn split(c: &Call) -> Result<Vec<Value>> {
    let (x, axis, parts) = (c.x()?, c.axis(0)?, c.node.outputs.len().max(1));
    let size = c.sizes(x)[axis];
    let even =
        || (0..parts).map(|part| size.div_ceil(parts).min(size.saturating_sub(part * size.div_ceil(parts)))).collect();
    let sizes = c.setting("split", 1)?.map_or_else(|| Ok(even()), |sizes| counts(&sizes))?;
    c.b().apply_all(Split { axis, sizes }, &[x])
}

fn slice(c: &Call) -> Result<Value> {
    let (mut x, starts, ends) =
        (c.x()?, c.setting("starts", 1)?.unwrap_or_default(), c.setting("ends", 2)?.unwrap_or_default());
    let sizes = c.sizes(x);
    let axes = positions(&c.setting("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect()), sizes.len())?;
    let steps = c.setting("steps", 4)?.unwrap_or_else(|| vec![1; axes.len()]);
    ensure!(
        [starts.len(), ends.len(), steps.len()] == [axes.len(); 3],
        Data,
        "it needs a start, an end and a step for each axis"
    );
    for (index, axis) in axes.into_iter().enumerate() {
        let (size, step) = (sizes[axis] as i64, steps[index]);
        let [start, end] = [starts[index], ends[index]].map(|at| if at < 0 { at + size } else { at });
        let (start, span) = match step {
            0 => bail!(Data, "a step is 0"),
            1.. => (start.clamp(0, size), end.clamp(0, size) - start.clamp(0, size)),
            _ => (start.max(0).min(size - 1), start.max(0).min(size - 1) - end.clamp(-1, size - 1)),
        };
        let len = (span.max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
        x = if step == 1 {
            c.narrow(x, axis, start as usize, len)?
        } else {
            c.op(Slice { axis, start: start.max(0) as usize, len, step: step as isize }, &[x])?
        };
    }
    Ok(x)
}

fn pad(c: &Call) -> Result<Value> {
    let (mut x, pads, mode) = (c.x()?, c.setting("pads", 1)?.unwrap_or_default(), c.text("mode", "constant"));
    let sizes = c.sizes(x);
    let axes = c.setting("axes", 3)?.map_or(Ok((0..sizes.len()).collect()), |axes| positions(&axes, sizes.len()))?;
    ensure!(pads.len() == 2 * axes.len(), Data, "it has {} pads for {} axes", pads.len(), axes.len());
    let filler = c.optional(2).map(|value| c.reshape(value, &[])).transpose()?;
    let filler = filler.unwrap_or_else(|| {
        let dtype = c.dtype(x);
        c.b().scalar(dtype, c.float("value", 0.0))
    });
    for (index, &axis) in axes.iter().enumerate() {
        let sides = [pads[index], pads[index + axes.len()]];
        let (cut, added) =
            (counts(&sides.map(|side| side.saturating_neg().max(0)))?, counts(&sides.map(|side| side.max(0)))?);
        let size = (sizes[axis] + added[0] + added[1])
            .checked_sub(cut[0] + cut[1])
            .ok_or_else(|| error!(Data, "it cuts more from axis {axis} than there is"))?;
        let kept = sizes[axis].saturating_sub(cut[0] + cut[1]);
        x = c.narrow(x, axis, cut[0], kept)?;
        if size == kept {
            continue;
        }
        if mode == "constant" {
            let spread = Unslice { slice: Slice::run(axis, added[0], kept), size };
            x = c.op(spread, &[x])?;
            if c.constant_number(filler)? != Some(0.0) {
                let inside =
                    c.along(c.table(size, |at| (added[0]..added[0] + kept).contains(&at))?, axis, sizes.len())?;
                x = c.select(inside, x, filler)?;
            }
            continue;
        }
        ensure!(kept > 0, Data, "an empty axis cannot be padded from itself");
        let (first, last) = (added[0] as i64, kept as i64 - 1);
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
    let ([batch, channels, height, width], side) =
        (c.exactly(c.x()?)?, c.int("blocksize", 0).clamp(1, 1 << 16) as usize);
    let depth = channels / (side * side);
    let (sizes, order) = match c.text("mode", "DCR") {
        "DCR" => ([batch, side, side, depth, height, width], [0, 3, 4, 1, 5, 2]),
        _ => ([batch, depth, side, side, height, width], [0, 1, 4, 2, 5, 3]),
    };
    c.reshape(c.permute(c.reshape(c.x()?, &sizes)?, &order)?, &[batch, depth, height * side, width * side])
}

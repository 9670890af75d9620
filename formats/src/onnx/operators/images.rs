//! Operators that move the pixels of images about, or pool and normalise them in the less common ways.

use polyreme_core::ir::{Dim, Value};
use polyreme_core::ops::{Binary, Gather, Reduction, ScatterAdd, Slice, Unary, Unslice};
use polyreme_core::{DType, Result, ensure};

use super::scatter::{Updates, replace};
use super::{Call, Operator, one};
use crate::onnx::call::{counts, position, positions};
use crate::onnx::proto::{Attribute, Node};

const LP_POOL: &str = "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER kernel_shape strides dilations pads ceil_mode p";

pub(super) const ALL: &[Operator] = &[
    one("SpaceToDepth", "blocksize mode=DCR|CRD", space_to_depth),
    one("CenterCropPad", "axes", center_crop_pad).differentiable(1),
    one("Col2Im", "dilations pads strides", columns_to_image).differentiable(1),
    one("MaxUnpool", "kernel_shape pads strides", max_unpool).differentiable(1),
    one("LpPool", LP_POOL, |c| norm_of(c, window_sums)).since(2),
    one("GlobalLpPool", "p", |c| norm_of(c, image_sums)).since(2),
    one("LRN", "alpha beta bias size", local_response),
    one("MeanVarianceNormalization", "axes", standardize),
];

/// An attribute with `len` entries, none of them below its default.
fn entries(c: &Call, name: &str, len: usize, default: usize) -> Result<Vec<usize>> {
    let numbers = c.ints(name).map_or(Ok(vec![default; len]), |numbers| counts(&numbers))?;
    let sane = numbers.len() == len && numbers.iter().all(|number| (default..1 << 20).contains(number));
    ensure!(sane, Data, "its {name}, {numbers:?}, must be {len} numbers from {default} to a million");
    Ok(numbers)
}

fn space_to_depth(c: &Call) -> Result<Value> {
    let [batch, channels, height, width] = c.exactly(c.x()?)?;
    let side = c.int("blocksize", 0).clamp(1, 1 << 16) as usize;
    let [rows, columns] = [height, width].map(|len| len.over(side).unwrap_or_else(|| (c.pin(len) / side).into()));
    let blocks = c.reshape(c.x()?, &[batch, channels, rows, side.into(), columns, side.into()])?;
    let order = if c.text("mode", "DCR") == "DCR" { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    c.reshape(c.permute(blocks, &order)?, &[batch, channels.times(side * side), rows, columns])
}

/// `x` with zeros around it on one axis, which then has `len` positions.
fn with_zeros(c: &Call, x: Value, axis: usize, before: usize, len: impl Into<Dim>) -> Result<Value> {
    c.op(Unslice { slice: Slice::run(axis, before, c.shape(x)[axis]), size: len.into() }, &[x])
}

fn center_crop_pad(c: &Call) -> Result<Value> {
    let mut x = c.x()?;
    let shape = c.shape(x);
    let axes = c.ints("axes").map_or(Ok((0..shape.len()).collect()), |axes| positions(&axes, shape.len()))?;
    let targets = c.dims(&c.size_list(1)?)?;
    ensure!(targets.len() == axes.len(), Data, "it has {} sizes for {} axes", targets.len(), axes.len());
    for (axis, &target) in axes.into_iter().zip(&*targets).filter(|&(axis, &target)| shape[axis] != target) {
        let len = c.pin(shape[axis]);
        let target = c.pin(target);
        let margin = len.abs_diff(target) / 2;
        x = if target < len { c.narrow(x, axis, margin, target)? } else { with_zeros(c, x, axis, margin, target)? };
    }
    Ok(x)
}

/// Adds each element of each block to its pixel in the padded image, and cuts the padding off.
fn columns_to_image(c: &Call) -> Result<Value> {
    let [batch, depth, _] = c.exactly(c.x()?)?;
    let image = counts(&c.list(1)?)?;
    let block = counts(&c.list(2)?)?;
    let rank = image.len();
    let sane = (1..=8).contains(&rank) && block.len() == rank && block.iter().all(|len| (1..1 << 20).contains(len));
    ensure!(sane, Data, "blocks of shape {block:?} do not fit an image of shape {image:?}");
    let strides = entries(c, "strides", rank, 1)?;
    let dilations = entries(c, "dilations", rank, 1)?;
    let pads = entries(c, "pads", 2 * rank, 0)?;

    // Its axes are those of a block, and then those that count the blocks.
    let mut pixels = c.b().scalar(DType::I64, 0.0);
    let mut padded = Vec::new();
    for axis in 0..rank {
        let len = image[axis] + pads[axis] + pads[rank + axis];
        let span = (block[axis] - 1) * dilations[axis] + 1;
        ensure!(span <= len, Data, "a block of {span} does not fit an axis of {len} with padding");
        let taps = c.mul(c.along(c.iota(block[axis])?, axis, 2 * rank)?, dilations[axis] as f64)?;
        let blocks = c.along(c.iota((len - span) / strides[axis] + 1)?, rank + axis, 2 * rank)?;
        pixels = c.add(c.mul(pixels, len as f64)?, c.add(taps, c.mul(blocks, strides[axis] as f64)?)?)?;
        padded.push(Dim::Fixed(len));
    }

    let channels = Dim::Fixed(c.pin(depth) / block.iter().product::<usize>());
    let columns = c.reshape(c.x()?, &[&[batch, channels], &c.shape(pixels)[..]].concat())?;
    let dtype = c.dtype(columns);
    let columns = c.cast(columns, if dtype.is_float() { dtype } else { DType::F64 })?;
    let op = ScatterAdd { gather: Gather { axis: 2, from_end: false }, size: Dim::product(&padded) };
    let mut y = c.reshape(c.op(op, &[columns, pixels])?, &[&[batch, channels], &padded[..]].concat())?;
    for axis in 0..rank {
        y = c.narrow(y, 2 + axis, pads[axis], image[axis])?;
    }
    c.cast(y, dtype)
}

fn max_unpool(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let shape = if c.optional(2).is_some() { c.dims(&c.size_list(2)?)?.to_vec() } else { unpooled_shape(c)? };
    let pooled = c.shape(x);
    ensure!(pooled.len() > 2 && pooled == c.shape(c.input(1)?), Data, "its indices do not fit its input, {pooled:?}");

    // Windows that overlap give one pixel several times, but only within an image's channel.
    let planes = [pooled[0], pooled[1], Dim::product(&pooled[2..])];
    let updates = Updates { targets: c.reshape(c.input(1)?, &planes)?, values: c.reshape(x, &planes)?, axis: 2 };
    let dtype = c.dtype(x);
    let zeros = c.b().fill(dtype, &[Dim::product(&shape)], 0.0)?;
    c.reshape(replace(c, zeros, updates)?, &shape)
}

fn unpooled_shape(c: &Call) -> Result<Vec<Dim>> {
    let mut shape = c.shape(c.x()?).to_vec();
    let rank = shape.len().saturating_sub(2);
    let window = entries(c, "kernel_shape", rank, 1)?;
    let strides = entries(c, "strides", rank, 1)?;
    let pads = entries(c, "pads", 2 * rank, 0)?;
    for (axis, len) in shape.iter_mut().skip(2).enumerate() {
        let reach = c.pin(*len).saturating_sub(1).saturating_mul(strides[axis]).saturating_add(window[axis]);
        *len = reach.saturating_sub(pads[axis] + pads[rank + axis]).into();
    }
    Ok(shape)
}

fn power(c: &Call, x: Value, exponent: f64) -> Result<Value> {
    c.b().with_number(x, Binary::Pow, exponent)
}

/// The p-norm over whatever `sums` adds up. As in PyTorch, a norm of zero has a gradient of zero.
fn norm_of(c: &Call, sums: fn(&Call, Value) -> Result<Value>) -> Result<Value> {
    let p = c.int("p", 2) as f64;
    ensure!(p > 0.0, Data, "its p, {p}, must be positive");
    let sums = sums(c, power(c, c.op(Unary::Abs, &[c.x()?])?, p)?)?;
    let is_zero = c.equal(sums, 0.0)?;
    c.select(is_zero, 0.0, power(c, c.select(is_zero, 1.0, sums)?, 1.0 / p)?)
}

fn image_sums(c: &Call, x: Value) -> Result<Value> {
    let axes = Vec::from_iter(2..c.rank(x));
    c.b().reduce(Reduction::Sum, x, &axes, true)
}

/// An `AveragePool` with this node's window, times the number of its taps.
fn window_sums(c: &Call, x: Value) -> Result<Value> {
    let mut pool = Node { operator: "AveragePool".to_owned(), ..c.node.clone() };
    pool.attributes.push(Attribute::of_int("count_include_pad", 1));
    let mut means = c.import_as(&pool, x)?;

    let rank = c.rank(x) - 2;
    let window = entries(c, "kernel_shape", rank, 1)?;
    if c.flag("ceil_mode", false) && c.text("auto_pad", "NOTSET") == "NOTSET" {
        // A last window that overhangs may have been divided by fewer taps. As padding, the overhang counts.
        let strides = entries(c, "strides", rank, 1)?;
        let dilations = entries(c, "dilations", rank, 1)?;
        let mut pads = entries(c, "pads", 2 * rank, 0)?;
        for axis in 0..rank {
            let [len, windows] = [x, means].map(|image| c.pin(c.shape(image)[2 + axis]));
            let reach = windows.saturating_sub(1) * strides[axis] + (window[axis] - 1) * dilations[axis] + 1;
            pads[rank + axis] = reach.saturating_sub(pads[axis] + len);
        }
        pool.attributes.retain(|attribute| !["ceil_mode", "pads"].contains(&&*attribute.name));
        pool.attributes.push(Attribute::of_ints("pads", pads));
        means = c.import_as(&pool, x)?;
    }
    c.mul(means, window.iter().product::<usize>() as f64)
}

fn local_response(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let channels = c.pin(c.shape(x)[position(1, c.rank(x))?]);
    let size = c.int("size", 0);
    ensure!((1..1 << 12).contains(&size), Data, "its size, {size}, must be from 1 to 4095");
    let size = size as usize;

    let squares = with_zeros(c, c.mul(x, x)?, 1, (size - 1) / 2, channels + size - 1)?;
    let mut sums = c.narrow(squares, 1, 0, channels)?;
    for offset in 1..size {
        sums = c.add(sums, c.narrow(squares, 1, offset, channels)?)?;
    }
    let base = c.add(c.mul(sums, c.float("alpha", 1e-4) / size as f64)?, c.float("bias", 1.0))?;
    c.mul(x, power(c, base, -c.float("beta", 0.75))?)
}

/// Its means are those of `ReduceMean`, which takes in all shards where the batch is among the axes.
fn standardize(c: &Call) -> Result<Value> {
    const EPSILON: f64 = 1e-9;
    let axes = positions(&c.ints("axes").unwrap_or(vec![0, 2, 3]), c.rank(c.x()?))?;
    let mean = Node::new("ReduceMean", Vec::new(), c.node.outputs.clone(), vec![Attribute::of_ints("axes", axes)]);
    let centred = c.sub(c.x()?, c.import_as(&mean, c.x()?)?)?;
    let variance = c.import_as(&mean, c.mul(centred, centred)?)?;
    let is_zero = c.equal(variance, 0.0)?;
    let deviation = c.op(Unary::Sqrt, &[c.select(is_zero, 1.0, variance)?])?;
    c.div(centred, c.add(deviation, EPSILON)?)
}

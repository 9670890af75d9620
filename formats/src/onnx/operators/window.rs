//! Convolution, pooling and resizing. ONNX's images are channels-first, and the core's channels-last.

mod resize;
mod sampling;

use polyreme_core::ir::{Dim, Value};
use polyreme_core::ops::{AvgPool, Conv, ConvInputGrad, MaxPool, Reduction, Window, WindowAxis};
use polyreme_core::{DType, Result, ensure};

use super::{Call, Operator, one, several};
use crate::onnx::call::counts;

macro_rules! sliding {
    ($more:literal) => {
        concat!("auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER kernel_shape strides dilations pads ", $more)
    };
}

pub(super) const ALL: &[Operator] = &[
    one("Conv", sliding!("group"), conv).weights(&[1, 2]),
    one("ConvTranspose", sliding!("group output_padding output_shape"), conv_transpose).weights(&[1, 2]),
    several("MaxPool", sliding!("ceil_mode storage_order"), max_pool),
    one("AveragePool", sliding!("ceil_mode count_include_pad"), average_pool),
    one("GlobalAveragePool", "", |c| {
        let x = c.x()?;
        let axes = Vec::from_iter(2..c.rank(c.x()?));
        c.b().mean(x, &axes, true)
    }),
    one("GlobalMaxPool", "", |c| {
        let x = c.x()?;
        let axes = Vec::from_iter(2..c.rank(c.x()?));
        c.b().reduce(Reduction::Max, x, &axes, true)
    }),
    resize::RESIZE,
    resize::UPSAMPLE,
];

/// The sizes of the spatial axes of the first input.
fn spatial(c: &Call) -> Result<Vec<usize>> {
    let sizes = c.shape(c.x()?);
    ensure!(
        (3..=5).contains(&sizes.len()),
        Data,
        "its input, of shape {sizes:?}, needs a batch, channels and 1 to 3 more axes"
    );
    Ok(sizes[2..].iter().map(|&dim| c.pin(dim)).collect())
}

/// An attribute with `len` entries.
fn entries(c: &Call, name: &str, len: usize, default: usize) -> Result<Vec<usize>> {
    let numbers = c
        .ints(name)
        .filter(|numbers| !numbers.is_empty())
        .map_or(Ok(vec![default; len]), |numbers| counts(&numbers))?;
    let sane = numbers.len() == len && numbers.iter().all(|number| (default..1 << 20).contains(number));
    ensure!(sane, Data, "its {name}, {numbers:?}, must be {len} numbers from {default} to a million");
    Ok(numbers)
}

/// The window that the attributes give. `total` says how much padding an axis needs when that is automatic.
fn window(c: &Call, taps: &[usize], total: impl Fn(usize, WindowAxis) -> Option<usize>) -> Result<Window> {
    let rank = spatial(c)?.len();
    ensure!(
        taps.len() == rank && taps.iter().all(|size| (1..1 << 20).contains(size)),
        Data,
        "its window, {taps:?}, does not fit {rank} spatial axes"
    );
    let strides = entries(c, "strides", rank, 1)?;
    let dilations = entries(c, "dilations", rank, 1)?;
    let pads = entries(c, "pads", 2 * rank, 0)?;
    let axis = |index: usize| {
        let axis = WindowAxis {
            size: taps[index],
            stride: strides[index],
            dilation: dilations[index],
            padding: [pads[index], pads[rank + index]],
        };
        let before = |total: usize| if c.text("auto_pad", "") == "SAME_UPPER" { total / 2 } else { total.div_ceil(2) };
        total(index, axis).map_or(axis, |total| WindowAxis { padding: [before(total), total - before(total)], ..axis })
    };
    Ok(Window {
        axes: (0..rank).map(axis).collect(),
        ceil: c.flag("ceil_mode", false) && c.text("auto_pad", "NOTSET") == "NOTSET",
    })
}

fn is_same(c: &Call) -> bool {
    c.text("auto_pad", "").starts_with("SAME")
}

fn forward_window(c: &Call, taps: &[usize]) -> Result<Window> {
    let sizes = spatial(c)?;
    let reach =
        |size: usize, axis: WindowAxis| size.div_ceil(axis.stride).saturating_sub(1) * axis.stride + axis.span();
    window(c, taps, |index, axis| is_same(c).then(|| reach(sizes[index], axis).saturating_sub(sizes[index])))
}

fn pool_window(c: &Call) -> Result<Window> {
    forward_window(c, &counts(&c.ints("kernel_shape").unwrap_or_default())?)
}

fn channels_last(c: &Call, x: Value) -> Result<Value> {
    c.move_axis(x, 1, usize::MAX)
}

fn channels_first(c: &Call, x: Value) -> Result<Value> {
    c.move_axis(x, c.rank(x) - 1, 1)
}

fn groups(c: &Call) -> Result<usize> {
    Ok(counts(&[c.int("group", 1)])?[0])
}

fn conv(c: &Call) -> Result<Value> {
    let op = Conv { window: forward_window(c, c.sizes(c.input(1)?).get(2..).unwrap_or_default())?, groups: groups(c)? };
    let inputs: Vec<Value> = [channels_last(c, c.x()?)?, c.input(1)?].into_iter().chain(c.optional(2)).collect();
    channels_first(c, c.op(op, &inputs)?)
}

fn conv_transpose(c: &Call) -> Result<Value> {
    let sizes = spatial(c)?;
    let weights = c.sizes(c.input(1)?);
    let groups = groups(c)?;
    let extra = entries(c, "output_padding", sizes.len(), 0)?;
    let asked = c.ints("output_shape").map(|_| entries(c, "output_shape", sizes.len(), 1)).transpose()?;
    let full = |index: usize, axis: WindowAxis| {
        sizes[index].saturating_sub(1).saturating_mul(axis.stride).saturating_add(axis.span() + extra[index])
    };
    let wanted = |index: usize, axis: WindowAxis| {
        asked.as_ref().map(|asked| asked[index]).or(is_same(c).then(|| sizes[index].saturating_mul(axis.stride)))
    };
    let window = window(c, weights.get(2..).unwrap_or_default(), |index, axis| {
        Some(full(index, axis).saturating_sub(wanted(index, axis)?))
    })?;
    let size = |(index, &axis): (usize, &WindowAxis)| {
        wanted(index, axis).unwrap_or(full(index, axis).saturating_sub(axis.padding[0] + axis.padding[1]))
    };
    let mut image = vec![c.shape(c.x()?)[0]];
    image.extend(window.axes.iter().enumerate().map(size).map(Dim::Fixed));
    image.push(weights[1].saturating_mul(groups).into());
    polyreme_core::ir::Type::new(DType::U8, &image[..]).check_size()?;
    let y = c.op(
        ConvInputGrad { conv: Conv { window, groups }, image: image[..].into() },
        &[channels_last(c, c.x()?)?, c.input(1)?],
    )?;
    channels_first(c, c.optional(2).map_or(Ok(y), |bias| c.add(y, bias))?)
}

fn average_pool(c: &Call) -> Result<Value> {
    let x = channels_last(c, c.x()?)?;
    let mut op = AvgPool { window: pool_window(c)?, count_padding: c.flag("count_include_pad", false) };
    if op.window.ceil && c.ints("pads").is_none() {
        // With no pads, ONNX's cases take a last window's overhang for the padding. PyTorch never counts the overhang,
        // and always writes pads.
        let sizes = spatial(c)?;
        let pooled = c.shape(c.op(op.clone(), &[x])?);
        for (index, axis) in op.window.axes.iter_mut().enumerate() {
            axis.padding[1] =
                (pooled[index + 1].size().saturating_sub(1) * axis.stride + axis.span()).saturating_sub(sizes[index]);
        }
    }
    channels_first(c, c.op(op, &[x])?)
}

fn max_pool(c: &Call) -> Result<Vec<Value>> {
    let window = pool_window(c)?;
    let dtype = c.dtype(c.x()?);
    let x = channels_last(c, c.cast(c.x()?, if dtype.is_float() { dtype } else { DType::F64 })?)?;
    let pooled = c.b().apply_all(MaxPool { window: window.clone() }, &[x])?;
    let mut outputs = vec![c.cast(channels_first(c, pooled[0])?, dtype)?];
    if c.wants(1) {
        outputs.push(winners(c, &window, c.cast(channels_first(c, pooled[1])?, DType::I64)?)?);
    }
    Ok(outputs)
}

/// The position in the whole input of each tap that has won.
fn winners(c: &Call, window: &Window, mut taps: Value) -> Result<Value> {
    let sizes = c.shape(c.x()?);
    let pooled = c.shape(taps);
    let extent = |dims: &[Dim]| c.scalar_of(Dim::product(dims));
    let index = |axis: usize| c.along(c.iota(pooled[axis])?, axis, sizes.len());
    let mut flat = c.mul(c.add(c.mul(index(0)?, extent(&sizes[1..2])?)?, index(1)?)?, extent(&sizes[2..])?)?;
    for (axis, own) in (2..sizes.len()).zip(&window.axes).rev() {
        let outer = c.div(taps, own.size as f64)?;
        let tap = c.sub(taps, c.mul(outer, own.size as f64)?)?;
        let start = c.sub(c.mul(index(axis)?, own.stride as f64)?, own.padding[0] as f64)?;
        let faster = if c.flag("storage_order", false) { &sizes[2..axis] } else { &sizes[axis + 1..] };
        flat = c.add(flat, c.mul(c.add(start, c.mul(tap, own.dilation as f64)?)?, extent(faster)?)?)?;
        taps = outer;
    }
    Ok(flat)
}

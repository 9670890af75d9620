//! Reading images at positions that are computed: `GridSample`, and the grids of `AffineGrid`.

use polyreme_core::ir::{Dim, Value};
use polyreme_core::ops::{Binary, MatMul, Unary};
use polyreme_core::{DType, Result, ensure};

use super::sequence::{stack, unstack};
use super::{Call, Operator, one};
use crate::onnx::call::ONE;

const SAMPLING: &str = "align_corners mode=linear|bilinear|nearest|cubic|bicubic padding_mode=zeros|border|reflection";

pub(super) const ALL: &[Operator] =
    &[one("GridSample", SAMPLING, grid_sample), one("AffineGrid", "align_corners", affine_grid).differentiable(1)];

/// The parameter of Keys' cubic convolution, as ONNX and PyTorch have it.
const CUBIC: f64 = -0.75;

/// For each point of the grid, one pixel that it reads.
#[derive(Clone, Copy)]
struct Tap {
    position: Value,
    weight: Value,
}

fn grid_sample(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let shape = c.shape(x);
    let rank = shape.len();
    let grid = c.cast(c.input(1)?, c.wide_float(c.input(1)?))?;
    let points = c.shape(grid);
    let fits = (3..=5).contains(&rank) && points.len() == rank && points[rank - 1] == Dim::Fixed(rank - 2);
    ensure!(fits && points[0] == shape[0], Data, "a grid of shape {points:?} does not fit images of shape {shape:?}");

    // Taps start at the first pixel of each image, and fan out axis by axis. A point has its coordinates in reverse.
    let dtype = c.dtype(grid);
    let whole = c.b().scalar(dtype, 1.0);
    let mut taps = vec![Tap { position: c.along(c.iota(shape[0])?, 0, rank - 1)?, weight: whole }];
    for (&len, coordinate) in shape[2..].iter().zip(unstack(c, grid, rank - 1)?.into_iter().rev()) {
        let len = c.pin(len) as f64;
        taps = fan_out(c, &taps, &taps_along(c, coordinate, len)?, len)?;
    }

    let is_nearest = c.text("mode", "linear") == "nearest";
    let working = if c.dtype(x).is_float() || is_nearest { c.dtype(x) } else { DType::F64 };
    let pixels = c.move_axis(c.cast(x, working)?, 1, rank)?;
    let pixels = c.reshape(pixels, &[shape[0].times(Dim::product(&shape[2..])), shape[1]])?;
    let mut sum = None;
    for tap in taps {
        let weight = c.reshape(c.cast(tap.weight, working)?, &[&c.shape(tap.weight)[..], &[ONE]].concat())?;
        let term = c.mul(c.gather(pixels, 0, tap.position)?, weight)?;
        sum = Some(sum.map_or(Ok(term), |sum| c.add(sum, term))?);
    }
    c.cast(c.move_axis(sum.expect("each axis has a tap"), rank - 1, 1)?, c.dtype(x))
}

/// Each tap of the axes so far, with each of the next axis, which has `len` pixels.
fn fan_out(c: &Call, outer: &[Tap], inner: &[Tap], len: f64) -> Result<Vec<Tap>> {
    let mut taps = Vec::new();
    for outer in outer {
        let start = c.mul(outer.position, len)?;
        for inner in inner {
            taps.push(Tap { position: c.add(start, inner.position)?, weight: c.mul(outer.weight, inner.weight)? });
        }
    }
    Ok(taps)
}

/// The pixels of one axis that a coordinate between -1 and 1 reads.
fn taps_along(c: &Call, coordinate: Value, len: f64) -> Result<Vec<Tap>> {
    let span = if c.flag("align_corners", false) { len - 1.0 } else { len };
    let at = c.mul(c.sub(c.mul(c.add(coordinate, 1.0)?, span)?, span + 1.0 - len)?, 0.5)?;
    let tap = |pixel: Value, weight: Value| padded(c, Tap { position: c.cast(pixel, DType::I64)?, weight }, len);
    let mode = c.text("mode", "linear");
    if mode == "nearest" {
        let dtype = c.dtype(at);
        let whole = c.b().scalar(dtype, 1.0);
        return Ok(vec![tap(c.op(Unary::Round, &[at])?, whole)?]);
    }

    let below = c.op(Unary::Floor, &[at])?;
    let past = c.sub(at, below)?;
    let short = c.sub(1.0, past)?;
    if mode.ends_with("linear") {
        return Ok(vec![tap(below, short)?, tap(c.add(below, 1.0)?, past)?]);
    }
    let near =
        |distance| c.add(c.mul(c.sub(c.mul(distance, CUBIC + 2.0)?, CUBIC + 3.0)?, c.mul(distance, distance)?)?, 1.0);
    // At a distance of 1 + `beyond`, which is 2 - `within`.
    let far = |beyond, within| c.mul(c.mul(beyond, CUBIC)?, c.mul(within, within)?);
    Ok(vec![
        tap(c.sub(below, 1.0)?, far(past, short)?)?,
        tap(below, near(past)?)?,
        tap(c.add(below, 1.0)?, near(short)?)?,
        tap(c.add(below, 2.0)?, far(short, past)?)?,
    ])
}

/// A tap that may lie outside an axis of `len`, as one inside.
fn padded(c: &Call, tap: Tap, len: f64) -> Result<Tap> {
    let Tap { position, weight } = tap;
    let smaller = |one, other| c.op(Binary::Min, &[one, other]);
    let clamped = c.select(c.less(position, 0.0)?, 0.0, c.select(c.less(position, len)?, position, len - 1.0)?)?;
    Ok(match c.text("padding_mode", "zeros") {
        "zeros" => Tap { position: clamped, weight: c.select(c.equal(clamped, position)?, weight, 0.0)? },
        "border" => Tap { position: clamped, weight },
        _ => {
            // The mirrors stand at the centres of the outer pixels, or at their edges, which shows those twice.
            let twice = if c.flag("align_corners", false) { 0.0 } else { 1.0 };
            let period = (2.0 * (len - 1.0 + twice)).max(1.0);
            let phase = c.rem(c.add(c.rem(position, period)?, period)?, period)?;
            Tap { position: smaller(phase, c.sub(period - twice, phase)?)?, weight }
        }
    })
}

fn affine_grid(c: &Call) -> Result<Value> {
    let matrices = c.x()?;
    let [batch, axes, columns] = c.exactly(matrices)?;
    let image = c.dims(&c.size_list(1)?)?;
    let sizes = image.get(2..).unwrap_or_default();
    ensure!(
        !sizes.is_empty() && axes == sizes.len().into() && columns == axes.plus(1),
        Data,
        "matrices of shape {:?} do not fit images of shape {image:?}",
        c.shape(matrices)
    );

    let dtype = c.wide_float(matrices);
    let mut coordinates = Vec::new();
    for (axis, &len) in sizes.iter().enumerate().rev() {
        let len = c.pin(len);
        let span = if c.flag("align_corners", false) { len as f64 - 1.0 } else { len as f64 };
        let centre = |pixel: usize| if span == 0.0 { -1.0 } else { (2.0 * pixel as f64 + 1.0 - len as f64) / span };
        let line = c.along(c.cast(c.table(len, centre)?, dtype)?, axis, sizes.len())?;
        coordinates.push(c.b().broadcast(line, sizes)?);
    }
    coordinates.push(c.b().fill(dtype, sizes, 1.0)?);
    let points = c.reshape(stack(c, &coordinates, 0)?, &[columns, Dim::product(sizes)])?;

    let rows = c.reshape(c.cast(matrices, dtype)?, &[batch.times(axes), columns])?;
    let moved = c.reshape(c.op(MatMul::default(), &[rows, points])?, &[&[batch, axes], sizes].concat())?;
    c.cast(c.move_axis(moved, 1, image.len())?, c.dtype(matrices))
}

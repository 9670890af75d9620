//! `Resize` and `Upsample`, an axis at a time: each new position picks its neighbours, and sums them by constant weights.

use polyreme_core::ir::{Dim, Size, Value};
use polyreme_core::ops::{Reduction, Unary};
use polyreme_core::{DType, Result, ensure};

use super::sampling::{Coordinates, Filter, Interpolation, Sampling, Scale, Tap};
use crate::onnx::call::{Call, ONE, counts, positions, size};
use crate::onnx::operators::{Operator, one};

const ATTRIBUTES: &str = "mode=nearest|linear|cubic \
    coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|tf_half_pixel_for_nn|\
    align_corners|asymmetric|tf_crop_and_resize \
    nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil \
    keep_aspect_ratio_policy=stretch|not_larger|not_smaller \
    antialias axes cubic_coeff_a exclude_outside extrapolation_value";

pub(super) const RESIZE: Operator = one("Resize", ATTRIBUTES, resize).differentiable(1).since(10);

pub(super) const UPSAMPLE: Operator = one("Upsample", "mode=nearest|linear scales", resize).differentiable(1).since(7);

/// The most neighbours of all positions of one axis.
const MAX_TAPS: usize = 1 << 24;

/// What the node asks of one axis.
#[derive(Clone, Copy)]
enum Target {
    Factor(f32),
    Size(Size),
    /// The scale that all axes share in order to keep their proportions.
    Shared(Scale),
}

/// Before opset 11, there were only scales, and one way to place and to round positions.
fn is_old_form(c: &Call) -> bool {
    c.opset < 11 || c.node.operator == "Upsample"
}

fn resize(c: &Call) -> Result<Value> {
    let mut x = c.x()?;
    let dtype = c.dtype(x);
    let interpolation = interpolation(c);

    for (axis, sampling) in samplings(c)? {
        ensure!(sampling.old > 0 || sampling.new == 0, Data, "its axis {axis} is empty, and so cannot grow");
        x = match interpolation {
            _ if sampling.new == 0 => c.narrow(x, axis, 0, 0)?,
            Some(interpolation) => interpolate(c, x, axis, &sampling, interpolation)?,
            None => pick_nearest(c, x, axis, &sampling)?,
        };
        if let Coordinates::Crop { .. } = sampling.coordinates {
            let inside = c.table(sampling.new, |at| sampling.is_inside(sampling.position(at)))?;
            x = c.select(c.along(inside, axis, c.rank(x))?, x, c.float("extrapolation_value", 0.0))?;
        }
    }

    if c.dtype(x).is_float() && !dtype.is_float() {
        x = c.op(Unary::Round, &[x])?;
    }
    // The cast saturates, where a cubic overshoots the range of an integer.
    c.cast(x, dtype)
}

/// How neighbours are averaged, unless the nearest is taken.
fn interpolation(c: &Call) -> Option<Interpolation> {
    let filter = match c.text("mode", "nearest") {
        "linear" => Filter::Linear,
        "cubic" => Filter::Cubic(c.float("cubic_coeff_a", -0.75)),
        _ => return None,
    };
    Some(Interpolation {
        filter,
        antialias: c.flag("antialias", false),
        exclude_outside: c.flag("exclude_outside", false),
    })
}

/// The axes that change. The others are not pinned, so they may stay free.
fn samplings(c: &Call) -> Result<Vec<(usize, Sampling)>> {
    let shape = c.shape(c.x()?);
    let axes = match c.ints("axes") {
        Some(axes) => positions(&axes, shape.len())?,
        None => (0..shape.len()).collect(),
    };
    let dims: Vec<Dim> = axes.iter().map(|&axis| shape[axis]).collect();
    let targets = targets(c, &dims)?;
    let coordinates = coordinates(c, axes.len())?;

    let mut samplings = Vec::new();
    for ((axis, target), coordinates) in axes.into_iter().zip(targets).zip(coordinates) {
        let keeps_size = match target {
            Target::Factor(factor) => factor == 1.0,
            Target::Size(new) => new == size(shape[axis]) || is_baked_batch(c, axis, new)?,
            Target::Shared(scale) => scale.number() == 1.0,
        };
        let is_cropped = matches!(coordinates, Coordinates::Crop { start, end } if start != 0.0 || end != 1.0);
        if keeps_size && !is_cropped {
            continue;
        }

        let old = c.pin(shape[axis]);
        let (scale, new) = match target {
            Target::Factor(factor) => (Scale::Factor(factor), Scale::Factor(factor).apply(old) as usize),
            Target::Size(new) => {
                let new = pinned(c, new)?;
                (Scale::Sizes { new, old }, new)
            }
            Target::Shared(scale) => (scale, scale.apply(old).round() as usize),
        };
        if new != old || scale.number() != 1.0 || is_cropped {
            samplings.push((axis, Sampling { old, new, scale, coordinates }));
        }
    }
    Ok(samplings)
}

/// An export for one batch size has that size among its `sizes`. It does not mean that rows are to be resampled.
fn is_baked_batch(c: &Call, axis: usize, new: Size) -> Result<bool> {
    Ok(axis == 0 && new.number().is_some() && c.batch_axis(c.x()?) == Some(0))
}

fn pinned(c: &Call, size: Size) -> Result<usize> {
    let number = c.b().axes().pin(size);
    Ok(counts(&[number])?[0])
}

/// One for each of the axes that the node names, which now have the sizes `dims`.
fn targets(c: &Call, dims: &[Dim]) -> Result<Vec<Target>> {
    let sizes = if c.optional(3).is_some() { c.size_list(3)? } else { Vec::new() };
    if sizes.is_empty() {
        let factors = factors(c)?;
        ensure!(factors.len() == dims.len(), Data, "it has {} scales for {} axes", factors.len(), dims.len());
        let are_positive = factors.iter().all(|&factor| factor > 0.0 && factor.is_finite());
        ensure!(are_positive, Data, "its scales, {factors:?}, must be positive and finite");
        return Ok(factors.into_iter().map(Target::Factor).collect());
    }

    ensure!(sizes.len() == dims.len(), Data, "it has {} sizes for {} axes", sizes.len(), dims.len());
    let policy = c.text("keep_aspect_ratio_policy", "stretch");
    if policy == "stretch" {
        return Ok(sizes.into_iter().map(Target::Size).collect());
    }

    let mut scales = Vec::new();
    for (&new, &old) in sizes.iter().zip(dims) {
        scales.push(Scale::Sizes { new: pinned(c, new)?, old: c.pin(old) });
    }
    scales.sort_by(|one, other| one.number().total_cmp(&other.number()));
    let shared = if policy == "not_larger" { scales[0] } else { scales[scales.len() - 1] };
    Ok(vec![Target::Shared(shared); dims.len()])
}

fn factors(c: &Call) -> Result<Vec<f32>> {
    if let Some(attribute) = c.node.attribute("scales") {
        return Ok(attribute.floats.clone());
    }
    let given = c.known(c.input(if is_old_form(c) { 1 } else { 2 })?)?;
    Ok(given.iter_f64().map(|factor| factor as f32).collect())
}

/// One for each of the `count` axes that the node names.
fn coordinates(c: &Call, count: usize) -> Result<Vec<Coordinates>> {
    let default = if is_old_form(c) { "asymmetric" } else { "half_pixel" };
    let shared = match c.text("coordinate_transformation_mode", default) {
        "half_pixel_symmetric" => Coordinates::HalfPixelSymmetric,
        "pytorch_half_pixel" => Coordinates::PytorchHalfPixel,
        "tf_half_pixel_for_nn" => Coordinates::HalfPixelForNearest,
        "align_corners" => Coordinates::AlignCorners,
        "asymmetric" => Coordinates::Asymmetric,
        "tf_crop_and_resize" => {
            let region = c.known(c.input(1)?)?.to_f64s();
            ensure!(region.len() == 2 * count, Data, "its roi has {} numbers for {count} axes", region.len());
            let (starts, ends) = region.split_at(count);
            return Ok(starts.iter().zip(ends).map(|(&start, &end)| Coordinates::Crop { start, end }).collect());
        }
        _ => Coordinates::HalfPixel,
    };
    Ok(vec![shared; count])
}

fn pick_nearest(c: &Call, x: Value, axis: usize, sampling: &Sampling) -> Result<Value> {
    let default = match is_old_form(c) {
        true if sampling.scale.number() < 1.0 => "ceil",
        true => "floor",
        false => "round_prefer_floor",
    };
    let round: fn(f64) -> f64 = match c.text("nearest_mode", default) {
        "floor" => f64::floor,
        "ceil" => f64::ceil,
        "round_prefer_ceil" => |position| (position + 0.5).floor(),
        _ => |position| (position - 0.5).ceil(),
    };
    let sources = c.table(sampling.new, |at| sampling.clamp(round(sampling.position(at))))?;
    c.gather(x, axis, sources)
}

/// The result is of `f32` or `f64`, whatever `x` is of, so that it is rounded once after all axes.
fn interpolate(c: &Call, x: Value, axis: usize, sampling: &Sampling, interpolation: Interpolation) -> Result<Value> {
    let reach = sampling.reach(interpolation);
    let width = (reach.end - reach.start) as usize;
    let count = width.saturating_mul(sampling.new);
    ensure!(count <= MAX_TAPS, Data, "its axis {axis} takes {count} neighbours in all, and the limit is {MAX_TAPS}");

    let taps: Vec<Vec<Tap>> = (0..sampling.new).map(|at| sampling.taps(at, interpolation)).collect();
    let tap = |index: usize| taps[index % sampling.new][index / sampling.new];
    let mut grid = vec![width.into(), sampling.new.into()];
    let sources = c.reshape(c.table(count, |index| tap(index).source)?, &grid)?;
    grid.resize(c.rank(x) + 1 - axis, ONE);
    let weights = c.reshape(c.table(count, |index| tap(index).weight)?, &grid)?;

    let dtype = if matches!(c.dtype(x), DType::F32 | DType::Bf16) { DType::F32 } else { DType::F64 };
    let neighbours = c.gather(c.cast(x, dtype)?, axis, sources)?;
    let terms = c.mul(neighbours, c.cast(weights, dtype)?)?;
    c.b().reduce(Reduction::Sum, terms, &[axis], false)
}

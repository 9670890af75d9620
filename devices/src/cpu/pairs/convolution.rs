//! Convolutions of `bf16`, as products with a matrix whose lines are the windows of an image. That is never stored.

use std::arch::x86_64::*;
use std::ops::Range;

use polyreme_core::DType;
use polyreme_core::device::Launch;
use polyreme_core::ops::{Conv, ConvInputGrad, ConvWeightGrad, WindowAxis};

use super::lines::{Lines, Patches, lines_ahead};
use super::matmul::bias;
use super::patch::{SIDE, mask};
use super::{Dense, Elements, Factors, Multiplier, Operand, Sink};
use crate::cpu::isa::prefetch;
use crate::cpu::math::to_bf16;
use crate::cpu::phases::{Geometry, combinations};
use crate::cpu::walk::Walk;
use crate::cpu::{Offer, Request, kernel, rows_per_chunk};

/// A tap along one axis: its place in the weights, and its position in the source for the first window.
#[derive(Clone, Copy)]
struct Tap {
    number: usize,
    offset: isize,
}

/// One axis of a grid of windows.
#[derive(Clone)]
struct Axis {
    /// That of the source.
    size: usize,
    windows: usize,
    stride: usize,
    /// By rising offset.
    taps: Vec<Tap>,
    /// The first position in the target, and the distance to the next.
    target: [usize; 2],
}

impl Axis {
    /// Whether all taps of a window lie on the source.
    #[inline(always)]
    fn holds(&self, corner: isize) -> bool {
        let ends = self.taps.first().zip(self.taps.last());
        ends.is_some_and(|(first, last)| corner + first.offset >= 0 && corner + last.offset < self.size as isize)
    }
}

/// A vector's worth of a window. It begins `skipped` elements into a run of neighbouring pixels.
struct Piece {
    offsets: [isize; 3],
    skipped: usize,
    /// For a window that is all on the source: how far from its corner the piece lies, and which elements it has.
    distance: isize,
    present: u32,
}

/// Windows that all have the same taps. Each is a line of runs, and each run is padded to whole vectors.
struct Grid {
    axes: [Axis; 3],
    images: usize,
    channels: usize,
    pieces: Vec<Piece>,
    /// For each tap: its place in the weights, and that of its first channel in a line.
    taps: Vec<[usize; 2]>,
}

impl Grid {
    fn new(geometry: &Geometry, axes: [Axis; 3], images: usize, channels: usize) -> Self {
        let along = &axes[2].taps;
        let are_neighbours = along.is_sorted_by(|tap, next| tap.offset + 1 == next.offset);
        let run = if are_neighbours { along.len().max(1) } else { 1 };
        let mut pieces = Vec::new();
        let mut taps = Vec::new();
        let mut start = 0;
        for (index, tap) in combinations(axes.each_ref().map(|axis| &axis.taps[..])).enumerate() {
            if index % run == 0 {
                start = pieces.len() * SIDE;
                let offsets = tap.map(|tap| tap.offset);
                let pixels = (0..3).fold(0, |pixels, axis| pixels * axes[axis].size as isize + offsets[axis]);
                for skipped in (0..run * channels).step_by(SIDE) {
                    let distance = pixels * channels as isize + skipped as isize;
                    pieces.push(Piece { offsets, skipped, distance, present: mask(run * channels - skipped) });
                }
            }
            let number = (0..3).fold(0, |number, axis| number * geometry.axes[axis].size + tap[axis].number);
            taps.push([number, start + index % run * channels]);
        }
        Self { axes, images, channels, pieces, taps }
    }

    /// From the image to the output.
    fn forward(geometry: &Geometry, images: usize, channels: usize) -> Self {
        let axes = [0, 1, 2].map(|axis| {
            let WindowAxis { size, stride, dilation, padding } = geometry.axes[axis];
            let tap = |number: usize| Tap { number, offset: (number * dilation) as isize - padding[0] as isize };
            let taps = (0..size).map(tap).collect();
            Axis { size: geometry.image[axis], windows: geometry.output[axis], stride, taps, target: [0, 1] }
        });
        Self::new(geometry, axes, images, channels)
    }

    /// From the output to the image, whose positions meet the same taps if they leave the same remainder by the stride.
    fn backward(geometry: &Geometry, images: usize, channels: usize) -> Vec<Self> {
        let axes = [0, 1, 2].map(|axis| {
            let WindowAxis { size, stride, dilation, padding } = geometry.axes[axis];
            let of_remainder = |remainder: usize| {
                let tap = |number: usize| {
                    let at = (remainder + padding[0]) as isize - (number * dilation) as isize;
                    (at % stride as isize == 0).then_some(Tap { number, offset: at / stride as isize })
                };
                Axis {
                    size: geometry.output[axis],
                    windows: (geometry.image[axis] - remainder).div_ceil(stride),
                    stride: 1,
                    taps: (0..size).rev().filter_map(tap).collect(),
                    target: [remainder, stride],
                }
            };
            Vec::from_iter((0..stride.min(geometry.image[axis])).map(of_remainder))
        });
        let grid = |axes: [&Axis; 3]| Self::new(geometry, axes.map(Axis::clone), images, channels);
        combinations(axes.each_ref().map(Vec::as_slice)).map(grid).collect()
    }

    fn windows(&self) -> usize {
        self.images * self.axes.iter().map(|axis| axis.windows).product::<usize>()
    }

    /// The elements of a line.
    fn len(&self) -> usize {
        self.pieces.len() * SIDE
    }

    /// The pixel of a target of these sizes that each window makes.
    fn pixels(&self, target: [usize; 3]) -> Walk {
        let pixels_from = |axis: usize| target[axis..].iter().product::<usize>();
        let first: usize = (0..3).map(|axis| self.axes[axis].target[0] * pixels_from(axis + 1)).sum();
        let axes =
            (0..3).map(|axis| (self.axes[axis].windows, (self.axes[axis].target[1] * pixels_from(axis + 1)) as isize));
        Walk::new(first as isize, [(self.images, pixels_from(0) as isize)].into_iter().chain(axes))
    }
}

struct Windows<'a> {
    grid: &'a Grid,
    source: &'a [u16],
}

impl Lines for Windows<'_> {
    #[target_feature(enable = "avx512f,avx512bw")]
    unsafe fn read(&self, top: usize, along: Range<usize>, to: Patches) {
        let Grid { ref axes, images, channels, .. } = *self.grid;
        let [deep, high, broad] = axes.each_ref().map(|axis| axis.size as isize);
        let channels = channels as isize;
        let ahead = (lines_ahead(along.len()) * axes[2].stride) as isize * channels;
        let mut position = [0; 3];
        let mut image = top;
        for axis in (0..3).rev() {
            position[axis] = image % axes[axis].windows;
            image /= axes[axis].windows;
        }
        for line in 0..SIDE {
            let corner = [0, 1, 2].map(|axis| (position[axis] * axes[axis].stride) as isize);
            let start = (((image as isize * deep + corner[0]) * high + corner[1]) * broad + corner[2]) * channels;
            let start = self.source.as_ptr().wrapping_offset(start);
            let is_whole = image < images && (0..3).all(|axis| axes[axis].holds(corner[axis]));
            for (patch, piece) in self.grid.pieces[along.clone()].iter().enumerate() {
                let mut present = piece.present;
                if !is_whole {
                    let [d, h, w] = [0, 1, 2].map(|axis| corner[axis] + piece.offsets[axis]);
                    let is_inside = image < images && (0..deep).contains(&d) && (0..high).contains(&h);
                    let up_to = |pixels: isize| mask((pixels * channels - piece.skipped as isize).max(0) as usize);
                    present &= if is_inside { up_to(broad - w) & !up_to(-w) } else { 0 };
                }
                let from = start.wrapping_offset(piece.distance);
                prefetch(from.wrapping_offset(ahead));
                // SAFETY: the mask keeps it on the source, and the caller has room.
                unsafe { to.set(patch, line, _mm512_maskz_loadu_epi16(present, from.cast())) };
            }
            let carries = |&axis: &usize| {
                position[axis] += 1;
                let has_ended = position[axis] == axes[axis].windows;
                position[axis] = if has_ended { 0 } else { position[axis] };
                has_ended
            };
            image += usize::from([2, 1, 0].iter().all(carries));
        }
    }
}

/// The sizes of a convolution's weights.
#[derive(Clone, Copy)]
struct Filters {
    count: usize,
    channels: usize,
    taps: usize,
}

pub(super) fn offer(request: Request) -> Offer {
    let [first, second] = [0, 1].map(|index| request.inputs.get(index).map(|ty| ty.shape.sizes()));
    let first = first?;
    let second = second?;
    let made = request.output_sizes(0);
    let (conv, image, output) = if let Some(ConvWeightGrad { conv, .. }) = request.op.downcast() {
        (conv, &first, &second)
    } else if let Some(ConvInputGrad { conv, .. }) = request.op.downcast() {
        (conv, &made, &first)
    } else {
        (request.op.downcast::<Conv>()?, &first, &made)
    };
    if conv.groups > 1 || request.inputs[0].dtype != DType::Bf16 || image.contains(&0) || output.contains(&0) {
        return None;
    }
    let geometry = Geometry::new(&conv.window, image, output);
    let filters = Filters { count: output[output.len() - 1], channels: image[image.len() - 1], taps: geometry.taps() };
    if request.op.downcast::<ConvInputGrad>().is_some() {
        return sweep(request, Grid::backward(&geometry, image[0], filters.count), filters, geometry.image, true);
    }
    let grid = Grid::forward(&geometry, image[0], filters.channels);
    if request.op.downcast::<Conv>().is_some() {
        sweep(request, vec![grid], filters, geometry.output, false)
    } else {
        weights_gradient(request, grid, filters)
    }
}

/// Copies the weights to a line for each filter, in the order of a window.
unsafe fn arrange_forward(launch: &Launch, weights: Elements, grid: &Grid, filters: Filters, to: usize) {
    let Filters { count, channels, taps } = filters;
    let band = rows_per_chunk(grid.len());
    launch.workers.each(count.div_ceil(band), |part| {
        for filter in part * band..count.min((part + 1) * band) {
            // SAFETY: each filter has its own line of the scratch memory.
            let line = unsafe { launch.scratch::<u16>().write(to + filter * grid.len(), grid.len()) };
            line.fill(0);
            for &[tap, start] in &grid.taps {
                weights.copy_strided(filter * channels * taps + tap, taps, &mut line[start..][..channels]);
            }
        }
    });
}

/// Copies them to a line of channels for each element of a window.
unsafe fn arrange_backward(launch: &Launch, weights: Elements, grid: &Grid, filters: Filters, to: usize) {
    let Filters { count, channels, taps } = filters;
    let all = launch.scratch::<u16>().part(to, grid.len() * channels);
    if grid.len() > grid.taps.len() * count {
        // SAFETY: the caller's promise.
        unsafe { all.write(0, all.len()) }.fill(0);
    }
    let band = rows_per_chunk(channels * taps);
    launch.workers.each(count.div_ceil(band), |part| {
        for filter in part * band..count.min((part + 1) * band) {
            for &[tap, start] in &grid.taps {
                // SAFETY: each tap of each filter has its own line.
                let line = unsafe { all.write((start + filter) * channels, channels) };
                weights.copy_strided(filter * channels * taps + tap, taps, line);
            }
        }
    });
}

/// The forward convolution, or the gradient of its image. The `target` has these spatial sizes.
fn sweep(request: Request, grids: Vec<Grid>, filters: Filters, target: [usize; 3], is_backward: bool) -> Offer {
    let columns = if is_backward { filters.channels } else { filters.count };
    let product = |grid: Grid| {
        let multiplier = Multiplier::new(request.isa, [grid.windows(), columns, grid.len()], 1);
        (multiplier, grid.pixels(target), grid)
    };
    let products = Vec::from_iter(grids.into_iter().map(product));
    let shares = products.iter().map(|(multiplier, ..)| multiplier.scratch()).max()?;
    // With one tap, the weights are in the order of a window as they are.
    let is_arranged = filters.taps == 1;
    let arranged = if is_arranged { 0 } else { products.iter().map(|(.., grid)| grid.len() * columns).max()? };
    let arranged_at = 2 * (shares + columns).next_multiple_of(16);

    let [weights_dtype, result_dtype] = [request.inputs[1].dtype, request.outputs[0].dtype];
    let bias_dtype = request.inputs.get(2).map(|bias| bias.dtype);
    kernel((arranged_at + arranged).next_multiple_of(2) * size_of::<u16>(), move |launch| {
        let scratch = launch.scratch::<f32>();
        let given = Elements::of_input(launch, 1, weights_dtype);
        // SAFETY: the operands have the sizes that it was made for, and the output and scratch are this kernel's. The
        // grids make different pixels.
        unsafe {
            let bias = bias(launch, bias_dtype, scratch.part(shares, columns));
            for (multiplier, pixels, grid) in &products {
                let mut weights = Dense { elements: given, lines: filters.count, len: filters.channels };
                if !is_arranged {
                    let arrange = if is_backward { arrange_backward } else { arrange_forward };
                    arrange(launch, given, grid, filters, arranged_at);
                    let elements = Elements::Narrow(launch.scratch().read(arranged_at, grid.len() * columns));
                    let [lines, len] = if is_backward { [grid.len(), columns] } else { [columns, grid.len()] };
                    weights = Dense { elements, lines, len };
                }
                let mut result = Sink::of_output(launch, result_dtype, 0, columns);
                result.rows = Some(pixels);
                result.bias = bias;
                multiplier.run(launch.workers, scratch, 1, |_, use_them| {
                    use_them(&Factors {
                        left: Operand { lines: &Windows { grid, source: launch.input(0) }, runs_deep: true },
                        right: Operand { lines: &weights, runs_deep: !is_backward },
                        result,
                    })
                });
            }
        }
    })
}

fn weights_gradient(request: Request, grid: Grid, filters: Filters) -> Offer {
    let Filters { count, channels, taps } = filters;
    let [gradient_dtype, result_dtype] = [request.inputs[1].dtype, request.outputs[0].dtype];
    let len = if taps == 1 { channels } else { grid.len() };
    let multiplier = Multiplier::new(request.isa, [count, len, grid.windows()], 1);
    let unarranged = if taps == 1 { 0 } else { count * len };
    kernel((multiplier.scratch() + unarranged) * size_of::<f32>(), move |launch| {
        let sums = launch.scratch::<f32>().part(multiplier.scratch(), unarranged);
        let result = if taps == 1 { Sink::of_output(launch, result_dtype, 0, len) } else { Sink::of_f32(sums, len) };
        let gradient =
            Dense { elements: Elements::of_input(launch, 1, gradient_dtype), lines: grid.windows(), len: count };
        // SAFETY: the operands have the sizes that it was made for, and the output and scratch are this kernel's.
        unsafe {
            multiplier.run(launch.workers, launch.scratch(), 1, |_, use_them| {
                use_them(&Factors {
                    left: Operand { lines: &gradient, runs_deep: false },
                    right: Operand { lines: &Windows { grid: &grid, source: launch.input(0) }, runs_deep: false },
                    result,
                })
            });
        }
        let band = rows_per_chunk(len);
        launch.workers.each((unarranged / len).div_ceil(band), |part| {
            for filter in part * band..count.min((part + 1) * band) {
                // SAFETY: the sums are finished, and each filter has its own weights.
                unsafe {
                    let line = sums.read(filter * len, len);
                    let [first, weights] = [filter * channels * taps, channels * taps];
                    if result_dtype == DType::Bf16 {
                        deal(line, &grid, taps, launch.output(0).write(first, weights), to_bf16);
                    } else {
                        deal(line, &grid, taps, launch.output(0).write(first, weights), |sum| sum);
                    }
                }
            }
        });
    })
}

/// From the order of a window to that of a filter.
fn deal<T>(line: &[f32], grid: &Grid, taps: usize, filter: &mut [T], convert: impl Fn(f32) -> T) {
    for &[tap, start] in &grid.taps {
        for (weight, &sum) in filter[tap..].iter_mut().step_by(taps).zip(&line[start..]) {
            *weight = convert(sum);
        }
    }
}

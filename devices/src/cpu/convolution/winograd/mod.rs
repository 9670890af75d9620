//! Convolutions of 3 by 3 with a quarter of the multiplications, after Winograd, Lavin and Gray.
//!
//! Tiles of 4 by 4 outputs are taken some at a time. Their pixels become values at 36 points, at each of which the
//! convolution is one matrix product, and those products become outputs again. Whether a layer goes this way follows from
//! its channels and the size of its images, never from the batch.

mod transforms;

use std::ops::Range;

use polyreme_core::DType;
use polyreme_core::device::{Buffer, Launch};
use polyreme_core::ops::{Conv, ConvInputGrad, ConvWeightGrad};
use transforms::{Channels, LANES, both_ways, of_image, of_outputs, of_taps, to_outputs, to_taps};

use crate::cpu::gemm::{Gemm, Left, Multiply, ROWS, Target};
use crate::cpu::isa::vectorized;
use crate::cpu::{Isa, Offer, Request, kernel};

const POINTS: usize = 36;

/// With fewer channels or smaller images, the transforms cost what the products save.
const FEWEST_CHANNELS: usize = 32;
const SHORTEST_SIDE: usize = 12;

/// A batch of channels-last images.
#[derive(Clone, Copy)]
struct Images {
    height: usize,
    width: usize,
    channels: usize,
}

/// A convolution from a source to a target.
#[derive(Clone, Copy)]
struct Layer {
    isa: Isa,
    gemm: Gemm<f32>,
    source: Images,
    target: Images,
    /// The zeros above the source, and left of it.
    padding: [usize; 2],
    /// The tiles of the batch, and how many are taken at a time.
    tiles: usize,
    together: usize,
}

/// A matrix for each point. They lie an odd number of cache lines apart, so that a tile's points fall in different sets.
#[derive(Clone, Copy)]
struct Planes<'a> {
    memory: Buffer<'a, f32>,
    rows: usize,
    columns: usize,
    /// The columns of a panel, if the matrices are packed as right operands, and else all.
    panel: usize,
}

impl Planes<'_> {
    fn stride(rows: usize, columns: usize) -> usize {
        (rows * columns).next_multiple_of(2 * LANES) + LANES
    }

    fn len(rows: usize, columns: usize) -> usize {
        POINTS * Self::stride(rows, columns)
    }

    /// Where a vector of a point's matrix lies.
    #[inline(always)]
    fn at(&self, point: usize, row: usize, column: usize) -> *mut f32 {
        let first = column / self.panel * self.panel;
        let width = self.panel.min(self.columns - first);
        let offset = point * Self::stride(self.rows, self.columns) + first * self.rows + row * width + column - first;
        self.memory.as_ptr().wrapping_add(offset)
    }

    /// The same vector of all points, by their row and column in the square.
    #[inline(always)]
    fn points(&self, row: usize, column: usize) -> impl Fn(usize, usize) -> *mut Channels {
        let first = self.at(0, row, column);
        let stride = Self::stride(self.rows, self.columns);
        move |down, across| first.wrapping_add((6 * down + across) * stride).cast()
    }
}

/// Hands out the scratch memory.
struct Scratch<'a>(Buffer<'a, f32>);

impl<'a> Scratch<'a> {
    fn planes(&mut self, rows: usize, columns: usize, panel: usize) -> Planes<'a> {
        let len = Planes::len(rows, columns);
        let memory = self.0.part(0, len);
        self.0 = self.0.part(len, self.0.len() - len);
        Planes { memory, rows, columns, panel }
    }
}

pub(super) fn offer(request: Request) -> Offer {
    let [first, second] = [0, 1].map(|index| request.inputs.get(index).map(|ty| ty.shape.sizes()));
    let (first, second, made) = (first?, second?, request.output_sizes(0));
    let has_bias = request.inputs.len() == 3;
    if let Some(ConvWeightGrad { conv, .. }) = request.op.downcast() {
        let layer = Layer::new(request, conv, [&first, &second], false)?;
        // SAFETY: it was made for these operands.
        return kernel(layer.scratch(), move |launch| unsafe { layer.weights_gradient(launch) });
    }
    let backward = request.op.downcast::<ConvInputGrad>().map(|gradient| &gradient.conv);
    let is_backward = backward.is_some();
    let layer = Layer::new(request, backward.or(request.op.downcast())?, [&first, &made], is_backward)?;
    // SAFETY: likewise.
    kernel(layer.scratch(), move |launch| unsafe { layer.sweep(launch, is_backward, has_bias) })
}

impl Layer {
    fn new(request: Request, conv: &Conv, shapes: [&[usize]; 2], is_backward: bool) -> Option<Self> {
        /// About so many numbers of the tiles at hand stay in the caches. The products need some rows in any case.
        const NUMBERS: usize = 1 << 19;
        const FEWEST_TILES: usize = 11 * ROWS;
        let images = |shape: &[usize]| {
            let &[_, height, width, channels] = shape else { return None };
            let suits =
                channels >= FEWEST_CHANNELS && channels.is_multiple_of(LANES) && height.min(width) >= SHORTEST_SIDE;
            suits.then_some(Images { height, width, channels })
        };
        let source = images(shapes[0])?;
        let target = images(shapes[1])?;
        let gemm = f32::gemm(request.isa);
        let axes = &conv.window.axes;
        let is_plain =
            axes.iter().all(|axis| (axis.size, axis.stride, axis.dilation) == (3, 1, 1) && axis.padding[0] <= 2);
        if !is_plain || conv.groups > 1 || request.inputs[0].dtype != DType::F32 || !gemm.panel().is_multiple_of(LANES)
        {
            return None;
        }
        let padding = [0, 1].map(|axis| if is_backward { 2 - axes[axis].padding[0] } else { axes[axis].padding[0] });
        let tiles = shapes[0][0] * target.height.div_ceil(4) * target.width.div_ceil(4);
        let most = (NUMBERS / POINTS / (source.channels + target.channels)).max(FEWEST_TILES);
        let together = tiles.div_ceil(tiles.div_ceil(most).max(1)).next_multiple_of(ROWS / 2);
        (tiles > 0).then_some(Self { isa: request.isa, gemm, source, target, padding, tiles, together })
    }

    fn scratch(&self) -> usize {
        let [depth, columns] = [self.source.channels, self.target.channels];
        let numbers =
            Planes::len(depth, columns) + Planes::len(self.together, depth) + Planes::len(self.together, columns);
        numbers * size_of::<f32>()
    }

    fn rounds(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.tiles).step_by(self.together).map(|first| first..self.tiles.min(first + self.together))
    }

    /// Has the workers call `body`, which must be `#[inline(always)]`, with each tile's number in the round, and its square
    /// of `images`, which begins so far `before` the tile.
    #[inline(always)]
    fn each_tile(
        &self,
        launch: &Launch,
        round: &Range<usize>,
        images: Images,
        before: [usize; 2],
        body: impl Fn(usize, Square) + Sync,
    ) {
        const TOGETHER: usize = 2;
        let [down, across] = [self.target.height, self.target.width].map(|size| size.div_ceil(4));
        launch.workers.each(round.len().div_ceil(TOGETHER), |part| {
            vectorized!(self.isa, f32, {
                for number in part * TOGETHER..round.len().min((part + 1) * TOGETHER) {
                    let tile = round.start + number;
                    let top = (tile / across % down * 4).wrapping_sub(before[0]);
                    let left = (tile % across * 4).wrapping_sub(before[1]);
                    body(number, Square { images, image: tile / across / down, top, left });
                }
            })
        });
    }

    unsafe fn transform_source(&self, launch: &Launch, round: &Range<usize>, planes: Planes) {
        let source = launch.input::<f32>(0);
        self.each_tile(
            launch,
            round,
            self.source,
            self.padding,
            #[inline(always)]
            |tile, square| {
                for channel in (0..self.source.channels).step_by(LANES) {
                    let points = planes.points(tile, channel);
                    // SAFETY: each tile has its own row of the planes.
                    let write = |row, column, value| unsafe { points(row, column).write(value) };
                    both_ways(of_image, square.reader(source, channel), write);
                }
            },
        );
    }

    /// The backward pass takes the taps in reverse, and filters for channels.
    unsafe fn transform_weights(&self, launch: &Launch, is_backward: bool, planes: Planes) {
        const TOGETHER: usize = 16;
        let weights = launch.input::<f32>(1);
        let Planes { rows, columns, .. } = planes;
        let [down, across] = if is_backward { [9 * columns, 9] } else { [9, 9 * rows] };
        launch.workers.each(columns / LANES * (rows / TOGETHER), |part| {
            let column = part % (columns / LANES) * LANES;
            let top = part / (columns / LANES) * TOGETHER;
            vectorized!(self.isa, f32, {
                for row in top..top + TOGETHER {
                    let mut taps = [Channels::ZERO; 9];
                    for lane in 0..LANES {
                        let own = &weights[row * down + (column + lane) * across..][..9];
                        taps.iter_mut().zip(own).for_each(|(tap, &weight)| tap.0[lane] = weight);
                    }
                    if is_backward {
                        taps.reverse();
                    }
                    let points = planes.points(row, column);
                    // SAFETY: each part has its own block of the planes.
                    let write = |row, column, value| unsafe { points(row, column).write(value) };
                    both_ways(of_taps, |row, column| taps[3 * row + column], write);
                }
            })
        });
    }

    /// At each point, multiplies `left` by the first rows of `right`, a panel in each part.
    unsafe fn multiply(
        &self,
        launch: &Launch,
        left: impl Fn(usize) -> Left<f32> + Sync,
        right: Planes,
        result: Planes,
        adds: bool,
    ) {
        let band = right.panel.max(64);
        let bands = right.columns.div_ceil(band);
        launch.workers.each(POINTS * bands, |part| {
            let point = part / bands;
            for first in (part % bands * band..right.columns.min((part % bands + 1) * band)).step_by(right.panel) {
                let columns = right.panel.min(right.columns - first);
                let target = Target { start: result.at(point, 0, first), columns, across: result.columns, adds };
                // SAFETY: the caller's promise, and each part has its own columns of one plane.
                unsafe { self.gemm.multiply_rows(left(point), right.at(point, 0, first), right.rows, target) };
            }
        });
    }

    /// The forward convolution, or the gradient of its image.
    unsafe fn sweep(&self, launch: &Launch, is_backward: bool, has_bias: bool) {
        let [depth, columns] = [self.source.channels, self.target.channels];
        let mut scratch = Scratch(launch.scratch());
        let weights = scratch.planes(depth, columns, self.gemm.panel());
        let pixels = scratch.planes(self.together, depth, depth);
        let products = scratch.planes(self.together, columns, columns);
        let bias = has_bias.then(|| launch.input::<f32>(2));
        // SAFETY: the caller's promise. Each step has ended before the next reads what it has written.
        unsafe {
            self.transform_weights(launch, is_backward, weights);
            for round in self.rounds() {
                self.transform_source(launch, &round, pixels);
                let left =
                    |point| Left { start: pixels.at(point, 0, 0), rows: round.len(), depth, across: depth, step: 1 };
                self.multiply(launch, left, weights, products, false);
                self.each_tile(
                    launch,
                    &round,
                    self.target,
                    [0, 0],
                    #[inline(always)]
                    |tile, square| {
                        let target = launch.output::<f32>(0);
                        for channel in (0..columns).step_by(LANES) {
                            let bias = bias.map_or(Channels::ZERO, |bias| vector(bias, channel));
                            let points = products.points(tile, channel);
                            let write = |row, column, value: Channels| {
                                if let Some(pixel) = square.pixel(row, column) {
                                    target.write(pixel + channel, LANES).copy_from_slice(&(value + bias).0);
                                }
                            };
                            both_ways(to_outputs, |row, column| points(row, column).read(), write);
                        }
                    },
                );
            }
        }
    }

    unsafe fn weights_gradient(&self, launch: &Launch) {
        let [channels, filters] = [self.source.channels, self.target.channels];
        let mut scratch = Scratch(launch.scratch());
        let sums = scratch.planes(channels, filters, filters);
        let pixels = scratch.planes(self.together, channels, channels);
        let gradients = scratch.planes(self.together, filters, self.gemm.panel());
        let gradient = launch.input::<f32>(1);
        // SAFETY: the caller's promise. Each step has ended before the next reads what it has written.
        unsafe {
            for round in self.rounds() {
                self.transform_source(launch, &round, pixels);
                self.each_tile(
                    launch,
                    &round,
                    self.target,
                    [0, 0],
                    #[inline(always)]
                    |tile, square| {
                        for filter in (0..filters).step_by(LANES) {
                            let points = gradients.points(tile, filter);
                            let write = |row, column, value| points(row, column).write(value);
                            both_ways(of_outputs, square.reader(gradient, filter), write);
                        }
                    },
                );
                let left = |point| Left {
                    start: pixels.at(point, 0, 0),
                    rows: channels,
                    depth: round.len(),
                    across: 1,
                    step: channels,
                };
                self.multiply(launch, left, gradients, sums, round.start > 0);
            }
            self.write_taps(launch, sums);
        }
    }

    unsafe fn write_taps(&self, launch: &Launch, sums: Planes) {
        const TOGETHER: usize = 16;
        let Planes { rows: channels, columns: filters, .. } = sums;
        launch.workers.each(filters / LANES * (channels / TOGETHER), |part| {
            let filter = part % (filters / LANES) * LANES;
            let first = part / (filters / LANES) * TOGETHER;
            vectorized!(self.isa, f32, {
                for channel in first..first + TOGETHER {
                    let points = sums.points(channel, filter);
                    let mut taps = [Channels::ZERO; 9];
                    // SAFETY: the sums are finished, and each part has its own block of the weights.
                    unsafe {
                        both_ways(
                            to_taps,
                            |row, column| points(row, column).read(),
                            |row, column, tap| taps[3 * row + column] = tap,
                        );
                        for lane in 0..LANES {
                            let own = launch.output::<f32>(0).write(((filter + lane) * channels + channel) * 9, 9);
                            own.iter_mut().zip(&taps).for_each(|(weight, tap)| *weight = tap.0[lane]);
                        }
                    }
                }
            })
        });
    }
}

#[inline(always)]
fn vector(numbers: &[f32], first: usize) -> Channels {
    Channels(*numbers[first..].first_chunk().expect("channels come in whole vectors"))
}

/// Some pixels of an image, which may reach past its edges.
#[derive(Clone, Copy)]
struct Square {
    images: Images,
    image: usize,
    /// They wrap around above the image, and left of it.
    top: usize,
    left: usize,
}

impl Square {
    /// The position of a pixel's first channel, if it is on the image.
    #[inline(always)]
    fn pixel(&self, row: usize, column: usize) -> Option<usize> {
        let Images { height, width, channels } = self.images;
        let row = self.top.wrapping_add(row);
        let column = self.left.wrapping_add(column);
        (row < height && column < width).then(|| ((self.image * height + row) * width + column) * channels)
    }

    #[inline(always)]
    fn reader(self, numbers: &[f32], channel: usize) -> impl Fn(usize, usize) -> Channels {
        #[inline(always)]
        move |row, column| self.pixel(row, column).map_or(Channels::ZERO, |pixel| vector(numbers, pixel + channel))
    }
}

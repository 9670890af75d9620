//! Convolutions of 3 by 3 with a quarter of the multiplications, after Winograd, Lavin and Gray.
//!
//! Each part takes some tiles of 4 by 4 outputs. Their pixels become values at 36 points, at each of which the convolution
//! is one matrix product, and those products become outputs again. Whether a layer goes this way follows from its channels
//! and the size of its images, never from the batch.

mod gradient;
mod planes;
mod sweep;
mod transforms;

use std::ops::Range;

use planes::{Images, Planes, Square};
use polyreme_core::DType;
use polyreme_core::ops::{Conv, ConvInputGrad, ConvWeightGrad};
use transforms::{Channels, LANES, ToPoints, both_ways};

use crate::cpu::gemm::{Gemm, Multiply};
use crate::cpu::isa::prefetch;
use crate::cpu::{Isa, Offer, Request};

/// The filters that are multiplied at a time.
const BAND: usize = 64;

/// More channels leave a part no room for enough tiles.
const MOST_CHANNELS: usize = 512;

/// A convolution from a source to a target.
#[derive(Clone, Copy)]
struct Layer {
    isa: Isa,
    gemm: Gemm<f32>,
    source: Images,
    target: Images,
    /// The zeros above the source, and left of it.
    padding: [usize; 2],
    /// Those of the batch.
    tiles: usize,
}

pub(super) fn offer(request: Request) -> Offer {
    let [first, second] = [0, 1].map(|index| request.inputs.get(index).map(|ty| ty.shape.sizes()));
    let first = first?;
    let second = second?;
    let made = request.output_sizes(0);
    if let Some(ConvWeightGrad { conv, .. }) = request.op.downcast() {
        return gradient::offer(Layer::new(request, conv, [&first, &second], false)?);
    }
    let backward = request.op.downcast::<ConvInputGrad>().map(|gradient| &gradient.conv);
    let is_backward = backward.is_some();
    let layer = Layer::new(request, backward.or(request.op.downcast())?, [&first, &made], is_backward)?;
    sweep::offer(layer, is_backward, request.inputs.len() == 3)
}

impl Layer {
    fn new(request: Request, conv: &Conv, shapes: [&[usize]; 2], is_backward: bool) -> Option<Self> {
        let images = |shape: &[usize]| {
            let &[_, height, width, channels] = shape else { return None };
            let suits = (LANES..=MOST_CHANNELS).contains(&channels) && channels.is_multiple_of(LANES);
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
        // On small images, transforming many weights costs what the products save.
        let shortest_side = if source.channels * target.channels <= BAND * BAND { 7 } else { 12 };
        let padding = [0, 1].map(|axis| if is_backward { 2 - axes[axis].padding[0] } else { axes[axis].padding[0] });
        let tiles = shapes[0][0] * target.height.div_ceil(4) * target.width.div_ceil(4);
        let pays = tiles > 0 && target.height.min(target.width) >= shortest_side;
        pays.then_some(Self { isa: request.isa, gemm, source, target, padding, tiles })
    }

    /// A tile's square of `images`, which begins so far `before` the tile.
    #[inline(always)]
    fn square(&self, tile: usize, images: Images, before: [usize; 2]) -> Square {
        let [down, across] = [self.target.height, self.target.width].map(|size| size.div_ceil(4));
        let top = (tile / across % down * 4).wrapping_sub(before[0]);
        let left = (tile % across * 4).wrapping_sub(before[1]);
        Square { images, image: tile / across / down, top, left }
    }
}

/// Images of which a part transforms some channels.
struct Pixels<'a> {
    numbers: &'a [f32],
    images: Images,
    /// How far before a tile its square begins.
    before: [usize; 2],
    channels: Range<usize>,
}

impl Pixels<'_> {
    /// Writes a row of the planes for each tile.
    ///
    /// # Safety
    /// `numbers` are the images, and the planes have room for these tiles and channels.
    #[inline(always)]
    unsafe fn transform<const SIDE: usize, T: ToPoints<SIDE>>(
        &self,
        layer: &Layer,
        tiles: Range<usize>,
        planes: Planes,
    ) {
        let mut between = [[Channels::ZERO; SIDE]; 6];
        let next_tile = 4 * self.images.channels;
        for (row, tile) in tiles.enumerate() {
            let square = layer.square(tile, self.images, self.before);
            for channel in self.channels.clone().step_by(LANES) {
                let points = planes.points(row, channel - self.channels.start);
                let first = self.numbers.as_ptr().wrapping_add(channel);
                // SAFETY: the caller's promise, and each pixel is on the image.
                unsafe {
                    if let Some(pixel) = square.inner_pixels(SIDE) {
                        both_ways!(
                            T::apply,
                            SIDE,
                            between,
                            |row, column| read(first.add(pixel(row, column)), next_tile),
                            |value| points(row, column).write(value)
                        );
                    } else {
                        both_ways!(
                            T::apply,
                            SIDE,
                            between,
                            |row, column| match square.pixel(row, column) {
                                Some(pixel) => read(first.add(pixel), next_tile),
                                None => Channels::ZERO,
                            },
                            |value| points(row, column).write(value)
                        );
                    }
                }
            }
        }
    }
}

/// # Safety
/// There is a vector at that address.
#[inline(always)]
unsafe fn read(from: *const f32, next_tile: usize) -> Channels {
    prefetch(from.wrapping_add(2 * next_tile));
    // SAFETY: the caller's promise.
    unsafe { from.cast::<Channels>().read() }
}

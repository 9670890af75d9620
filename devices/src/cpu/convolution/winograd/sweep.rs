//! The forward convolution, and the gradient of its image.

use std::ops::Range;

use polyreme_core::device::Launch;

use super::planes::{POINTS, Planes, ROOM_FOR_A_POINT, Room};
use super::transforms::{Channels, LANES, OfImage, both_ways, of_taps, to_outputs};
use super::{BAND, Layer, Pixels};
use crate::cpu::gemm::{Left, ROWS, Target};
use crate::cpu::isa::{prefetch, vectorized};
use crate::cpu::{Offer, kernel};

/// The rows of a register tile.
const UNIT: usize = ROWS / 2;

pub(super) fn offer(layer: Layer, is_backward: bool, has_bias: bool) -> Offer {
    /// So many numbers at each point leave the weights room in the second-level cache. The products need some rows anyway.
    const COMFORTABLE: usize = 1536;
    const FEWEST_TILES: usize = 4 * UNIT;
    let [depth, columns] = [layer.source.channels, layer.target.channels];
    let row = depth + columns.min(BAND);
    let most_tiles = (COMFORTABLE / row).max(FEWEST_TILES).min(ROOM_FOR_A_POINT / row) / UNIT * UNIT;
    kernel(Planes::len(depth, columns) * size_of::<f32>(), move |launch| {
        let enough = launch.workers.enough_parts();
        let mut band = BAND;
        while band > LANES && layer.tiles.div_ceil(UNIT) * columns.div_ceil(band) < enough / 3 {
            band /= 2;
        }
        let start = launch.scratch::<f32>().as_ptr();
        let weights = Planes { start, rows: depth, columns, panel: layer.gemm.panel().min(band) };
        // SAFETY: the scratch memory has room for them.
        unsafe { transform_weights(&layer, launch, is_backward, weights) };

        let cuts = if layer.tiles.div_ceil(most_tiles) < enough { columns.div_ceil(band) } else { 1 };
        let together = (layer.tiles * cuts / enough / UNIT * UNIT).clamp(UNIT, most_tiles);
        let bias = has_bias.then(|| launch.input::<f32>(2));
        launch.workers.each(layer.tiles.div_ceil(together) * cuts, |part| {
            let first = part / cuts * together;
            let tiles = first..layer.tiles.min(first + together);
            let filters =
                if cuts == 1 { 0..columns } else { part % cuts * band..columns.min((part % cuts + 1) * band) };
            // SAFETY: the weights are finished, and each part has its own filters of its own tiles.
            unsafe { convolve(&layer, launch, &weights, bias, tiles, filters) };
        });
    })
}

/// The backward pass takes the taps in reverse, and filters for channels.
unsafe fn transform_weights(layer: &Layer, launch: &Launch, is_backward: bool, planes: Planes) {
    const TOGETHER: usize = 8;
    let weights = launch.input::<f32>(1);
    let Planes { rows, columns, .. } = planes;
    let [down, across] = if is_backward { [9 * columns, 9] } else { [9, 9 * rows] };
    let planes = &planes;
    launch.workers.each(columns.div_ceil(BAND) * (rows / TOGETHER), |part| {
        let first = part / (rows / TOGETHER) * BAND;
        let top = part % (rows / TOGETHER) * TOGETHER;
        vectorized!(layer.isa, f32, {
            let mut between = [[Channels::ZERO; 3]; 6];
            let mut taps = [Channels::ZERO; 9];
            for row in top..top + TOGETHER {
                for column in (first..columns.min(first + BAND)).step_by(LANES) {
                    for lane in 0..LANES {
                        let own = &weights[row * down + (column + lane) * across..][..9];
                        taps.iter_mut().zip(own).for_each(|(tap, &weight)| tap.0[lane] = weight);
                    }
                    if is_backward {
                        taps.reverse();
                    }
                    let points = planes.points(row, column);
                    // SAFETY: each part has its own block of the planes.
                    unsafe {
                        both_ways!(of_taps, 3, between, |row, column| taps[3 * row + column], |value| points(
                            row, column
                        )
                        .write(value))
                    };
                }
            }
        })
    });
}

#[inline(never)]
unsafe fn convolve(
    layer: &Layer,
    launch: &Launch,
    weights: &Planes,
    bias: Option<&[f32]>,
    tiles: Range<usize>,
    filters: Range<usize>,
) {
    let depth = weights.rows;
    let mut room = Room::EMPTY;
    let mut room = room.open();
    let pixels = Planes::new(&mut room, tiles.len(), depth, depth);
    let products = Planes::new(&mut room, tiles.len(), filters.len().min(BAND), BAND);
    let source = Pixels { numbers: launch.input(0), images: layer.source, before: layer.padding, channels: 0..depth };
    // SAFETY: the caller's promise.
    unsafe {
        vectorized!(layer.isa, f32, { source.transform::<6, OfImage>(layer, tiles.clone(), pixels) });
        for first in filters.clone().step_by(BAND) {
            let filters = first..filters.end.min(first + BAND);
            for point in 0..POINTS {
                let left = Left { start: pixels.at(point, 0, 0), rows: tiles.len(), depth, across: depth, step: 1 };
                let start = products.at(point, 0, 0);
                let target = Target { start, columns: filters.len(), across: products.columns, adds: false };
                layer.gemm.multiply_rows(left, weights.at(point, 0, first), depth, target);
            }
            let target = launch.output::<f32>(0).as_ptr();
            vectorized!(layer.isa, f32, { write_outputs(layer, products, bias, tiles.clone(), filters, target) });
        }
    }
}

#[inline(always)]
unsafe fn write_outputs(
    layer: &Layer,
    products: Planes,
    bias: Option<&[f32]>,
    tiles: Range<usize>,
    filters: Range<usize>,
    target: *mut f32,
) {
    let mut between = [[Channels::ZERO; 6]; 4];
    let next_tile = 4 * layer.target.channels;
    for (row, tile) in tiles.enumerate() {
        let square = layer.square(tile, layer.target, [0, 0]);
        for filter in filters.clone().step_by(LANES) {
            let points = products.points(row, filter - filters.start);
            // SAFETY: the caller's promise, and each pixel is on the image.
            unsafe {
                let bias = bias.map_or(Channels::ZERO, |bias| bias.as_ptr().add(filter).cast::<Channels>().read());
                both_ways!(to_outputs, 6, between, |row, column| points(row, column).read(), |value| if let Some(
                    pixel,
                ) =
                    square.pixel(row, column)
                {
                    prefetch(target.wrapping_add(pixel + filter + 2 * next_tile));
                    target.add(pixel + filter).cast::<Channels>().write(value + bias);
                });
            }
        }
    }
}

//! The gradient of the weights. A part sums a block of them over a share of the tiles. The number of shares follows from
//! the shapes, and they are added in order.

use std::ops::Range;

use polyreme_core::device::{Buffer, Launch};

use super::planes::{POINTS, Planes, ROOM_FOR_A_POINT, Room};
use super::transforms::{Channels, LANES, OfImage, OfOutputs, both_ways, to_taps};
use super::{BAND, Layer, Pixels};
use crate::cpu::columns::Partials;
use crate::cpu::gemm::{Left, Target};
use crate::cpu::isa::vectorized;
use crate::cpu::{Offer, kernel};

struct Block {
    channels: Range<usize>,
    filters: Range<usize>,
}

pub(super) fn offer(layer: Layer) -> Offer {
    const ENOUGH_PARTS: usize = 64;
    const FEWEST_TILES: usize = 128;
    let [channels, filters] = [layer.source.channels, layer.target.channels];
    let blocks = move |side: usize| channels.div_ceil(side) * filters.div_ceil(side);
    let shares = (ENOUGH_PARTS / blocks(BAND)).min(layer.tiles / FEWEST_TILES).max(1);
    let len = 9 * channels * filters;
    let scratch = if shares > 1 { shares * len } else { 0 };
    kernel(scratch * size_of::<f32>(), move |launch| {
        let mut side = BAND;
        while side > LANES && shares * blocks(side) < launch.workers.threads() {
            side /= 2;
        }
        let [down, across] = [channels.div_ceil(side), filters.div_ceil(side)];
        launch.workers.each(shares * down * across, |part| {
            let range = |index: usize, step: usize, len: usize| index * step..len.min((index + 1) * step);
            let block = Block {
                channels: range(part / across % down, side, channels),
                filters: range(part % across, side, filters),
            };
            let share = part / across / down;
            let tiles = share * layer.tiles / shares..(share + 1) * layer.tiles / shares;
            let result = if shares > 1 { launch.scratch().part(share * len, len) } else { launch.output(0) };
            // SAFETY: each part has its own block of its own share.
            unsafe { sum(&layer, launch, block, tiles, result) };
        });
        if shares > 1 {
            // SAFETY: the shares are finished, and nothing else has the output.
            unsafe {
                let all = launch.scratch::<f32>().read(0, scratch);
                Partials { all, parts: shares, stride: len }.sum(launch.workers, launch.output(0));
            }
        }
    })
}

#[inline(never)]
unsafe fn sum(layer: &Layer, launch: &Launch, block: Block, tiles: Range<usize>, result: Buffer<f32>) {
    const MOST_TILES: usize = 64;
    // The rounds decide the sums, so they follow from the largest block.
    let [channels, filters] = [layer.source.channels, layer.target.channels].map(|all| all.min(BAND));
    let together = ((ROOM_FOR_A_POINT - channels * filters) / (channels + filters)).min(MOST_TILES);
    let [channels, filters] = [block.channels.len(), block.filters.len()];
    let mut room = Room::EMPTY;
    let mut room = room.open();
    let sums = Planes::new(&mut room, channels, filters, filters);
    let pixels = Planes::new(&mut room, together, channels, channels);
    let gradients = Planes::new(&mut room, together, filters, layer.gemm.panel());
    let source = Pixels {
        numbers: launch.input(0),
        images: layer.source,
        before: layer.padding,
        channels: block.channels.clone(),
    };
    let target =
        Pixels { numbers: launch.input(1), images: layer.target, before: [0, 0], channels: block.filters.clone() };
    // SAFETY: the caller's promise. The first round writes the sums.
    unsafe {
        for first in tiles.clone().step_by(together) {
            let round = first..tiles.end.min(first + together);
            vectorized!(layer.isa, f32, { source.transform::<6, OfImage>(layer, round.clone(), pixels) });
            vectorized!(layer.isa, f32, { target.transform::<4, OfOutputs>(layer, round.clone(), gradients) });
            for point in 0..POINTS {
                let left = Left {
                    start: pixels.at(point, 0, 0),
                    rows: channels,
                    depth: round.len(),
                    across: 1,
                    step: channels,
                };
                let target = Target {
                    start: sums.at(point, 0, 0),
                    columns: filters,
                    across: filters,
                    adds: first > tiles.start,
                };
                layer.gemm.multiply_rows(left, gradients.at(point, 0, 0), together, target);
            }
        }
        vectorized!(layer.isa, f32, { write_taps(layer, sums, &block, result) });
    }
}

#[inline(always)]
unsafe fn write_taps(layer: &Layer, sums: Planes, block: &Block, result: Buffer<f32>) {
    let mut between = [[Channels::ZERO; 6]; 3];
    let mut taps = [Channels::ZERO; 9];
    for filter in block.filters.clone().step_by(LANES) {
        for channel in block.channels.clone() {
            let points = sums.points(channel - block.channels.start, filter - block.filters.start);
            // SAFETY: the caller's promise.
            unsafe {
                both_ways!(to_taps, 6, between, |row, column| points(row, column).read(), |tap| taps
                    [3 * row + column] =
                    tap);
                for lane in 0..LANES {
                    let own = result.write(((filter + lane) * layer.source.channels + channel) * 9, 9);
                    own.iter_mut().zip(&taps).for_each(|(weight, tap)| *weight = tap.0[lane]);
                }
            }
        }
    }
}

//! The gradient of a convolution's weights: a small matrix, summed over very many pixels.
//!
//! The pixels are cut into shares, whose number follows from the shapes. Each is summed by itself, and then the shares
//! are added in order.

use std::ops::Range;

use polyreme_core::device::Launch;

use super::Slide;
use crate::cpu::gemm::{Block, DEPTH, Finish, Gemm, Matrix, Multiply, ROWS, Run, Strip};
use crate::cpu::isa::vectorized;
use crate::cpu::number::Float;
use crate::cpu::transpose::transpose;
use crate::cpu::{Isa, Offer, Request, kernel};

/// The rows that a piece has at most, and those below which it is not cut further. Each is a channel's tap.
const HEIGHTS: [usize; 2] = [48 * ROWS, 24 * ROWS];
const ENOUGH_PARTS: usize = 16;

/// Some filters of one group, for some of their channels.
struct Piece {
    group: usize,
    channels: Range<usize>,
    filters: Range<usize>,
    /// Where its shares start in the scratch memory. Each has a row for each tap of each channel.
    offset: usize,
    len: usize,
}

struct Gradient<T: 'static> {
    isa: Isa,
    gemm: Gemm<T>,
    slide: Slide,
    shares: usize,
}

fn cut(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..len).step_by(step).map(move |first| first..len.min(first + step))
}

pub(super) fn offer<T: Multiply>(request: Request, slide: Slide) -> Offer {
    let (Slide { groups, depth, columns, taps, .. }, width) = (&slide, Block::columns::<T>());
    let count = |channels: usize| groups * columns.div_ceil(width) * depth.div_ceil(channels);
    let mut channels = depth.div_ceil((depth * taps).div_ceil(HEIGHTS[0]));
    let shares = (ENOUGH_PARTS / count(channels)).min(slide.phases.pixels / (3 * DEPTH)).max(1);
    while shares * count(channels) < ENOUGH_PARTS / 2 && channels > 1 && channels * taps >= HEIGHTS[1] {
        channels = channels.div_ceil(2);
    }
    let (mut pieces, mut scratch) = (Vec::new(), 0);
    for (group, filters) in (0..*groups).flat_map(|group| cut(*columns, width).map(move |filters| (group, filters))) {
        for channels in cut(*depth, channels) {
            let len = channels.len() * taps * filters.len();
            pieces.push(Piece { group, channels, filters: filters.clone(), offset: scratch, len });
            scratch += (shares * len).next_multiple_of(16);
        }
    }
    let gradient = Gradient { isa: request.isa, gemm: T::gemm(request.isa), slide, shares };
    kernel(scratch * size_of::<T>(), move |launch| {
        launch.workers.each(shares * pieces.len(), |part| {
            gradient.sum_share(launch, &pieces[part % pieces.len()], part / pieces.len());
            if shares == 1 {
                gradient.finish(launch, &pieces[part]);
            }
        });
        launch
            .workers
            .each(if shares == 1 { 0 } else { pieces.len() }, |piece| gradient.finish(launch, &pieces[piece]));
    })
}

impl<T: Multiply> Gradient<T> {
    fn sum_share(&self, launch: &Launch, piece: &Piece, share: usize) {
        let Slide { ref phases, groups, depth, columns, taps, .. } = self.slide;
        let (inputs, outputs, width) = (groups * depth, groups * columns, piece.filters.len());
        // SAFETY: this share of this piece belongs to this part.
        let sums = unsafe { launch.scratch::<T>().write(piece.offset + share * piece.len, piece.len) };
        sums.fill(T::ZERO);
        let sums = sums.as_mut_ptr();
        let image = launch.input::<T>(0).as_ptr().wrapping_add(piece.group * depth + piece.channels.start);
        let gradient = launch.input::<T>(1).as_ptr().wrapping_add(piece.group * columns + piece.filters.start);
        let (mut packed, mut runs) = (Block::EMPTY, [Run::default(); DEPTH]);
        for phase in phases.all.iter().filter(|phase| !phase.taps.is_empty()) {
            let own = phase.part(share, self.shares);
            for first in own.clone().step_by(DEPTH) {
                let (len, mut count) = (DEPTH.min(own.end - first), 0);
                phase.windows.runs(first, len, |first_row, window, len| {
                    runs[count] = Run { offset: window * inputs, len, first_row };
                    count += 1;
                });
                let strides = [phase.pixels.step() as usize * outputs, 1];
                phase.pixels.runs(first, len, |done, pixel, depth| {
                    let right = Matrix { start: gradient.wrapping_add(pixel * outputs), depth, width, strides };
                    // SAFETY: these pixels and channels lie inside the output's gradient, and fit a block.
                    unsafe { self.gemm.pack(right, packed.as_mut_ptr(), done, len) };
                });
                let mut strip = Strip {
                    rows: 0,
                    left: [image.wrapping_add(phase.taps[0].offset * inputs); ROWS],
                    runs: &runs[..count],
                    step: phase.windows.step() as usize * inputs,
                    results: [sums; ROWS],
                    finish: Finish { adds: true, bias: None },
                };
                let mut rows_left = phase.taps.len() * piece.channels.len();
                for tap in &phase.taps {
                    for channel in 0..piece.channels.len() {
                        strip.left[strip.rows] = image.wrapping_add(tap.offset * inputs + channel);
                        strip.results[strip.rows] = sums.wrapping_add((channel * taps + tap.number) * width);
                        (strip.rows, rows_left) = (strip.rows + 1, rows_left - 1);
                        if strip.rows == ROWS || rows_left == 0 {
                            // SAFETY: a phase's taps lie on the image, and the results are rows of `sums`.
                            unsafe { self.gemm.multiply(&strip, packed.as_mut_ptr(), len, width) };
                            strip.rows = 0;
                        }
                    }
                }
            }
        }
    }

    fn finish(&self, launch: &Launch, piece: &Piece) {
        let Slide { depth, columns, taps, .. } = self.slide;
        let first = ((piece.group * columns + piece.filters.start) * depth + piece.channels.start) * taps;
        // SAFETY: the piece's shares are finished, and they and its weights belong to this part.
        unsafe {
            let (shares, weights) =
                (launch.scratch().write(piece.offset, self.shares * piece.len), launch.output::<T>(0));
            add_shares(
                self.isa,
                shares,
                [piece.channels.len() * taps, piece.filters.len()],
                (weights.as_ptr().add(first), depth * taps),
            );
        }
    }
}

/// Adds matrices of these `sizes`, and writes the columns of the sum as the rows of a strided matrix.
///
/// # Safety
/// That is valid, and nothing else uses it.
pub(super) unsafe fn add_shares<T: Float>(
    isa: Isa,
    shares: &mut [T],
    sizes: [usize; 2],
    (to, stride): (*mut T, usize),
) {
    let (sums, others) = shares.split_at_mut(sizes[0] * sizes[1]);
    vectorized!(isa, T, {
        for share in others.chunks_exact(sums.len()) {
            sums.iter_mut().zip(share).for_each(|(sum, &term)| *sum += term);
        }
    });
    // SAFETY: the caller's promise.
    unsafe { transpose(isa, sizes, (sums.as_ptr(), sizes[1]), |column| to.add(column * stride)) };
}

//! The gradient of a convolution's weights: a small matrix, summed over very many pixels.
//!
//! The pixels are cut into shares, whose number follows from the shapes. Each is summed by itself, and then the shares
//! are added in order.

use std::ops::Range;

use polyreme_core::device::Launch;

use super::Slide;
use crate::cpu::gemm::{Ahead, Block, DEPTH, Finish, Gemm, Matrix, Multiply, Prefetch, ROWS, Run, Strip, each_row};
use crate::cpu::isa::vectorized;
use crate::cpu::number::Float;
use crate::cpu::phases::Tap;
use crate::cpu::transpose::transpose;
use crate::cpu::{Isa, Offer, Request, kernel};

/// The rows that a piece has at most, and those below which it is not cut further. Each is a channel's tap.
const MOST_ROWS: usize = 48 * ROWS;
const FEWEST_ROWS: usize = ROWS;

/// Some filters of one group, for some of their channels.
struct Piece {
    group: usize,
    channels: Range<usize>,
    filters: Range<usize>,
    /// Where its shares start in the scratch memory. Each has a row for each tap of each channel.
    offset: usize,
    len: usize,
}

/// The windows of some pixels of the output.
#[derive(Clone, Copy)]
struct Pixels<'a, T> {
    /// From the piece's first channel on.
    image: *const T,
    runs: &'a [Run],
    len: usize,
    /// The distance between the windows of a run.
    step: usize,
    ahead: &'a Ahead,
}

struct Gradient<T: 'static> {
    isa: Isa,
    gemm: Gemm<T>,
    slide: Slide,
    shares: usize,
}

/// The channels and filters of a piece.
#[derive(Clone, Copy)]
struct Cut {
    channels: usize,
    filters: usize,
}

impl Cut {
    fn coarsest<T>(slide: &Slide) -> Self {
        let pieces = (slide.depth * slide.taps).div_ceil(MOST_ROWS);
        Self { channels: slide.depth.div_ceil(pieces), filters: Block::columns::<T>() }
    }

    fn pieces(self, slide: &Slide) -> usize {
        slide.groups * slide.columns.div_ceil(self.filters) * slide.depth.div_ceil(self.channels)
    }
}

pub(super) fn offer<T: Multiply>(request: Request, slide: Slide) -> Offer {
    /// More shares keep more threads busy, but each adds all sums once more.
    const MOST_SHARES: usize = 64;
    const MOST_SUMS: usize = 1 << 19;
    let weights = slide.groups * slide.columns * slide.depth * slide.taps;
    let pieces = Cut::coarsest::<T>(&slide).pieces(&slide);
    let shares = (MOST_SHARES / pieces).min(MOST_SUMS / weights).min(slide.phases.pixels / (3 * DEPTH)).max(1);
    let gradient = Gradient { isa: request.isa, gemm: T::gemm(request.isa), slide, shares };
    kernel(shares * weights * size_of::<T>(), move |launch| {
        let cut = gradient.cut(launch.workers.enough_parts().div_ceil(shares));
        let pieces = cut.pieces(&gradient.slide);
        launch.workers.each(shares * pieces, |part| {
            let piece = gradient.piece(cut, part % pieces);
            gradient.sum_share(launch, &piece, part / pieces);
            if shares == 1 {
                gradient.finish(launch, &piece);
            }
        });
        launch
            .workers
            .each(if shares == 1 { 0 } else { pieces }, |piece| gradient.finish(launch, &gradient.piece(cut, piece)));
    })
}

impl<T: Multiply> Gradient<T> {
    /// One that gives about so many pieces. It changes no sum.
    fn cut(&self, pieces: usize) -> Cut {
        let mut cut = Cut::coarsest::<T>(&self.slide);
        while cut.pieces(&self.slide) < pieces {
            let rows = cut.channels * self.slide.taps;
            let can_narrow = cut.filters.min(self.slide.columns) > 64;
            if can_narrow && rows < Block::columns::<T>() {
                cut.filters /= 2;
            } else if cut.channels > 1 && rows >= 2 * FEWEST_ROWS {
                cut.channels = cut.channels.div_ceil(2).next_multiple_of(if rows == cut.channels { ROWS } else { 1 });
            } else {
                break;
            }
        }
        cut
    }

    fn piece(&self, cut: Cut, number: usize) -> Piece {
        let Slide { depth, columns, taps, .. } = self.slide;
        let [down, across] = [depth.div_ceil(cut.channels), columns.div_ceil(cut.filters)];
        let range = |index: usize, step: usize, len: usize| index * step..len.min((index + 1) * step);
        let channels = range(number % down, cut.channels, depth);
        let filters = range(number / down % across, cut.filters, columns);
        let group = number / down / across;
        let before = (group * columns + filters.start) * depth + channels.start * filters.len();
        let len = channels.len() * taps * filters.len();
        Piece { group, channels, filters, offset: self.shares * taps * before, len }
    }

    fn sum_share(&self, launch: &Launch, piece: &Piece, share: usize) {
        let Slide { ref phases, groups, depth, columns, .. } = self.slide;
        let inputs = groups * depth;
        let outputs = groups * columns;
        let width = piece.filters.len();
        // SAFETY: this share of this piece belongs to this part.
        let sums = unsafe { launch.scratch::<T>().write(piece.offset + share * piece.len, piece.len) };
        sums.fill(T::ZERO);
        let sums = sums.as_mut_ptr();
        let image = launch.input::<T>(0).as_ptr().wrapping_add(piece.group * depth + piece.channels.start);
        let gradient = launch.input::<T>(1).as_ptr().wrapping_add(piece.group * columns + piece.filters.start);
        let mut packed = Block::EMPTY;
        let mut runs = [Run::default(); DEPTH];
        for phase in phases.all.iter().filter(|phase| !phase.taps.is_empty()) {
            let own = phase.part(share, self.shares);
            for first in own.clone().step_by(DEPTH) {
                let len = DEPTH.min(own.end - first);
                let mut count = 0;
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
                let step = phase.windows.step() as usize * inputs;
                let next = (first + len < own.end).then_some(first + len);
                let gradients = next.map(|next| Matrix {
                    start: gradient.wrapping_add(phase.pixels.offset(next) * outputs),
                    depth: len,
                    width,
                    strides,
                });
                let windows = next.map(|next| {
                    let start = image.wrapping_add((phase.windows.offset(next) + phase.taps[0].offset) * inputs);
                    Matrix { start, depth: len, width: piece.channels.len(), strides: [step, 1] }
                });
                let pixels = Pixels { image, runs: &runs[..count], len, step, ahead: &Ahead::of([gradients, windows]) };
                // SAFETY: a phase's taps lie on the image, and `sums` has a row for each tap of each channel.
                unsafe {
                    if pixels.step > Block::columns::<T>() && piece.channels.len() >= 2 * ROWS {
                        self.add_copied(piece, &phase.taps, pixels, packed.as_mut_ptr(), sums);
                    } else {
                        self.add_in_place(piece, &phase.taps, pixels, packed.as_mut_ptr(), sums);
                    }
                }
            }
        }
    }

    /// Adds the products of some pixels and their `packed` gradients to the piece's `sums`.
    unsafe fn add_in_place(&self, piece: &Piece, taps: &[Tap], pixels: Pixels<T>, packed: *const T, sums: *mut T) {
        let inputs = self.slide.groups * self.slide.depth;
        let width = piece.filters.len();
        let mut strip = Strip {
            rows: 0,
            left: [pixels.image.wrapping_add(taps[0].offset * inputs); ROWS],
            runs: pixels.runs,
            step: pixels.step,
            prefetch: Prefetch::Packing(pixels.ahead),
            results: [sums; ROWS],
            finish: Finish { adds: true, bias: None },
        };
        let mut rows_left = taps.len() * piece.channels.len();
        for tap in taps {
            for channel in 0..piece.channels.len() {
                strip.left[strip.rows] = pixels.image.wrapping_add(tap.offset * inputs + channel);
                strip.results[strip.rows] = sums.wrapping_add((channel * self.slide.taps + tap.number) * width);
                strip.rows += 1;
                rows_left -= 1;
                if strip.rows == ROWS || rows_left == 0 {
                    // SAFETY: the caller's promise.
                    unsafe { self.gemm.multiply(&strip, packed, pixels.len, width) };
                    strip.rows = 0;
                }
            }
        }
    }

    /// The same sums, from copies of pixels that lie too far apart for the cache.
    #[inline(never)]
    unsafe fn add_copied(&self, piece: &Piece, taps: &[Tap], pixels: Pixels<T>, packed: *const T, sums: *mut T) {
        let inputs = self.slide.groups * self.slide.depth;
        let width = piece.filters.len();
        let band = Block::columns::<T>() / ROWS * ROWS;
        let mut room = Block::EMPTY;
        let room = room.as_mut_ptr::<T>();
        for tap in taps {
            for first in (0..piece.channels.len()).step_by(band) {
                let channels = band.min(piece.channels.len() - first);
                for run in pixels.runs {
                    let start = pixels.image.wrapping_add(tap.offset * inputs + first + run.offset);
                    let from = Matrix { start, depth: run.len, width: channels, strides: [pixels.step, 1] };
                    // SAFETY: the caller's promise, and a band fits a block.
                    unsafe { self.gemm.deal_rows::<ROWS>(from, room.add(run.first_row * ROWS), pixels.len) };
                }
                for top in (0..channels).step_by(ROWS) {
                    let rows = ROWS.min(channels - top);
                    let result = |row: usize| ((first + top + row) * self.slide.taps + tap.number) * width;
                    let strip = Strip {
                        rows,
                        left: each_row(rows, |row| room.cast_const().wrapping_add(top * pixels.len + row)),
                        runs: &[Run { offset: 0, len: pixels.len, first_row: 0 }],
                        step: ROWS,
                        prefetch: Prefetch::Packing(pixels.ahead),
                        results: each_row(rows, |row| sums.wrapping_add(result(row))),
                        finish: Finish { adds: true, bias: None },
                    };
                    // SAFETY: likewise.
                    unsafe { self.gemm.multiply(&strip, packed, pixels.len, width) };
                }
            }
        }
    }

    fn finish(&self, launch: &Launch, piece: &Piece) {
        let Slide { depth, columns, taps, .. } = self.slide;
        let first = ((piece.group * columns + piece.filters.start) * depth + piece.channels.start) * taps;
        // SAFETY: the piece's shares are finished, and they and its weights belong to this part.
        unsafe {
            let shares = launch.scratch().write(piece.offset, self.shares * piece.len);
            let weights = launch.output::<T>(0);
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

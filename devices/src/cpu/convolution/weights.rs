//! The gradient of a convolution's weights: a small matrix, summed over very many pixels.
//!
//! The pixels are cut into shares, whose number follows from the shapes. Each is summed by itself, and then the shares
//! are added in order.

use polyreme_core::device::Launch;

use super::sweep::Sweep;
use crate::cpu::gemm::{Addend, Block, DEPTH, Gemm, Multiply, ROWS, Right, Run, Strip, each_row};
use crate::cpu::{CHUNK, Offer, Request, fill_chunks, kernel};

/// The rows of the result that one part computes.
const HEIGHT: usize = 96 * ROWS;

struct Gradient<T: 'static> {
    gemm: Gemm<T>,
    sweep: Sweep,
    /// For each tap and channel, its offset in a window. These are the rows of the result.
    rows: Vec<usize>,
    pixels: usize,
    shares: usize,
}

pub(super) fn offer<T: Multiply>(request: Request, sweep: Sweep) -> Offer {
    let phase = &sweep.phases[0];
    let rows: Vec<usize> = phase.taps.iter().flat_map(|&(_, offset)| offset..offset + sweep.depth).collect();
    let cuts = [sweep.groups, sweep.columns.div_ceil(Block::columns::<T>()), rows.len().div_ceil(HEIGHT)];
    let (blocks, pixels) = (cuts.iter().product::<usize>(), phase.pixels.len());
    let shares = (16 / blocks).min(pixels / DEPTH).max(1);
    let scratch = sweep.padding.scratch() + shares * request.outputs[0].elements();
    let gradient = Gradient { gemm: T::gemm(request.isa), sweep, rows, pixels, shares };
    kernel(scratch * size_of::<T>(), move |launch| {
        // SAFETY: the shares lie after the padded image.
        let image = unsafe { gradient.sweep.padding.apply::<T>(launch) };
        launch.workers.each(shares * blocks, |part| {
            let corner = [part % cuts[2] * HEIGHT, part / cuts[2] % cuts[1] * Block::columns::<T>()];
            gradient.sum_share(launch, image, part / blocks, part % blocks / (cuts[1] * cuts[2]), corner);
        });
        gradient.add_shares(launch);
    })
}

impl<T: Multiply> Gradient<T> {
    /// Where the matrix of one share and group starts in the scratch memory.
    fn matrix(&self, share: usize, group: usize) -> usize {
        self.sweep.padding.scratch() + (share * self.sweep.groups + group) * self.rows.len() * self.sweep.columns
    }

    fn sum_share(&self, launch: &Launch, image: &[T], share: usize, group: usize, [top, first]: [usize; 2]) {
        let (Sweep { groups, depth, columns: width, .. }, windows) = (&self.sweep, &self.sweep.phases[0].windows);
        let columns = Block::columns::<T>().min(width - first);
        let result = launch.scratch::<T>().part(self.matrix(share, group), self.rows.len() * width).as_ptr();
        let image = image.as_ptr().wrapping_add(group * depth);
        let (begin, end) = (share * self.pixels / self.shares, (share + 1) * self.pixels / self.shares);
        let (mut packed, mut runs) = (Block::EMPTY, [Run::default(); DEPTH]);
        for pixel in (begin..end.max(begin + 1)).step_by(DEPTH) {
            let (len, mut count) = (DEPTH.min(end - pixel), 0);
            windows.runs(pixel, len, |_, offset, len| {
                runs[count] = Run { offset, len };
                count += 1;
            });
            let start = launch.input::<T>(1).as_ptr().wrapping_add((pixel * groups + group) * width + first);
            let right = Right { start, depth: len, columns, strides: [groups * width, 1] };
            // SAFETY: these pixels and channels lie inside the output's gradient, and fit a block.
            unsafe { self.gemm.pack(right, packed.as_mut_ptr(), 0, len) };
            for (row, offsets) in (top..).step_by(ROWS).zip(self.rows[top..].chunks(ROWS).take(HEIGHT / ROWS)) {
                let strip = Strip {
                    rows: offsets.len(),
                    left: each_row(offsets.len(), |own| image.wrapping_add(offsets[own])),
                    runs: &runs[..count],
                    step: windows.step() as usize,
                    results: each_row(offsets.len(), |own| result.wrapping_add((row + own) * width + first)),
                    addend: if pixel == begin { Addend::Nothing } else { Addend::Result },
                };
                // SAFETY: the padding covers every window, and this block of this share belongs to this part.
                unsafe { self.gemm.multiply(&strip, packed.as_mut_ptr(), len, columns) };
            }
        }
    }

    /// Adds the shares, and turns `[tap, input, output]` into the weights' `[output, input, tap]`.
    fn add_shares(&self, launch: &Launch) {
        const BAND: usize = 16;
        let (Sweep { depth, columns: width, taps, .. }, filter) = (&self.sweep, self.rows.len());
        // SAFETY: the shares are finished, and nothing writes the scratch memory any more.
        let scratch = unsafe { launch.scratch::<T>().read(0, self.matrix(self.shares, 0)) };
        let band = (CHUNK / (filter * self.shares)).max(1).next_multiple_of(BAND);
        fill_chunks(launch, band * filter, |start, weights: &mut [T]| {
            let (mut output, end) = (start / filter, (start + weights.len()) / filter);
            while output < end {
                let (group, first) = (output / width, output % width);
                let count = BAND.min(width - first).min(end - output);
                for (row, (tap, input)) in
                    (0..*taps).flat_map(|tap| (0..*depth).map(move |input| (tap, input))).enumerate()
                {
                    let mut sums = [T::ZERO; BAND];
                    for share in 0..self.shares {
                        let terms = &scratch[self.matrix(share, group) + row * width + first..][..count];
                        sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
                    }
                    let slots = weights[output * filter - start + input * taps + tap..].iter_mut().step_by(filter);
                    slots.zip(&sums[..count]).for_each(|(slot, &sum)| *slot = sum);
                }
                output += count;
            }
        });
    }
}

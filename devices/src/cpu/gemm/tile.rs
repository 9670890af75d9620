//! The innermost product: some rows by a few vectors of columns, held in registers.

use super::ahead::{Prefetch, Stream};
use super::vector::Vector;
use super::{Finish, ROWS, Strip};
use crate::cpu::isa::{prefetch, prefetch_far};
use crate::cpu::number::Number;

/// Multiplies the strip's rows by one packed `panel`, and writes `columns` results to each, from `first` on.
///
/// # Safety
/// As for [`super::Gemm::multiply`], on a processor that has `V`.
#[inline(always)]
pub(super) unsafe fn tiles<V: Vector, const VECTORS: usize>(
    strip: &Strip<V::Item>,
    panel: *const V::Item,
    first: usize,
    columns: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if VECTORS == 1 {
            cover::<V, VECTORS, ROWS, { ROWS / 3 }>(strip, panel, first, columns)
        } else {
            cover::<V, VECTORS, { ROWS / 2 }, { ROWS / 6 }>(strip, panel, first, columns)
        }
    }
}

/// Takes tiles of `TALL` rows, and `LOW` ones for a rest that would leave much of a tall one empty.
#[inline(always)]
unsafe fn cover<V: Vector, const VECTORS: usize, const TALL: usize, const LOW: usize>(
    strip: &Strip<V::Item>,
    panel: *const V::Item,
    first: usize,
    columns: usize,
) {
    let mut top = 0;
    while top + 2 * LOW < strip.rows {
        // SAFETY: the caller's promise.
        unsafe { tile::<V, VECTORS, TALL>(strip, top, panel, first, columns) };
        top += TALL;
    }
    while top < strip.rows {
        // SAFETY: likewise.
        unsafe { tile::<V, VECTORS, LOW>(strip, top, panel, first, columns) };
        top += LOW;
    }
}

/// Keeps the compiler from turning one index into a moving pointer for each row, which there are no registers for.
#[inline(always)]
fn opaque(mut index: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: it is only a comment.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) index, options(pure, nomem, nostack, preserves_flags))
    };
    index
}

/// What the tile of these rows asks for.
#[inline(always)]
fn stream<T>(strip: &Strip<T>, left: &[*const T]) -> Option<Stream> {
    /// How many bytes beyond its rows.
    const AHEAD: usize = 2048;
    match strip.prefetch {
        Prefetch::Nothing => None,
        Prefetch::LaterRows => Some(Stream {
            start: left[left.len() - 1].wrapping_byte_add(AHEAD).cast(),
            step: left.len() * size_of::<T>(),
        }),
        Prefetch::Packing(ahead) => ahead.next(),
    }
}

// The sums stay in registers only while each loop over them is small and has constant bounds, and so is unrolled.
#[allow(clippy::needless_range_loop)]
#[inline(always)]
unsafe fn add_runs<V: Vector, const VECTORS: usize, const HEIGHT: usize, const STREAMS: bool>(
    strip: &Strip<V::Item>,
    left: &[*const V::Item],
    panel: *const V::Item,
    stream: Stream,
    sums: &mut [[V; VECTORS]; HEIGHT],
) {
    let step = strip.step;
    let mut ahead = stream.start;
    // SAFETY: the caller vouches for the runs of the left rows, and the panel.
    unsafe {
        for run in strip.runs {
            let mut at = run.offset;
            let mut line = panel.add(run.first_row * VECTORS * V::LANES);
            let end = line.add(run.len * VECTORS * V::LANES);
            while line != end {
                let mut right = [V::splat(V::Item::ZERO); VECTORS];
                for vector in 0..VECTORS {
                    right[vector] = V::load(line.add(vector * V::LANES));
                }
                for row in 0..HEIGHT {
                    let factor = V::splat(*left[row].wrapping_add(at));
                    for vector in 0..VECTORS {
                        sums[row][vector] = sums[row][vector].plus_product(factor, right[vector]);
                    }
                }
                if STREAMS {
                    prefetch_far(ahead);
                    ahead = ahead.wrapping_add(stream.step);
                }
                at = opaque(at + step);
                line = line.add(VECTORS * V::LANES);
            }
        }
    }
}

#[allow(clippy::needless_range_loop)]
#[inline(always)]
unsafe fn tile<V: Vector, const VECTORS: usize, const HEIGHT: usize>(
    strip: &Strip<V::Item>,
    top: usize,
    panel: *const V::Item,
    first: usize,
    columns: usize,
) {
    let left = &strip.left[top..][..HEIGHT];
    let results = &strip.results[top..][..HEIGHT];
    let rows = strip.rows - top;
    let Finish { adds, bias } = strip.finish;
    // SAFETY: the caller vouches for the runs of the left rows, the panel, and `columns` of each result and the bias.
    unsafe {
        // The results arrive while the sums are taken, and not in a burst after.
        for result in results {
            for line in 0..(VECTORS * size_of::<V>()).div_ceil(64) {
                prefetch(result.add(first).wrapping_byte_add(64 * line));
            }
        }
        let mut sums = [[V::splat(V::Item::ZERO); VECTORS]; HEIGHT];
        match stream::<V::Item>(strip, left) {
            Some(stream) => add_runs::<V, VECTORS, HEIGHT, true>(strip, left, panel, stream, &mut sums),
            None => add_runs::<V, VECTORS, HEIGHT, false>(strip, left, panel, Stream::NONE, &mut sums),
        }
        if rows < HEIGHT || columns < VECTORS * V::LANES {
            let spilled = std::hint::black_box(sums);
            for (sums, result) in spilled.iter().zip(results).take(rows) {
                for (at, &(mut sum)) in (first..).step_by(V::LANES).zip(sums) {
                    let lanes = V::LANES.min(first + columns - at);
                    if adds {
                        sum = sum.plus(V::load_first(result.add(at), lanes));
                    }
                    if let Some(bias) = bias {
                        sum = sum.plus(V::load_first(bias.add(at), lanes));
                    }
                    sum.store_first(result.add(at), lanes);
                }
            }
            return;
        }
        macro_rules! each_sum {
            (|$sum:ident, $row:ident, $at:ident| $body:expr) => {
                for $row in 0..HEIGHT {
                    for vector in 0..VECTORS {
                        let $sum = &mut sums[$row][vector];
                        let $at = first + vector * V::LANES;
                        $body;
                    }
                }
            };
        }
        if adds {
            each_sum!(|sum, row, at| *sum = sum.plus(V::load(results[row].add(at))));
        }
        if let Some(bias) = bias {
            each_sum!(|sum, row, at| *sum = sum.plus(V::load(bias.add(at))));
        }
        each_sum!(|sum, row, at| sum.store_first(results[row].add(at), V::LANES));
    }
}

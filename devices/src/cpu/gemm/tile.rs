//! The innermost product: six rows by a few vectors of columns, held in registers.

use super::vector::Vector;
use super::{Addend, ROWS, Strip};
use crate::cpu::number::Number;

/// Multiplies the strip's rows by one packed `panel`, and writes `columns` results to each, from `first` on.
///
/// # Safety
/// As for [`super::Gemm::multiply`], on a processor that has `V`.
#[inline(always)]
pub(super) unsafe fn tile<V: Vector, const VECTORS: usize>(
    strip: &Strip<V::Item>,
    mut panel: *const V::Item,
    first: usize,
    columns: usize,
) {
    // SAFETY: the caller vouches for the runs of the left rows, the panel, and `columns` of each result and addend.
    unsafe {
        let mut sums = [[V::splat(V::Item::ZERO); VECTORS]; ROWS];
        let (left, step) = (strip.left, strip.step);
        for run in strip.runs {
            let mut at = run.offset;
            for _ in 0..run.len {
                let mut right = [V::splat(V::Item::ZERO); VECTORS];
                for (vector, right) in right.iter_mut().enumerate() {
                    *right = V::load(panel.add(vector * V::LANES));
                }
                for row in 0..ROWS {
                    let factor = V::splat(*left[row].add(at));
                    for vector in 0..VECTORS {
                        sums[row][vector] = sums[row][vector].plus_product(factor, right[vector]);
                    }
                }
                at += step;
                panel = panel.add(VECTORS * V::LANES);
            }
        }
        let addend = |row: usize| match strip.addend {
            Addend::Nothing => None,
            Addend::Bias(bias) => Some(bias.add(first)),
            Addend::Result => Some(strip.results[row].add(first).cast_const()),
        };
        if columns < VECTORS * V::LANES {
            let spilled = std::hint::black_box(sums);
            for (row, sums) in spilled.iter().enumerate().take(strip.rows) {
                let (sums, result) = (sums.as_ptr().cast::<V::Item>(), strip.results[row].add(first));
                match addend(row) {
                    None => result.copy_from_nonoverlapping(sums, columns),
                    Some(addend) => (0..columns).for_each(|at| *result.add(at) = *sums.add(at) + *addend.add(at)),
                }
            }
            return;
        }
        // The bounds are constants, and only the test is not, so that the sums can stay in registers.
        #[allow(clippy::needless_range_loop)]
        for row in 0..ROWS {
            if row < strip.rows {
                let addend = addend(row);
                for vector in 0..VECTORS {
                    let (mut sum, at) = (sums[row][vector], vector * V::LANES);
                    if let Some(addend) = addend {
                        sum = sum.plus(V::load(addend.add(at)));
                    }
                    sum.store(strip.results[row].add(first + at));
                }
            }
        }
    }
}

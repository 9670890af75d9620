//! Transposes a strided matrix, for packing operands and for changing layouts.

use super::Isa;

/// Writes `to[column * to_stride + row] = from[row * from_stride + column]` for a matrix of `[rows, columns]`.
///
/// # Safety
/// All those elements are valid, and the two matrices do not overlap.
pub(super) unsafe fn transpose<W: Copy>(
    isa: Isa,
    [rows, columns]: [usize; 2],
    (from, from_stride): (*const W, usize),
    (to, to_stride): (*mut W, usize),
) {
    // SAFETY: the caller's promise.
    let done = unsafe { whole_blocks(isa, [rows, columns], (from, from_stride), (to, to_stride)) };
    for (rows, columns) in [(0..done[0], done[1]..columns), (done[0]..rows, 0..columns)] {
        // A band of rows at a time, so that the lines read stay in cache while their columns are written.
        for band in rows.clone().step_by(16) {
            for column in columns.clone() {
                for row in band..rows.end.min(band + 16) {
                    // SAFETY: within the caller's promise.
                    unsafe { to.add(column * to_stride + row).write(*from.add(row * from_stride + column)) };
                }
            }
        }
    }
}

/// Does the upper left part that vector blocks cover, and gives its size.
#[cfg(target_arch = "x86_64")]
unsafe fn whole_blocks<W>(isa: Isa, sizes: [usize; 2], from: (*const W, usize), to: (*mut W, usize)) -> [usize; 2] {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx2")]
    unsafe fn blocks(sizes: [usize; 2], (from, from_stride): (*const f32, usize), (to, to_stride): (*mut f32, usize)) {
        for row in (0..sizes[0]).step_by(8) {
            for column in (0..sizes[1]).step_by(4) {
                // SAFETY: eight rows by four columns, within the caller's promise.
                unsafe {
                    let source = |line: usize| from.add((row + line) * from_stride + column);
                    // Rows four apart share a register, which leaves a 4 by 4 transpose in each half.
                    let pair = |line: usize| _mm256_loadu2_m128(source(line + 4), source(line));
                    let (a, b, c, d) = (pair(0), pair(1), pair(2), pair(3));
                    let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                    let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                    let target = |line: usize| to.add((column + line) * to_stride + row);
                    _mm256_storeu_ps(target(0), _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                    _mm256_storeu_ps(target(1), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
                    _mm256_storeu_ps(target(2), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                    _mm256_storeu_ps(target(3), _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
                }
            }
        }
    }

    if size_of::<W>() != 4 || isa.level() == super::isa::Level::Portable {
        return [0, 0];
    }
    let covered = [sizes[0] / 8 * 8, sizes[1] / 4 * 4];
    // SAFETY: both other levels have AVX2, and shuffles move any bits unchanged.
    unsafe { blocks(covered, (from.0.cast(), from.1), (to.0.cast(), to.1)) };
    covered
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn whole_blocks<W>(_: Isa, _: [usize; 2], _: (*const W, usize), _: (*mut W, usize)) -> [usize; 2] {
    [0, 0]
}

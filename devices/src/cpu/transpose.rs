//! Transposes a strided matrix, for packing operands and for changing layouts.

use super::Isa;

/// Writes `to(column)[row] = from[row * stride + column]` for a matrix of `[rows, columns]`.
///
/// # Safety
/// All those elements are valid, and the two matrices do not overlap.
pub(super) unsafe fn transpose<W: Copy>(
    isa: Isa,
    [rows, columns]: [usize; 2],
    (from, stride): (*const W, usize),
    to: impl Fn(usize) -> *mut W,
) {
    // SAFETY: the caller's promise.
    let done = unsafe { in_blocks(isa, [rows, columns], (from, stride), &to) };
    for (rows, columns) in [(0..done[0], done[1]..columns), (done[0]..rows, 0..columns)] {
        // A band of rows at a time, so that the lines read stay in cache while their columns are written.
        for band in rows.clone().step_by(16) {
            for column in columns.clone() {
                let to = to(column);
                for row in band..rows.end.min(band + 16) {
                    // SAFETY: within the caller's promise.
                    unsafe { to.add(row).write(*from.add(row * stride + column)) };
                }
            }
        }
    }
}

/// Does the upper left part that vector blocks cover, and gives its size.
#[cfg(target_arch = "x86_64")]
unsafe fn in_blocks<W>(
    isa: Isa,
    sizes: [usize; 2],
    from: (*const W, usize),
    to: impl Fn(usize) -> *mut W,
) -> [usize; 2] {
    use super::isa::Level;
    let from = (from.0.cast(), from.1);
    let to = |column| to(column).cast();
    // SAFETY: each level has its function's features, and shuffles move any bits unchanged.
    unsafe {
        match isa.level() {
            Level::Avx512 if size_of::<W>() == 4 && sizes[0].min(sizes[1]) > 2 => x86::avx512(sizes, from, to),
            Level::Avx2 if size_of::<W>() == 4 => x86::avx2(sizes, from, to),
            _ => [0, 0],
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn in_blocks<W>(_: Isa, _: [usize; 2], _: (*const W, usize), _: impl Fn(usize) -> *mut W) -> [usize; 2] {
    [0, 0]
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx2")]
    pub unsafe fn avx2(
        sizes: [usize; 2],
        (from, stride): (*const f32, usize),
        to: impl Fn(usize) -> *mut f32,
    ) -> [usize; 2] {
        let covered = [sizes[0] / 8 * 8, sizes[1] / 4 * 4];
        for row in (0..covered[0]).step_by(8) {
            for column in (0..covered[1]).step_by(4) {
                // SAFETY: eight rows by four columns, within the caller's promise.
                unsafe {
                    let source = |line: usize| from.add((row + line) * stride + column);
                    // Rows four apart share a register, which leaves a 4 by 4 transpose in each half.
                    let pair = |line: usize| _mm256_loadu2_m128(source(line + 4), source(line));
                    let a = pair(0);
                    let b = pair(1);
                    let c = pair(2);
                    let d = pair(3);
                    let ab_low = _mm256_unpacklo_ps(a, b);
                    let ab_high = _mm256_unpackhi_ps(a, b);
                    let cd_low = _mm256_unpacklo_ps(c, d);
                    let cd_high = _mm256_unpackhi_ps(c, d);
                    let target = |line: usize| to(column + line).add(row);
                    _mm256_storeu_ps(target(0), _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                    _mm256_storeu_ps(target(1), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
                    _mm256_storeu_ps(target(2), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                    _mm256_storeu_ps(target(3), _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
                }
            }
        }
        covered
    }

    /// Blocks of 16 by 16 read and write whole cache lines, so strides that share cache sets do no harm.
    #[target_feature(enable = "avx512f")]
    pub unsafe fn avx512(
        sizes: [usize; 2],
        (from, stride): (*const f32, usize),
        to: impl Fn(usize) -> *mut f32,
    ) -> [usize; 2] {
        let mask = |count: usize| ((1u32 << count) - 1) as u16;
        for row in (0..sizes[0]).step_by(16) {
            for column in (0..sizes[1]).step_by(16) {
                let height = 16.min(sizes[0] - row);
                let width = 16.min(sizes[1] - column);
                let mut lines = [_mm512_setzero_ps(); 16];
                for (index, line) in lines.iter_mut().enumerate() {
                    let source = from.wrapping_add((row + index.min(height - 1)) * stride + column);
                    crate::cpu::isa::prefetch_far(source.wrapping_add(48));
                    // SAFETY: the mask keeps it within the caller's promise.
                    *line = unsafe { _mm512_maskz_loadu_ps(mask(width), source) };
                }
                for (index, line) in square(lines).into_iter().enumerate() {
                    if index < width {
                        // SAFETY: likewise.
                        unsafe { _mm512_mask_storeu_ps(to(column + index).add(row), mask(height), line) };
                    }
                }
            }
        }
        sizes
    }

    /// Transposes each 4 by 4 block of elements, and then the 4 by 4 blocks themselves.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn square(mut lines: [__m512; 16]) -> [__m512; 16] {
        for four in lines.as_chunks_mut().0 {
            let [a, b, c, d] = *four;
            let ab_low = _mm512_unpacklo_ps(a, b);
            let ab_high = _mm512_unpackhi_ps(a, b);
            let cd_low = _mm512_unpacklo_ps(c, d);
            let cd_high = _mm512_unpackhi_ps(c, d);
            *four = [
                _mm512_shuffle_ps::<0x44>(ab_low, cd_low),
                _mm512_shuffle_ps::<0xee>(ab_low, cd_low),
                _mm512_shuffle_ps::<0x44>(ab_high, cd_high),
                _mm512_shuffle_ps::<0xee>(ab_high, cd_high),
            ];
        }
        for at in 0..4 {
            let a = lines[at];
            let b = lines[at + 4];
            let c = lines[at + 8];
            let d = lines[at + 12];
            let ab_even = _mm512_shuffle_f32x4::<0x88>(a, b);
            let ab_odd = _mm512_shuffle_f32x4::<0xdd>(a, b);
            let cd_even = _mm512_shuffle_f32x4::<0x88>(c, d);
            let cd_odd = _mm512_shuffle_f32x4::<0xdd>(c, d);
            lines[at] = _mm512_shuffle_f32x4::<0x88>(ab_even, cd_even);
            lines[at + 4] = _mm512_shuffle_f32x4::<0x88>(ab_odd, cd_odd);
            lines[at + 8] = _mm512_shuffle_f32x4::<0xdd>(ab_even, cd_even);
            lines[at + 12] = _mm512_shuffle_f32x4::<0xdd>(ab_odd, cd_odd);
        }
        lines
    }
}

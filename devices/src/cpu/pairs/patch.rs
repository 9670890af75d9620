//! The squares that operands are packed in.

use std::arch::x86_64::*;

use crate::cpu::Isa;
use crate::cpu::transpose::transpose;

/// The `bf16` of a vector.
pub const SIDE: usize = 32;

/// Of a left operand: a vector for each row. Of a right one: for each half of the columns, a vector for each pair of rows,
/// with the two elements of each column side by side.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Patch(pub [__m512i; SIDE]);

/// The first so many bits.
#[inline(always)]
pub fn mask(count: usize) -> u32 {
    ((1u64 << count.min(SIDE)) - 1) as u32
}

impl Patch {
    /// From a vector for each row to the order of a right operand.
    #[target_feature(enable = "avx512f,avx512bw")]
    pub fn pair_rows(&mut self) {
        let order = |half: usize| {
            let order: [u16; SIDE] = std::array::from_fn(|at| (16 * half + at / 2 + at % 2 * SIDE) as u16);
            bytemuck::cast::<_, [i64; 8]>(order)
        };
        // SAFETY: both have the size of a vector.
        let [low, high] = [order(0), order(1)].map(|order| unsafe { _mm512_loadu_epi64(order.as_ptr()) });
        let rows = self.0;
        for pair in 0..16 {
            self.0[pair] = _mm512_permutex2var_epi16(rows[2 * pair], low, rows[2 * pair + 1]);
            self.0[16 + pair] = _mm512_permutex2var_epi16(rows[2 * pair], high, rows[2 * pair + 1]);
        }
    }

    /// Transposes the pairs of each half. That makes a left operand of a right one's transpose, and the reverse.
    #[inline]
    pub fn turn_pairs(&mut self, isa: Isa) {
        let before = self.0;
        for top in [0, 16] {
            let to = self.0[top..].as_mut_ptr();
            // SAFETY: both are 16 vectors of 16 pairs.
            unsafe { transpose::<u32>(isa, [16, 16], (before[top..].as_ptr().cast(), 16), |row| to.add(row).cast()) };
        }
    }
}

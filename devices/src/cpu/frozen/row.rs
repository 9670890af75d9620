//! One row times a packed weight, as in writing text. Reading the weight takes all the time, so each panel is read once,
//! from start to end, and widened in registers. The sums are the tiles', in the same order.

use std::ops::Range;

use bytemuck::Pod;
use polyreme_core::ir::StoredAs;

use super::Panels;
use crate::cpu::isa::{Fma, prefetch, vectorized};

/// How many bytes ahead the weight is asked for.
const AHEAD: usize = 2048;

/// Some of the depth and some of the columns of such a product.
pub(in crate::cpu) struct Row<'a> {
    /// The row's elements from `front` on.
    pub left: &'a [f32],
    pub front: usize,
    /// The depth of each chain of multiply-adds.
    pub layer: usize,
    /// The first is that of a panel.
    pub columns: Range<usize>,
    /// For those columns.
    pub bias: Option<&'a [f32]>,
    pub result: &'a mut [f32],
}

impl Panels {
    /// Whether [`Self::multiply_row`] serves a product that does or does not transpose the weight.
    pub fn has_row_kernel(&self, transposes: bool) -> bool {
        transposes == self.transposed && self.stored_as != StoredAs::F16
    }

    pub fn multiply_row(&self, packed: &[u8], row: Row) {
        match self.stored_as {
            StoredAs::Bf16 => self.each_panel(packed, row, |bits: u16| f32::from_bits(u32::from(bits) << 16)),
            _ => self.each_panel(packed, row, |number: f32| number),
        }
    }

    fn each_panel<E: Pod>(&self, packed: &[u8], row: Row, widen: impl Fn(E) -> f32 + Copy) {
        let Row { left, front, layer, columns, bias, result } = row;
        let panel = self.gemm().panel();
        for (first, result) in columns.step_by(panel).zip(result.chunks_mut(panel)) {
            let weights: &[E] = &bytemuck::cast_slice(packed)[self.elements(first, &(front..front + left.len()))];
            macro_rules! of_width {
                ($($width:literal),+) => {
                    match self.width(first) {
                        $($width => vectorized!(self.isa, f32, |fma| {
                            multiply::<E, $width>(fma, left, weights, layer, widen, result)
                        }),)+
                        _ => unreachable!("a panel is one to four vectors wide"),
                    }
                };
            }
            of_width!(4, 8, 12, 16, 32, 48, 64);
        }
        for (sum, bias) in result.iter_mut().zip(bias.unwrap_or_default()) {
            *sum += bias;
        }
    }
}

#[inline(always)]
fn multiply<E: Pod, const WIDTH: usize>(
    fma: Fma,
    left: &[f32],
    weights: &[E],
    layer: usize,
    widen: impl Fn(E) -> f32,
    result: &mut [f32],
) {
    let (lines, _) = weights.as_chunks::<WIDTH>();
    for (number, (left, lines)) in left.chunks(layer).zip(lines.chunks(layer)).enumerate() {
        let mut sums = [0.0; WIDTH];
        for (&factor, line) in left.iter().zip(lines) {
            for offset in (0..size_of_val(line)).step_by(64) {
                prefetch(line.as_ptr().wrapping_byte_add(AHEAD + offset));
            }
            for (sum, &weight) in sums.iter_mut().zip(line) {
                *sum = if fma.0 { factor.mul_add(widen(weight), *sum) } else { *sum + factor * widen(weight) };
            }
        }
        for (total, sum) in result.iter_mut().zip(sums) {
            *total = if number == 0 { sum } else { sum + *total };
        }
    }
}

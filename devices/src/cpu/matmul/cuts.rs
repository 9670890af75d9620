//! Cuts a product into parts, where that adds the least copying.

use crate::cpu::gemm::{Block, DEPTH, Gemm, ROWS};
use crate::cpu::number::Float;

/// The multiply-adds below which a part is not worth handing to another thread.
pub(super) const SMALLEST_PART: usize = 1 << 19;

/// Each has the rows, the columns and the depth.
#[derive(Clone, Copy)]
pub(super) struct Cuts {
    /// The sizes of a part.
    pub part: [usize; 3],
    /// How many lie along each axis.
    pub counts: [usize; 3],
}

impl Cuts {
    pub fn new<T: Float>(gemm: Gemm<T>, matrices: usize, sizes: [usize; 3], transposed_left: bool) -> Self {
        Self::of_part(sizes, part(gemm, matrices, sizes, transposed_left))
    }

    fn of_part(sizes: [usize; 3], part: [usize; 3]) -> Self {
        Self { part, counts: [0, 1, 2].map(|axis| sizes[axis].div_ceil(part[axis]).max(1)) }
    }

    /// Into how many shares the depth is cut.
    pub fn shares(&self) -> usize {
        self.counts[2]
    }

    /// With the rows and columns cut further, towards so many parts. That changes no sum.
    pub fn refined<T: Float>(mut self, gemm: Gemm<T>, sizes: [usize; 3], parts: usize) -> Self {
        let units = [ROWS, gemm.panel()];
        while self.counts.iter().product::<usize>() < parts && self.part.iter().product::<usize>() > SMALLEST_PART {
            let mut part = self.part;
            let axis = usize::from(part[1] > units[1] && part[0] <= part[1]);
            if part[axis] <= units[axis] {
                break;
            }
            part[axis] = part[axis].div_ceil(2).next_multiple_of(units[axis]);
            self = Self::of_part(sizes, part);
        }
        self
    }
}

/// The rows, columns and depth of a part, for `matrices` products of those `sizes`.
///
/// A part packs its right operand, reads its left, and adds its sums to those of other depths. Each of these costs,
/// for one element, about as much as a few multiply-adds, and is spread over the part's extent on the third axis.
fn part<T: Float>(gemm: Gemm<T>, matrices: usize, sizes: [usize; 3], transposed_left: bool) -> [usize; 3] {
    let costs = [6.0, if transposed_left { 6.0 } else { 2.0 }, 16.0];
    let least = [4 * ROWS, 64, 256];
    let units = [ROWS, gemm.panel(), 4];
    // A shallow right operand leaves room in its block for more columns.
    let widest = Block::columns::<T>() * if 2 * sizes[2] <= DEPTH { 2 } else { 1 };
    let mut cuts = [sizes[0].div_ceil(512), sizes[1].div_ceil(widest), 1];
    loop {
        let part = [0, 1, 2].map(|axis| sizes[axis].div_ceil(cuts[axis]).max(1).next_multiple_of(units[axis]));
        let loss = |axis: usize| costs[axis] / part[axis] as f64;
        // A few threads need some parts to finish together. More are made only where they cost next to nothing.
        let bearable = match matrices * cuts.iter().product::<usize>() {
            _ if part.iter().product::<usize>() < 2 * SMALLEST_PART => 0.0,
            ..8 => 0.25,
            8..64 => 0.012,
            _ => 0.0,
        };
        let axes = (0..3).filter(|&axis| part[axis] > least[axis] && loss(axis) <= bearable);
        match axes.min_by(|&a, &b| loss(a).total_cmp(&loss(b))) {
            Some(axis) => cuts[axis] *= 2,
            None => return part,
        }
    }
}

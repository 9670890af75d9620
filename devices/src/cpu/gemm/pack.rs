//! Copies operands into the form that the tiles read.

use super::Gemm;
use crate::cpu::isa::{prefetch, vectorized};
use crate::cpu::number::Float;
use crate::cpu::transpose::transpose;

/// A strided matrix. One of its strides is 1.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Matrix<T> {
    pub start: *const T,
    pub depth: usize,
    pub width: usize,
    /// The distance between neighbours in depth, and in width.
    pub strides: [usize; 2],
}

impl<T> Matrix<T> {
    /// Up to `width` of its columns, from `first` on.
    pub fn columns(self, first: usize, width: usize) -> Self {
        Self { start: self.start.wrapping_add(first * self.strides[1]), width: width.min(self.width - first), ..self }
    }
}

impl<T: Float> Gemm<T> {
    /// Packs `right` as the rows from `first` on of a matrix of `depth` packed rows.
    ///
    /// # Safety
    /// `right` is valid, and `packed` has room for `depth * padded(right.width)` elements.
    pub unsafe fn pack(&self, right: Matrix<T>, packed: *mut T, first: usize, depth: usize) {
        let mut done = 0;
        if right.strides[1] == 1 && self.panel() == 16 {
            done = right.width / 16 * 16;
            // SAFETY: the caller's promise, for the whole panels.
            unsafe { self.deal_rows::<16>(right.columns(0, done), packed.add(first * 16), depth) };
        }
        for column in (done..right.width).step_by(self.panel()) {
            let panel = right.columns(column, self.panel());
            let width = self.padded(panel.width);
            // SAFETY: all of this stays within one panel of `packed`, and its columns of `right`.
            unsafe {
                let to = packed.add(column * depth + first * width);
                if panel.width < width {
                    to.write_bytes(0, panel.depth * width);
                }
                if panel.strides[1] == 1 {
                    self.copy_rows(panel, to, width)
                } else {
                    self.turn_columns(panel, to, width)
                }
            }
        }
    }

    /// Copies a matrix whose rows are dense to panels of `WIDTH` columns and `depth` rows. Where panels are as narrow as a
    /// cache line, going a few rows at a time reads memory faster than going panel by panel.
    ///
    /// # Safety
    /// Both are valid, and do not overlap.
    pub unsafe fn deal_rows<const WIDTH: usize>(&self, from: Matrix<T>, to: *mut T, depth: usize) {
        // Panels lie a multiple of a page apart, so single rows of all would fall into one set of the cache.
        const GROUP: usize = 8;
        let whole = from.width / WIDTH * WIDTH;
        let down = from.strides[0];
        vectorized!(self.isa, T, {
            let Matrix { start, depth: rows, width, .. } = from;
            for top in (0..rows).step_by(GROUP) {
                for column in (0..width).step_by(WIDTH) {
                    // SAFETY: the caller's promise.
                    unsafe {
                        let mut source = start.add(top * down + column);
                        let mut target = to.add(column * depth + top * WIDTH);
                        for _ in 0..GROUP.min(rows - top) {
                            prefetch(source.wrapping_add(GROUP * down));
                            if column < whole {
                                target.copy_from_nonoverlapping(source, WIDTH);
                            } else {
                                target.copy_from_nonoverlapping(source, width - whole);
                            }
                            source = source.wrapping_add(down);
                            target = target.wrapping_add(WIDTH);
                        }
                    }
                }
            }
        })
    }

    /// Copies a matrix whose rows are dense to packed rows that are `stride` apart.
    ///
    /// # Safety
    /// Both are valid, and do not overlap.
    pub unsafe fn copy_rows(&self, from: Matrix<T>, to: *mut T, stride: usize) {
        vectorized!(self.isa, T, {
            for row in 0..from.depth {
                // SAFETY: the caller's promise.
                unsafe {
                    let source = from.start.add(row * from.strides[0]);
                    let target = to.add(row * stride);
                    match from.width {
                        16 => target.copy_from_nonoverlapping(source, 16),
                        32 => target.copy_from_nonoverlapping(source, 32),
                        64 => target.copy_from_nonoverlapping(source, 64),
                        width => target.copy_from_nonoverlapping(source, width),
                    }
                }
            }
        })
    }

    /// The same, for one whose columns are dense.
    #[inline(never)]
    unsafe fn turn_columns(&self, from: Matrix<T>, to: *mut T, stride: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            transpose(self.isa, [from.width, from.depth], (from.start, from.strides[1]), |row| to.add(row * stride))
        }
    }
}

//! A weight that is packed once, as the tiles read a right operand, in the element type of its file.
//!
//! Each panel holds a few columns over the whole depth. The gradient's product needs the transpose, and takes that from
//! the same panels, so there is one copy.

use std::ops::Range;

use polyreme_core::ir::{StoredAs, Type};
use polyreme_core::ops::Op;
use polyreme_core::{DType, Result, ensure};

use super::narrow::{narrow, widen};
use crate::cpu::gemm::{Block, Gemm, Matrix, Multiply};
use crate::cpu::{Isa, Offer, Request, fallible};

/// The layout, and the op that makes it.
#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Panels {
    pub isa: Isa,
    /// Those of the weight.
    pub sizes: [usize; 2],
    /// Whether its first axis is the columns.
    pub transposed: bool,
    /// [`StoredAs::Computed`] is `f32` here.
    pub stored_as: StoredAs,
}

/// A block of a right operand, ready for the tiles.
pub(in crate::cpu) struct Packed<T> {
    pub start: *const T,
    /// The rows of each of its panels, and the first that is to be used.
    pub depth: usize,
    pub first_row: usize,
}

impl Panels {
    pub(super) fn gemm(&self) -> Gemm<f32> {
        f32::gemm(self.isa)
    }

    fn depth(&self) -> usize {
        self.sizes[usize::from(self.transposed)]
    }

    fn columns(&self) -> usize {
        self.sizes[usize::from(!self.transposed)]
    }

    /// The padded width of the panel that begins at a column.
    pub(super) fn width(&self, first: usize) -> usize {
        let gemm = self.gemm();
        gemm.padded(gemm.panel().min(self.columns() - first))
    }

    /// Where some rows of that panel lie.
    pub(super) fn elements(&self, first: usize, rows: &Range<usize>) -> Range<usize> {
        let start = first * self.depth();
        start + rows.start * self.width(first)..start + rows.end * self.width(first)
    }

    /// Those elements in `f32`: where they lie, or else in `room`.
    unsafe fn read(&self, packed: &[u8], elements: Range<usize>, room: *mut f32) -> *const f32 {
        if self.stored_as == StoredAs::Computed {
            return bytemuck::cast_slice(packed)[elements].as_ptr();
        }
        // SAFETY: the caller's promise of room.
        let wide = unsafe { std::slice::from_raw_parts_mut(room, elements.len()) };
        widen(self.stored_as, &bytemuck::cast_slice(packed)[elements], wide);
        room
    }

    /// Some rows and columns of the right operand of a product that does or does not transpose the weight.
    ///
    /// # Safety
    /// They fit a [`Block`], which `room` is. The first column is that of a panel.
    pub unsafe fn block(
        &self,
        packed: &[u8],
        transposes: bool,
        rows: Range<usize>,
        columns: Range<usize>,
        room: *mut f32,
    ) -> Packed<f32> {
        let gemm = self.gemm();
        if transposes == self.transposed && self.stored_as == StoredAs::Computed {
            let start = bytemuck::cast_slice(packed)[columns.start * self.depth()..].as_ptr();
            return Packed { start, depth: self.depth(), first_row: rows.start };
        }
        if transposes == self.transposed {
            for first in columns.clone().step_by(gemm.panel()) {
                // SAFETY: this panel's part of the block.
                unsafe {
                    self.read(packed, self.elements(first, &rows), room.add((first - columns.start) * rows.len()))
                };
            }
        } else {
            let mut widened = Block::EMPTY;
            for first in (rows.start / gemm.panel() * gemm.panel()..rows.end).step_by(gemm.panel()) {
                let own = rows.start.max(first)..rows.end.min(first + gemm.panel());
                // SAFETY: a panel is narrower than a block is deep, and `own` are rows of the block.
                unsafe {
                    let panel = self.read(packed, self.elements(first, &columns), widened.as_mut_ptr());
                    let start = panel.add(own.start - first);
                    let turned =
                        Matrix { start, depth: own.len(), width: columns.len(), strides: [1, self.width(first)] };
                    gemm.pack(turned, room, own.start - rows.start, rows.len());
                }
            }
        }
        Packed { start: room, depth: rows.len(), first_row: 0 }
    }

    fn pack(&self, weight: &[u8], is_bf16: bool, packed: &mut [u8]) -> Result<()> {
        let gemm = self.gemm();
        let strides = if self.transposed { [1, self.depth()] } else { [self.columns(), 1] };
        let element = |at: usize| match is_bf16 {
            true => bytemuck::cast_slice::<_, half::bf16>(weight)[at].to_f32(),
            false => bytemuck::cast_slice(weight)[at],
        };
        let mut panel = Vec::new();
        for first in (0..self.columns()).step_by(gemm.panel()) {
            let elements = self.elements(first, &(0..self.depth()));
            panel.clear();
            panel.resize(elements.len(), 0.0);
            for (row, line) in panel.chunks_exact_mut(self.width(first)).enumerate() {
                for (column, slot) in (first..self.columns()).zip(line) {
                    *slot = element(row * strides[0] + column * strides[1]);
                }
            }
            match self.stored_as {
                StoredAs::Computed => bytemuck::cast_slice_mut(packed)[elements].copy_from_slice(&panel),
                stored_as => narrow(stored_as, &panel, &mut bytemuck::cast_slice_mut(packed)[elements])?,
            }
        }
        Ok(())
    }
}

impl Op for Panels {
    fn name(&self) -> &str {
        "pack"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let fits = matches!(inputs[0].dtype, DType::F32 | DType::Bf16) && inputs[0].shape.sizes() == self.sizes;
        ensure!(fits, Invalid, "it takes floats of shape {:?}", self.sizes);
        let size = if self.stored_as == StoredAs::Computed { 4 } else { 2 };
        Ok(vec![Type::fixed(DType::U8, &[self.depth() * self.gemm().padded(self.columns()) * size])])
    }
}

pub(super) fn offer(request: Request) -> Offer {
    let &panels: &Panels = request.op.downcast()?;
    let is_bf16 = request.inputs[0].dtype == DType::Bf16;
    fallible(0, move |launch| {
        let packed = launch.output::<u8>(0);
        // SAFETY: the output is this kernel's.
        panels.pack(launch.input(0), is_bf16, unsafe { packed.write(0, packed.len()) })
    })
}

//! Reads the operands of a product.

use std::arch::x86_64::*;
use std::ops::Range;

use polyreme_core::DType;
use polyreme_core::device::Launch;

use super::patch::{Patch, SIDE, mask};
use crate::cpu::Isa;
use crate::cpu::isa::prefetch;
use crate::cpu::math::to_bf16;

/// Those of a tensor. They are rounded as they are read.
#[derive(Clone, Copy)]
pub enum Elements<'a> {
    Narrow(&'a [u16]),
    Wide(&'a [f32]),
}

impl<'a> Elements<'a> {
    pub fn of_input(launch: &Launch<'a>, index: usize, dtype: DType) -> Self {
        if dtype == DType::Bf16 { Self::Narrow(launch.input(index)) } else { Self::Wide(launch.input(index)) }
    }

    pub fn from(self, first: usize) -> Self {
        match self {
            Self::Narrow(all) => Self::Narrow(&all[first..]),
            Self::Wide(all) => Self::Wide(&all[first..]),
        }
    }

    /// Fills `to` with the elements from `first` on that are `stride` apart.
    pub(super) fn copy_strided(self, first: usize, stride: usize, to: &mut [u16]) {
        match self {
            Self::Narrow(all) => to.iter_mut().zip(all[first..].chunks(stride)).for_each(|(to, from)| *to = from[0]),
            Self::Wide(all) => {
                to.iter_mut().zip(all[first..].chunks(stride)).for_each(|(to, from)| *to = to_bf16(from[0]))
            }
        }
    }
}

/// Where the patches go that lie side by side along some lines.
#[derive(Clone, Copy)]
pub struct Patches {
    pub first: *mut Patch,
    pub stride: usize,
}

impl Patches {
    /// # Safety
    /// There is room for that patch.
    #[inline(always)]
    pub unsafe fn set(self, patch: usize, line: usize, elements: __m512i) {
        // SAFETY: the caller's promise.
        unsafe { self.first.add(patch * self.stride).cast::<__m512i>().add(line).write(elements) }
    }
}

/// A matrix whose rows, the lines, can be read a vector at a time.
pub trait Lines {
    /// Reads the patches `along` the 32 lines from `top` on. What lies beyond the matrix is zero.
    ///
    /// # Safety
    /// There is room for them, and the processor has AVX-512 BF16.
    unsafe fn read(&self, top: usize, along: Range<usize>, to: Patches);
}

/// How many lines ahead memory is asked for, if so many vectors of each are read. They are too short for the processor to
/// see a stream.
#[inline(always)]
pub fn lines_ahead(vectors: usize) -> usize {
    (48 / vectors.max(1)).max(4)
}

/// Lines that follow one another in memory.
#[derive(Clone, Copy)]
pub struct Dense<'a> {
    pub elements: Elements<'a>,
    pub lines: usize,
    pub len: usize,
}

impl Lines for Dense<'_> {
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    unsafe fn read(&self, top: usize, along: Range<usize>, to: Patches) {
        let ahead = lines_ahead(along.len()) * self.len;
        for line in 0..SIDE {
            let len = if top + line < self.lines { self.len } else { 0 };
            for (patch, first) in along.clone().map(|patch| patch * SIDE).enumerate() {
                let at = (top + line) * self.len + first;
                let present = mask(len.saturating_sub(first));
                // SAFETY: the masks keep it within the line, and the caller has room.
                unsafe {
                    let elements = match self.elements {
                        Elements::Narrow(all) => {
                            let start = all.as_ptr().wrapping_add(at);
                            prefetch(start.wrapping_add(ahead));
                            _mm512_maskz_loadu_epi16(present, start.cast())
                        }
                        Elements::Wide(all) => {
                            let start = all.as_ptr().wrapping_add(at);
                            prefetch(start.wrapping_add(ahead));
                            prefetch(start.wrapping_add(ahead + 16));
                            let low = _mm512_maskz_loadu_ps(present as u16, start);
                            let high = _mm512_maskz_loadu_ps((present >> 16) as u16, start.wrapping_add(16));
                            std::mem::transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low))
                        }
                    };
                    to.set(patch, line, elements);
                }
            }
        }
    }
}

/// One side of a product.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub lines: &'a dyn Lines,
    /// Whether each line runs along the depth. If not, there is one for each step of the depth.
    pub runs_deep: bool,
}

impl Operand<'_> {
    /// Has the patches of each of `outer` follow one another, and applies `arrange` to each while it is in the cache.
    unsafe fn pack(self, outer: Range<usize>, depth: Range<usize>, to: *mut Patch, arrange: impl Fn(&mut Patch)) {
        let (tops, along, strides) = if self.runs_deep {
            (outer, depth.clone(), [depth.len(), 1])
        } else {
            (depth.clone(), outer, [1, depth.len()])
        };
        for (number, top) in tops.enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                let patches = Patches { first: to.add(number * strides[0]), stride: strides[1] };
                self.lines.read(top * SIDE, along.clone(), patches);
                (0..along.len()).for_each(|patch| arrange(&mut *patches.first.add(patch * patches.stride)));
            }
        }
    }

    /// # Safety
    /// There is room for these patches, and `isa` has `bf16`.
    pub(super) unsafe fn pack_left(self, isa: Isa, rows: Range<usize>, depth: Range<usize>, to: *mut Patch) {
        // SAFETY: the caller's promise.
        unsafe {
            self.pack(rows, depth, to, |patch| {
                if !self.runs_deep {
                    patch.pair_rows();
                    patch.turn_pairs(isa);
                }
            })
        }
    }

    /// # Safety
    /// Likewise.
    pub(super) unsafe fn pack_right(self, isa: Isa, columns: Range<usize>, depth: Range<usize>, to: *mut Patch) {
        // SAFETY: the caller's promise.
        unsafe {
            self.pack(
                columns,
                depth,
                to,
                |patch| if self.runs_deep { patch.turn_pairs(isa) } else { patch.pair_rows() },
            )
        }
    }
}

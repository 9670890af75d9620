//! The core that matrix products and convolutions share.
//!
//! The right operand is packed into panels a few vectors wide. The left is read where it lies, through a pointer for
//! each row and a list of runs, so a convolution needs no matrix of patches. Each result is one chain of multiply-adds
//! in the order of the runs, whichever tile it falls in.

mod ahead;
mod pack;
mod tile;
pub(super) mod vector;

use std::mem::MaybeUninit;

use super::Isa;
use super::isa::Level;
use super::number::Float;
pub(super) use ahead::{Ahead, Prefetch};
pub(super) use pack::Matrix;
use tile::tiles;
use vector::Vector;

/// The rows of a strip: one tile, or two where the panel is wide.
pub(super) const ROWS: usize = 12;

/// The depth of a block of the right operand.
pub(super) const DEPTH: usize = 256;

/// Room for a packed block, on the stack of the thread that uses it. It stays in that core's second-level cache.
#[repr(align(64))]
pub(super) struct Block(MaybeUninit<[u8; Block::BYTES]>);

impl Block {
    pub const BYTES: usize = 128 << 10;
    pub const EMPTY: Self = Self(MaybeUninit::uninit());

    /// The columns of a block of `T`.
    pub const fn columns<T>() -> usize {
        Self::BYTES / DEPTH / size_of::<T>()
    }

    pub fn as_mut_ptr<T>(&mut self) -> *mut T {
        self.0.as_mut_ptr().cast()
    }
}

/// Evenly spaced elements of each left row, and the rows of the packed matrix that they meet.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Run {
    pub offset: usize,
    pub len: usize,
    pub first_row: usize,
}

/// What happens to the sums before they are stored, in this order.
#[derive(Clone, Copy)]
pub(super) struct Finish<T> {
    /// Whether what the result held before is added.
    pub adds: bool,
    /// One row that is added to all.
    pub bias: Option<*const T>,
}

/// Up to [`ROWS`] rows of a product.
pub(super) struct Strip<'a, T> {
    pub rows: usize,
    /// Past `rows`, these repeat a valid row.
    pub left: [*const T; ROWS],
    pub runs: &'a [Run],
    /// The distance between the elements of a run.
    pub step: usize,
    pub prefetch: Prefetch<'a>,
    pub results: [*mut T; ROWS],
    pub finish: Finish<T>,
}

/// A pointer for each row of a strip of `rows` rows.
#[inline(always)]
pub(super) fn each_row<P>(rows: usize, pointer: impl Fn(usize) -> P) -> [P; ROWS] {
    std::array::from_fn(|row| pointer(row.min(rows - 1)))
}

type Tile<T> = unsafe fn(&Strip<T>, *const T, usize, usize);

/// The tiles of one instruction set.
#[derive(Clone, Copy)]
pub(super) struct Gemm<T: 'static> {
    isa: Isa,
    lanes: usize,
    /// For panels of one vector, two, and so on.
    tiles: &'static [Tile<T>],
}

/// A type that has tiles.
pub(super) trait Multiply: Float {
    fn gemm(isa: Isa) -> Gemm<Self>;
}

macro_rules! gemm {
    ($isa:expr, $(#[$features:meta])? $vector:ty, $($vectors:literal),+) => {{
        $(#[$features])?
        unsafe fn compiled<const VECTORS: usize>(
            strip: &Strip<<$vector as Vector>::Item>,
            panel: *const <$vector as Vector>::Item,
            first: usize,
            columns: usize,
        ) {
            // SAFETY: the caller's promise; and the `Isa` that chose this function has its features.
            unsafe { tiles::<$vector, VECTORS>(strip, panel, first, columns) }
        }
        Gemm { isa: $isa, lanes: <$vector>::LANES, tiles: &[$(compiled::<$vectors>),+] }
    }};
}

macro_rules! multiply {
    ($type:ty, $avx512:ident, $avx2:ident, $neon:ident) => {
        impl Multiply for $type {
            fn gemm(isa: Isa) -> Gemm<Self> {
                match isa.level() {
                    #[cfg(target_arch = "x86_64")]
                    Level::Avx512 => gemm!(
                        isa,
                        #[target_feature(enable = "avx512f")]
                        std::arch::x86_64::$avx512,
                        1,
                        2,
                        3,
                        4
                    ),
                    #[cfg(target_arch = "x86_64")]
                    Level::Avx2 => gemm!(
                        isa,
                        #[target_feature(enable = "avx2,fma")]
                        std::arch::x86_64::$avx2,
                        1,
                        2
                    ),
                    #[cfg(target_arch = "aarch64")]
                    Level::Neon => gemm!(
                        isa,
                        #[target_feature(enable = "neon")]
                        std::arch::aarch64::$neon,
                        1,
                        2,
                        3,
                        4
                    ),
                    Level::Portable => gemm!(isa, [$type; 16 / size_of::<$type>()], 1, 2),
                }
            }
        }
    };
}

multiply!(f32, __m512, __m256, float32x4_t);
multiply!(f64, __m512d, __m256d, float64x2_t);

impl<T: Float> Gemm<T> {
    /// The columns of a whole panel.
    pub fn panel(&self) -> usize {
        self.lanes * self.tiles.len()
    }

    /// The vectors of a whole panel.
    pub fn vectors(&self) -> usize {
        self.tiles.len()
    }

    /// The elements that each row of a packed matrix takes.
    pub fn padded(&self, columns: usize) -> usize {
        columns.next_multiple_of(self.lanes)
    }

    /// Multiplies a strip by a packed matrix of `depth` by `columns`.
    ///
    /// # Safety
    /// The runs lie within `depth`, and are valid in each left row. Each result row, and the bias, has
    /// `columns` elements, and no other thread uses those results.
    #[inline(always)]
    pub unsafe fn multiply(&self, strip: &Strip<T>, packed: *const T, depth: usize, columns: usize) {
        let panel = self.panel();
        let mut first = 0;
        while first < columns {
            let own = panel.min(columns - first);
            let vectors = if own == panel { self.tiles.len() } else { own.div_ceil(self.lanes) };
            // SAFETY: the caller's promise, for one panel.
            unsafe { self.tiles[vectors - 1](strip, packed.add(first * depth), first, own) };
            first += panel;
        }
    }
}

/// Rows that lie in place, as the left operand of a product.
#[derive(Clone, Copy)]
pub(super) struct Left<T> {
    pub start: *const T,
    pub rows: usize,
    pub depth: usize,
    /// The distance between two rows, and between two elements of one.
    pub across: usize,
    pub step: usize,
}

/// Where the rows of a product go.
#[derive(Clone, Copy)]
pub(super) struct Target<T> {
    pub start: *mut T,
    pub columns: usize,
    /// The distance between two rows.
    pub across: usize,
    /// Whether what they held before is added.
    pub adds: bool,
}

impl<T: Float> Gemm<T> {
    /// Multiplies rows by the first `left.depth` rows of a packed matrix that has `depth`.
    ///
    /// # Safety
    /// As for [`Self::multiply`]. `target.columns` is all of the packed matrix's, or whole panels of them.
    #[inline]
    pub unsafe fn multiply_rows(&self, left: Left<T>, packed: *const T, depth: usize, target: Target<T>) {
        for top in (0..left.rows).step_by(ROWS) {
            let rows = ROWS.min(left.rows - top);
            let strip = Strip {
                rows,
                left: each_row(rows, |row| left.start.wrapping_add((top + row) * left.across)),
                runs: &[Run { offset: 0, len: left.depth, first_row: 0 }],
                step: left.step,
                prefetch: Prefetch::Nothing,
                results: each_row(rows, |row| target.start.wrapping_add((top + row) * target.across)),
                finish: Finish { adds: target.adds, bias: None },
            };
            // SAFETY: the caller's promise.
            unsafe { self.multiply(&strip, packed, depth, target.columns) };
        }
    }
}

//! The innermost product, of a row of patches by a column of them, and where its sums go.

use std::arch::asm;
use std::arch::x86_64::*;
use std::marker::PhantomData;
use std::mem::transmute;
use std::ops::Range;
use std::sync::LazyLock;

use polyreme_core::DType;
use polyreme_core::device::{Buffer, Launch};

use super::patch::{Patch, SIDE, mask};
use crate::cpu::Isa;
use crate::cpu::isa::prefetch;
use crate::cpu::walk::Walk;

/// Those of a patch of the result, with two vectors for each row.
#[repr(transparent)]
pub struct Sums([[__m512; 2]; SIDE]);

/// Whether the processor has AMX for `bf16`, and the system lets this process use it.
pub fn has_amx() -> bool {
    static HAS_AMX: LazyLock<bool> = LazyLock::new(|| {
        const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
        // SAFETY: every x86-64 has the instruction, and one with AVX-512 has this leaf.
        #[allow(unused_unsafe, reason = "it is safe in newer versions of Rust")]
        let features = unsafe { __cpuid_count(7, 0) }.edx;
        features & BF16_AND_TILES == BF16_AND_TILES && is_amx_permitted()
    });
    *HAS_AMX
}

#[cfg(target_os = "linux")]
fn is_amx_permitted() -> bool {
    const REQUEST_PERMISSION: libc::c_long = 0x1023;
    const TILE_DATA: libc::c_long = 18;
    // SAFETY: it only lets the kernel keep more state for the threads that use the tiles.
    unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_amx_permitted() -> bool {
    false
}

/// This thread's unit for products. With AMX, it has its eight registers set up as 16 rows of 64 bytes.
pub struct Tiles {
    has_amx: bool,
    thread: PhantomData<*const ()>,
}

impl Tiles {
    pub fn new(isa: Isa) -> Self {
        if isa.has_amx() {
            let mut configuration = [0u8; 64];
            configuration[0] = 1;
            for register in 0..8 {
                configuration[16 + 2 * register] = 64;
                configuration[48 + register] = 16;
            }
            // SAFETY: it has AMX, and nothing else of this thread's is in those registers.
            unsafe { asm!("ldtilecfg [{}]", in(reg) configuration.as_ptr(), options(nostack, readonly)) };
        }
        Self { has_amx: isa.has_amx(), thread: PhantomData }
    }

    /// # Safety
    /// Both operands have `depth` patches, and `sums` is valid, and written before if it `adds`.
    #[inline]
    pub unsafe fn multiply(&self, left: *const Patch, right: *const Patch, depth: usize, sums: *mut Sums, adds: bool) {
        // SAFETY: the caller's promise, and that of the `Isa`.
        unsafe {
            if self.has_amx {
                by_tiles(left, right, depth, sums, adds)
            } else {
                by_vectors(left, right, depth, sums, adds)
            }
        }
    }
}

impl Drop for Tiles {
    fn drop(&mut self) {
        if self.has_amx {
            // SAFETY: it has AMX. This spares each later switch of threads the saving of 8 KiB.
            unsafe { asm!("tilerelease", options(nostack, nomem)) };
        }
    }
}

/// Registers 0 to 3 hold the quarters of the sums, 4 and 5 the halves of the left patch, and 6 and 7 those of the right.
/// The compiler itself never uses them.
#[inline]
unsafe fn by_tiles(left: *const Patch, right: *const Patch, depth: usize, sums: *mut Sums, adds: bool) {
    // SAFETY: the caller's promise.
    unsafe {
        if adds {
            asm!(
                "tileloadd tmm0, [{sums} + {row}]",
                "tileloadd tmm1, [{sums} + {row} + 64]",
                "tileloadd tmm2, [{sums} + {row} + 2048]",
                "tileloadd tmm3, [{sums} + {row} + 2112]",
                sums = in(reg) sums, row = in(reg) 128usize, options(nostack, readonly),
            );
        } else {
            asm!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3", options(nostack, nomem));
        }
        for patch in 0..depth {
            // The right patches only pass through, so that the left ones stay in the first-level cache.
            asm!(
                "tileloadd tmm4, [{left} + {row}]",
                "tileloaddt1 tmm6, [{right} + {row}]",
                "tdpbf16ps tmm0, tmm4, tmm6",
                "tileloaddt1 tmm7, [{right} + {row} + 1024]",
                "tdpbf16ps tmm1, tmm4, tmm7",
                "tileloadd tmm5, [{left} + {row} + 1024]",
                "tdpbf16ps tmm2, tmm5, tmm6",
                "tdpbf16ps tmm3, tmm5, tmm7",
                left = in(reg) left.add(patch), right = in(reg) right.add(patch), row = in(reg) 64usize,
                options(nostack, readonly),
            );
        }
        asm!(
            "tilestored [{sums} + {row}], tmm0",
            "tilestored [{sums} + {row} + 64], tmm1",
            "tilestored [{sums} + {row} + 2048], tmm2",
            "tilestored [{sums} + {row} + 2112], tmm3",
            sums = in(reg) sums, row = in(reg) 128usize, options(nostack),
        );
    }
}

// The sums stay in registers only while each loop over them has constant bounds, and so is unrolled.
#[allow(clippy::needless_range_loop)]
#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn by_vectors(left: *const Patch, right: *const Patch, depth: usize, sums: *mut Sums, adds: bool) {
    const ROWS: usize = 8;
    /// So many patches of the right operand stay in the first-level cache while all rows pass.
    const LAYER: usize = 8;
    for front in (0..depth.max(1)).step_by(LAYER) {
        for top in (0..SIDE).step_by(ROWS) {
            // SAFETY: the caller's promise; and any bits are `bf16`.
            unsafe {
                let stored = sums.cast::<[__m512; 2]>().add(top).cast::<[[__m512; 2]; ROWS]>();
                let mut own = if adds || front > 0 { stored.read() } else { [[_mm512_setzero_ps(); 2]; ROWS] };
                for patch in front..depth.min(front + LAYER) {
                    let rows = left.add(patch).cast::<[i32; 16]>().add(top);
                    let right = &(*right.add(patch)).0;
                    for pair in 0..16 {
                        let halves = [right[pair], right[16 + pair]].map(|half| transmute::<__m512i, __m512bh>(half));
                        for row in 0..ROWS {
                            let factor = transmute::<__m512i, __m512bh>(_mm512_set1_epi32((*rows.add(row))[pair]));
                            own[row][0] = _mm512_dpbf16_ps(own[row][0], factor, halves[0]);
                            own[row][1] = _mm512_dpbf16_ps(own[row][1], factor, halves[1]);
                        }
                    }
                }
                stored.write(own);
            }
        }
    }
}

/// Multiplies patches that lie in the first-level cache, and gives the arithmetic of that.
pub fn peak_loop(isa: Isa) -> usize {
    const DEPTH: usize = 4;
    const ROUNDS: usize = 256;
    assert!(isa.has_bf16());
    // SAFETY: zeros are valid vectors.
    let (patches, mut sums): ([Patch; DEPTH], Sums) = unsafe { std::mem::zeroed() };
    let tiles = Tiles::new(isa);
    for _ in 0..ROUNDS {
        let patches = std::hint::black_box(patches.as_ptr());
        // SAFETY: there are so many patches.
        unsafe { tiles.multiply(patches, patches, DEPTH, std::hint::black_box(&mut sums), true) };
    }
    2 * ROUNDS * DEPTH * SIDE.pow(3)
}

/// Where the rows of a result go.
#[derive(Clone, Copy)]
pub struct Sink<'a> {
    start: *mut u8,
    is_narrow: bool,
    /// The elements of a row.
    row: usize,
    /// Which row each is, unless they follow one another.
    pub rows: Option<&'a Walk>,
    /// One row that is added to all.
    pub bias: Option<&'a [f32]>,
    /// Whether what the result held before is added. It is then `f32`.
    pub adds: bool,
}

// SAFETY: writing through it is an unsafe call, whose caller rules out races.
unsafe impl Sync for Sink<'_> {}

impl Sink<'_> {
    pub fn of_f32(result: Buffer<f32>, row: usize) -> Self {
        Self { start: result.as_ptr().cast(), is_narrow: false, row, rows: None, bias: None, adds: false }
    }

    /// The first output of a kernel, from an element on.
    pub fn of_output(launch: &Launch, dtype: DType, first: usize, row: usize) -> Self {
        let start = launch.output::<u8>(0).as_ptr().wrapping_add(first * dtype.size());
        Self { start, is_narrow: dtype == DType::Bf16, row, rows: None, bias: None, adds: false }
    }

    /// Asks for the patch at this row and column, if its rows follow one another.
    #[inline(always)]
    pub(super) fn prefetch(&self, top: usize, first: usize) {
        if self.rows.is_none_or(Walk::is_dense) {
            let size = if self.is_narrow { 2 } else { 4 };
            for row in top..top + SIDE {
                let start = self.start.wrapping_add((row * self.row + first) * size);
                prefetch(start);
                prefetch(start.wrapping_add(SIDE * size - 1));
            }
        }
    }

    /// Writes up to 32 elements.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    unsafe fn store(&self, row: usize, columns: Range<usize>, mut sums: [__m512; 2]) {
        let present = mask(columns.len());
        let masks = [present as u16, (present >> 16) as u16];
        let at = row * self.row + columns.start;
        let wide = self.start.cast::<f32>().wrapping_add(at);
        // SAFETY: the caller's promise; and the masks keep it within these columns.
        unsafe {
            for half in 0..2 {
                if self.adds {
                    sums[half] =
                        _mm512_add_ps(sums[half], _mm512_maskz_loadu_ps(masks[half], wide.wrapping_add(16 * half)));
                }
                if let Some(bias) = self.bias {
                    let bias = bias.as_ptr().wrapping_add(columns.start + 16 * half);
                    sums[half] = _mm512_add_ps(sums[half], _mm512_maskz_loadu_ps(masks[half], bias));
                }
            }
            if self.is_narrow {
                let narrow = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(sums[1], sums[0]));
                _mm512_mask_storeu_epi16(self.start.cast::<i16>().add(at), present, narrow);
            } else {
                _mm512_mask_storeu_ps(wide, masks[0], sums[0]);
                _mm512_mask_storeu_ps(wide.wrapping_add(16), masks[1], sums[1]);
            }
        }
    }

    /// # Safety
    /// The result has these rows and columns, which nothing else uses, and the processor has AVX-512 BF16.
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub(super) unsafe fn write(&self, sums: &Sums, rows: Range<usize>, columns: Range<usize>) {
        let mut places: [usize; SIDE] = std::array::from_fn(|row| rows.start + row);
        if let Some(walk) = self.rows {
            walk.offsets(rows.start, &mut places[..rows.len()]);
        }
        for (&row, &sums) in places[..rows.len()].iter().zip(&sums.0) {
            // SAFETY: the caller's promise.
            unsafe { self.store(row, columns.clone(), sums) };
        }
    }

    /// Writes a row as the sum of so many `shares`, which lie `stride` apart.
    ///
    /// # Safety
    /// Likewise, and the shares are valid.
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub(super) unsafe fn write_total(
        &self,
        row: usize,
        columns: usize,
        first: *const f32,
        shares: usize,
        stride: usize,
    ) {
        let row = self.rows.map_or(row, |walk| walk.offset(row));
        for start in (0..columns).step_by(SIDE) {
            let present = mask(columns - start);
            let mut sums = [_mm512_setzero_ps(); 2];
            // SAFETY: the caller's promise.
            unsafe {
                for share in 0..shares {
                    let terms = first.add(share * stride + start);
                    sums[0] = _mm512_add_ps(sums[0], _mm512_maskz_loadu_ps(present as u16, terms));
                    sums[1] =
                        _mm512_add_ps(sums[1], _mm512_maskz_loadu_ps((present >> 16) as u16, terms.wrapping_add(16)));
                }
                self.store(row, start..columns.min(start + SIDE), sums);
            }
        }
    }
}

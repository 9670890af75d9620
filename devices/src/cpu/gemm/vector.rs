//! The few vector operations that the matrix tile needs, for each instruction set.

use crate::cpu::number::{Float, Number};

/// # Safety
/// Every method needs the instruction set of its type, and those that load and store need valid elements.
pub(in crate::cpu) trait Vector: Copy {
    type Item: Float;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Item>();

    unsafe fn splat(item: Self::Item) -> Self;
    unsafe fn plus(self, other: Self) -> Self;
    /// `self + a * b`.
    unsafe fn plus_product(self, a: Self, b: Self) -> Self;

    #[inline(always)]
    unsafe fn load(from: *const Self::Item) -> Self {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    /// Only the first `lanes` are read, and the others are zero.
    #[inline(always)]
    unsafe fn load_first(from: *const Self::Item, lanes: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            if lanes == Self::LANES {
                return Self::load(from);
            }
            let mut vector = Self::splat(Self::Item::ZERO);
            copy_few(from, (&raw mut vector).cast(), lanes);
            vector
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut Self::Item, lanes: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if lanes == Self::LANES {
                return to.cast::<Self>().write_unaligned(self);
            }
            copy_few((&raw const self).cast(), to, lanes);
        }
    }
}

/// Copies fewer than 16 elements, in less time than a call would take.
#[inline(always)]
unsafe fn copy_few<T>(from: *const T, to: *mut T, count: usize) {
    for piece in [8, 4, 2, 1] {
        if count & piece != 0 {
            let done = count & !(2 * piece - 1);
            // SAFETY: the caller's promise.
            unsafe { to.add(done).copy_from_nonoverlapping(from.add(done), piece) };
        }
    }
}

/// Plain arrays, for the compiler to vectorise as it can. The multiplication rounds by itself.
impl<T: Float, const N: usize> Vector for [T; N] {
    type Item = T;

    #[inline(always)]
    unsafe fn splat(item: T) -> Self {
        [item; N]
    }

    #[inline(always)]
    unsafe fn plus(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] + other[lane])
    }

    #[inline(always)]
    unsafe fn plus_product(self, a: Self, b: Self) -> Self {
        std::array::from_fn(|lane| self[lane] + a[lane] * b[lane])
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($vector:ty, $item:ty, $splat:ident, $add:ident, |$sum:ident, $a:ident, $b:ident| $fused:expr) => {
        impl Vector for $vector {
            type Item = $item;

            #[inline(always)]
            unsafe fn splat(item: $item) -> Self {
                // SAFETY: the caller's promise.
                unsafe { $splat(item) }
            }

            #[inline(always)]
            unsafe fn plus(self, other: Self) -> Self {
                // SAFETY: the caller's promise.
                unsafe { $add(self, other) }
            }

            #[inline(always)]
            unsafe fn plus_product(self, $a: Self, $b: Self) -> Self {
                let $sum = self;
                // SAFETY: the caller's promise.
                unsafe { $fused }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Vector;

    intrinsics!(__m256, f32, _mm256_set1_ps, _mm256_add_ps, |sum, a, b| _mm256_fmadd_ps(a, b, sum));
    intrinsics!(__m256d, f64, _mm256_set1_pd, _mm256_add_pd, |sum, a, b| _mm256_fmadd_pd(a, b, sum));
    intrinsics!(__m512, f32, _mm512_set1_ps, _mm512_add_ps, |sum, a, b| _mm512_fmadd_ps(a, b, sum));
    intrinsics!(__m512d, f64, _mm512_set1_pd, _mm512_add_pd, |sum, a, b| _mm512_fmadd_pd(a, b, sum));
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use super::Vector;

    intrinsics!(float32x4_t, f32, vdupq_n_f32, vaddq_f32, |sum, a, b| vfmaq_f32(sum, a, b));
    intrinsics!(float64x2_t, f64, vdupq_n_f64, vaddq_f64, |sum, a, b| vfmaq_f64(sum, a, b));
}

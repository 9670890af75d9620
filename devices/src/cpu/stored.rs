//! How numbers lie in memory, for kernels that compute `bf16` in `f32` as they go.

use bytemuck::Pod;
use half::bf16;

use super::math::{from_bf16, to_bf16};
use super::number::Float;

pub(super) trait Stored: Pod + Send + Sync {
    /// What it is computed in.
    type Wide: Float;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

impl<T: Float> Stored for T {
    type Wide = T;

    #[inline(always)]
    fn widen(self) -> T {
        self
    }

    #[inline(always)]
    fn narrow(wide: T) -> T {
        wide
    }
}

impl Stored for bf16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        from_bf16(self.to_bits())
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        Self::from_bits(to_bf16(wide))
    }
}

//! Enlarges images.

use polyreme_core::ensure;

use crate::{Array, Result, Tensor};

/// Makes each spatial axis so many times as long.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Upsample {
    factor: usize,
    is_linear: bool,
}

impl Upsample {
    /// By repeating each element.
    pub fn nearest(factor: usize) -> Self {
        Self { factor, is_linear: false }
    }

    /// By interpolating along each axis, as PyTorch's `bilinear` does without `align_corners`.
    pub fn linear(factor: usize) -> Self {
        Self { factor, is_linear: true }
    }

    /// Applies it to `[batch, channels, spatial axes..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let origin = x.graph().origin();
        ensure!(x.rank() > 2, Invalid, "an image is [batch, channels] and spatial axes, not {}{origin}", x.ty());
        ensure!(self.factor > 0, Invalid, "the factor of upsampling must be at least 1{origin}");
        let mut y = x.clone();
        for axis in 2..x.rank() {
            y = self.along(&y, axis)?;
        }
        Ok(y)
    }

    #[track_caller]
    fn along(&self, x: &Tensor, axis: usize) -> Result<Tensor> {
        let size = x.size(axis as isize)?;
        let len = size * self.factor;
        let take = |position: &dyn Fn(usize) -> usize| {
            let positions = Vec::from_iter((0..len).map(|at| position(at).min(size - 1) as i64));
            x.take(axis as isize, &Array::new(&[len], &positions)?.into())
        };
        if !self.is_linear {
            return take(&|at| at / self.factor);
        }

        let source = |at: usize| ((at as f64 + 0.5) / self.factor as f64 - 0.5).max(0.0);
        let before = take(&|at| source(at) as usize)?;
        let after = take(&|at| source(at) as usize + 1)?;
        let mut shape = vec![1; x.rank() - axis];
        shape[0] = len;
        let shares = Array::from_f64s(x.dtype(), &shape, &Vec::from_iter((0..len).map(|at| source(at).fract())))?;
        ((after - &before)? * Tensor::from(shares))? + before
    }
}

//! The activations that only let a number through or not.

use polyreme_core::ops::{Binary, Unary};

use super::number::{Float, Number};

#[inline(always)]
pub(super) fn relu<T: Number>(x: T) -> T {
    relu_grad(x, x)
}

#[inline(always)]
pub(super) fn relu_grad<T: Number>(g: T, y: T) -> T {
    if y <= T::ZERO { T::ZERO } else { g }
}

/// One of them as its bounds, so that one loop serves all. A missing bound is NaN, which nothing reaches.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gate {
    low: f32,
    high: f32,
}

impl Gate {
    pub const OPEN: Self = Self { low: f32::NAN, high: f32::NAN };
    pub const RELU: Self = Self { low: 0.0, high: f32::NAN };
    pub const RELU6: Self = Self { low: 0.0, high: 6.0 };

    pub fn of(activation: Unary) -> Option<Self> {
        match activation {
            Unary::Relu => Some(Self::RELU),
            Unary::Relu6 => Some(Self::RELU6),
            _ => None,
        }
    }

    /// The activation that an op is the gradient of.
    pub fn activation_of(gradient: Binary) -> Option<Unary> {
        match gradient {
            Binary::ReluGrad => Some(Unary::Relu),
            Binary::Relu6Grad => Some(Unary::Relu6),
            _ => None,
        }
    }

    #[inline(always)]
    fn bounds<T: Float>(self) -> [T; 2] {
        [T::from_f64(self.low.into()), T::from_f64(self.high.into())]
    }

    #[inline(always)]
    pub fn apply<T: Float>(self, x: T) -> T {
        let [low, high] = self.bounds();
        let raised = if x <= low { low } else { x };
        if x >= high { high } else { raised }
    }

    /// What it passes back of a gradient, given its input or its result.
    #[inline(always)]
    pub fn gradient<T: Float>(self, g: T, at: T) -> T {
        let [low, high] = self.bounds::<T>();
        if (at <= low) | (at >= high) { T::ZERO } else { g }
    }
}

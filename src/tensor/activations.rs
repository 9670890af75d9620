//! The activations that are a few other ops.

use crate::{Result, Tensor};

impl Tensor {
    /// Between two bounds. An element on one keeps its gradient.
    #[track_caller]
    pub fn clamp(&self, low: f64, high: f64) -> Result<Self> {
        let raised = self.less(low)?.equal(Self::scalar(false))?.where_cond(self, low)?;
        raised.greater(high)?.equal(Self::scalar(false))?.where_cond(&raised, high)
    }

    /// `x` where that is positive, and else `slope · x`.
    #[track_caller]
    pub fn leaky_relu(&self, slope: f64) -> Result<Self> {
        self.greater(0)?.where_cond(self, (self * slope)?)
    }

    /// `x` where that is positive, and else `alpha · (exp(x) - 1)`.
    #[track_caller]
    pub fn elu(&self, alpha: f64) -> Result<Self> {
        let is_positive = self.greater(0)?;
        // Large numbers must not reach the exponential, whose gradient would be NaN there.
        let negative = self.less_equal(0)?.where_cond(self, (self * 0)?)?;
        is_positive.where_cond(self, ((negative.exp()? - 1)? * alpha)?)
    }

    /// `relu6(x + 3) / 6`.
    #[track_caller]
    pub fn hard_sigmoid(&self) -> Result<Self> {
        (self + 3)?.relu6()? / 6
    }

    /// `x · hard_sigmoid(x)`.
    #[track_caller]
    pub fn hard_swish(&self) -> Result<Self> {
        self * self.hard_sigmoid()?
    }

    /// `x · tanh(softplus(x))`.
    #[track_caller]
    pub fn mish(&self) -> Result<Self> {
        self * self.softplus()?.tanh()?
    }
}

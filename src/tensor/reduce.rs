//! Ops that combine the elements along axes. The axes go; [`Tensor::unsqueeze`] brings one back.

use polyreme_core::ops::{ArgExtreme, CumSum, Reduction, Softmax};

use crate::{Result, Tensor};

impl Tensor {
    /// The sum along `axes`, which the result does not have.
    #[track_caller]
    pub fn sum(&self, axes: &[isize]) -> Result<Self> {
        self.reduce(Reduction::Sum, axes)
    }

    /// The largest along `axes`, or NaN if there is one. Ties share the gradient.
    #[track_caller]
    pub fn max(&self, axes: &[isize]) -> Result<Self> {
        self.reduce(Reduction::Max, axes)
    }

    /// The smallest along `axes`, or NaN if there is one. Ties share the gradient.
    #[track_caller]
    pub fn min(&self, axes: &[isize]) -> Result<Self> {
        self.reduce(Reduction::Min, axes)
    }

    /// The mean along `axes`, which the result does not have.
    #[track_caller]
    pub fn mean(&self, axes: &[isize]) -> Result<Self> {
        let axes = self.axes(axes)?;
        self.record(&[], |b, x| b.mean(x[0], &axes, false))
    }

    /// The sum of all elements.
    #[track_caller]
    pub fn sum_all(&self) -> Result<Self> {
        self.record(&[], |b, x| b.reduce_all(Reduction::Sum, x[0]))
    }

    /// The mean of all elements.
    #[track_caller]
    pub fn mean_all(&self) -> Result<Self> {
        self.mean(&(0..self.rank() as isize).collect::<Vec<_>>())
    }

    /// The position of the first largest element along `axis`, as `i64`.
    #[track_caller]
    pub fn argmax(&self, axis: isize) -> Result<Self> {
        self.apply(ArgExtreme { axis: self.axis(axis)?, largest: true, last: false, keep: false }, &[])
    }

    /// Running sums along `axis`.
    #[track_caller]
    pub fn cumsum(&self, axis: isize) -> Result<Self> {
        self.apply(CumSum { axis: self.axis(axis)?, reverse: false, exclusive: false }, &[])
    }

    /// Exponentials that add up to 1 along `axis`.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        self.normalized(axis, Softmax { log: false })
    }

    /// The logarithm of [`Self::softmax`], without its underflow.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Result<Self> {
        self.normalized(axis, Softmax { log: true })
    }

    #[track_caller]
    fn normalized(&self, axis: isize, op: Softmax) -> Result<Self> {
        let axis = self.axis(axis)?;
        self.record(&[], |b, x| b.on_last_axis(x[0], axis, |b, x| b.apply(op, &[x])))
    }

    #[track_caller]
    fn reduce(&self, reduction: Reduction, axes: &[isize]) -> Result<Self> {
        let axes = self.axes(axes)?;
        self.record(&[], |b, x| b.reduce(reduction, x[0], &axes, false))
    }
}

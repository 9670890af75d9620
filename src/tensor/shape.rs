//! Ops that rearrange, cut and join.

use polyreme_core::error;
use polyreme_core::ops::{Broadcast, Concat, Gather, Reshape, Slice, Split, Transpose};

use crate::{Dim, Result, Tensor};

impl Tensor {
    /// The same elements under another shape. One axis may be [`Dim::Unknown`], and takes what is left.
    #[track_caller]
    pub fn reshape(&self, shape: &[Dim]) -> Result<Self> {
        if self.shape() == shape { Ok(self.clone()) } else { self.apply(Reshape { shape: shape.into() }, &[]) }
    }

    /// Joins the axes from `first` on into one.
    #[track_caller]
    pub fn flatten(&self, first: isize) -> Result<Self> {
        let mut shape = self.shape();
        let joined: Option<usize> = shape.drain(self.axis(first)?..).map(Dim::fixed).product();
        shape.push(joined.map_or(Dim::Unknown, Dim::Fixed));
        self.reshape(&shape)
    }

    /// Adds an axis of size 1, which is axis `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Result<Self> {
        let mut shape = self.shape();
        let last = axis == -1 || axis == shape.len() as isize;
        shape.insert(if last { shape.len() } else { self.axis(axis + isize::from(axis < 0))? }, Dim::Fixed(1));
        self.reshape(&shape)
    }

    /// Reorders the axes: axis `i` of the result is `axes[i]` of this tensor.
    #[track_caller]
    pub fn permute(&self, axes: &[isize]) -> Result<Self> {
        self.apply(Transpose { axes: self.axes(axes)? }, &[])
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(&self, one: isize, other: isize) -> Result<Self> {
        let mut axes: Vec<usize> = (0..self.rank()).collect();
        axes.swap(self.axis(one)?, self.axis(other)?);
        self.apply(Transpose { axes }, &[])
    }

    /// Repeats the tensor along new leading axes and along its axes of size 1.
    #[track_caller]
    pub fn broadcast(&self, shape: &[Dim]) -> Result<Self> {
        self.apply(Broadcast { shape: shape.into() }, &[])
    }

    /// The `len` positions of `axis` from `start`.
    #[track_caller]
    pub fn narrow(&self, axis: isize, start: usize, len: usize) -> Result<Self> {
        self.apply(Slice::run(self.axis(axis)?, start, len), &[])
    }

    /// Cuts `axis` into consecutive parts of the given sizes.
    #[track_caller]
    pub fn split(&self, axis: isize, sizes: &[usize]) -> Result<Vec<Self>> {
        let op = Split { axis: self.axis(axis)?, sizes: sizes.into() };
        self.record_all(&[], |b, x| b.apply_all(op, x))
    }

    /// Joins tensors along `axis`.
    #[track_caller]
    pub fn concat(parts: &[&Self], axis: isize) -> Result<Self> {
        let (first, others) = parts.split_first().ok_or_else(|| error!(Invalid, "concat needs at least one tensor"))?;
        first.apply(Concat { axis: first.axis(axis)? }, others)
    }

    /// Picks the `i64` `positions` of `axis`, which their axes replace, as NumPy's `take` does.
    /// One out of range is an error when it runs.
    #[track_caller]
    pub fn take(&self, axis: isize, positions: &Self) -> Result<Self> {
        self.apply(Gather { axis: self.axis(axis)?, from_end: false }, &[positions])
    }
}

//! The geometry that convolution and pooling share.
//!
//! Both take images channels-last: `[batch, spatial axes.., channels]`. A channels-first model transposes around each,
//! and the simplify pass cancels the transposes between them.

use std::fmt;

use crate::ir::{Dim, Shape, Type};
use crate::{Result, ensure};

/// How a window slides along one axis.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct WindowAxis {
    /// The number of taps.
    pub size: usize,
    /// The distance between two windows.
    pub stride: usize,
    /// The distance between two taps.
    pub dilation: usize,
    /// The padding before the first position and after the last.
    pub padding: [usize; 2],
}

impl WindowAxis {
    /// A window of one tap, which changes nothing.
    pub const POINT: Self = Self { size: 1, stride: 1, dilation: 1, padding: [0, 0] };

    /// The distance from the first tap to just past the last.
    pub fn span(&self) -> usize {
        (self.size - 1) * self.dilation + 1
    }
}

impl fmt::Debug for WindowAxis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "size {} stride {} dilation {} padding {:?}", self.size, self.stride, self.dilation, self.padding)
    }
}

/// How a window slides over an image of one to three spatial axes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    /// One entry for each spatial axis.
    pub axes: Vec<WindowAxis>,
    /// Whether a last window that overhangs the padding counts, provided that it starts inside the image.
    pub ceil: bool,
}

impl Window {
    /// A window that is alike on `rank` axes.
    pub fn uniform(rank: usize, size: usize, stride: usize, padding: usize) -> Self {
        Self { axes: vec![WindowAxis { size, stride, dilation: 1, padding: [padding; 2] }; rank], ceil: false }
    }

    /// The number of taps.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// The shape of the output for `image`, with the given channels.
    pub(super) fn output(&self, image: &Type, channels: Option<Dim>) -> Result<Shape> {
        const MAX: usize = 1 << 20;
        let rank = self.axes.len();
        ensure!((1..=3).contains(&rank), Invalid, "a window must have 1 to 3 axes, not {rank}");
        ensure!(image.rank() == rank + 2, Invalid, "the input needs a batch axis, a channel axis and {rank} more");
        let mut shape = image.shape.clone();
        for (dim, axis) in shape[1..].iter_mut().zip(&self.axes) {
            let WindowAxis { size, stride, dilation, padding: [before, after] } = *axis;
            let sane = [size, stride, dilation].iter().all(|n| (1..MAX).contains(n)) && before.max(after) < MAX;
            ensure!(sane, Invalid, "size, stride and dilation must be positive, and all below {MAX}: {axis:?}");
            let Some(len) = dim.fixed() else {
                *dim = Dim::Unknown;
                continue;
            };
            let span = axis.span();
            let padded = len + before + after;
            let overhang = if self.ceil { stride - 1 } else { 0 };
            ensure!(
                span <= padded + overhang,
                Invalid,
                "a window of {span} does not fit an axis of {padded} with padding"
            );
            let count = (padded + overhang - span) / stride + 1;
            *dim = Dim::Fixed(count - usize::from(self.ceil && (count - 1) * stride >= len + before));
        }
        shape[rank + 1] = channels.unwrap_or(shape[rank + 1]);
        Ok(shape)
    }
}

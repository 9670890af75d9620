//! The sizes of a convolution or pooling, always as three spatial axes.

use polyreme_core::ops::{Window, WindowAxis};

/// A batch of channels-last images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Images {
    pub batch: usize,
    pub sizes: [usize; 3],
    pub channels: usize,
}

impl Images {
    pub fn new(shape: &[usize]) -> Self {
        let spatial = &shape[1..shape.len() - 1];
        Self { batch: shape[0], sizes: widened(spatial, 1), channels: shape[shape.len() - 1] }
    }

    /// The pixels of one image.
    pub fn pixels(&self) -> usize {
        self.sizes.iter().product()
    }

    /// The elements of all.
    pub fn len(&self) -> usize {
        self.batch * self.pixels() * self.channels
    }

    /// The distance between images, and between neighbours along each spatial axis.
    pub fn strides(&self) -> (usize, [usize; 3]) {
        let [_, height, width] = self.sizes;
        (self.pixels() * self.channels, [height * width, width, 1].map(|pixels| pixels * self.channels))
    }
}

pub(super) fn axes(window: &Window) -> [WindowAxis; 3] {
    widened(&window.axes, WindowAxis::POINT)
}

fn widened<T: Copy>(items: &[T], filler: T) -> [T; 3] {
    let mut three = [filler; 3];
    three[3 - items.len()..].copy_from_slice(items);
    three
}

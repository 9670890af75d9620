//! The geometry that the kernels of pooling and of convolution share.

use polyreme_core::ir::Type;
use polyreme_core::ops::{Window, WindowAxis};

use super::{Call, Lanes, Tensor};

/// One spatial axis of an image, and the windows on it.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub window: WindowAxis,
    pub pixels: usize,
    pub windows: usize,
}

/// How a window slides over a batch of images.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub images: usize,
    /// Those of the image.
    pub channels: usize,
    /// Axes of one position come first, to make up three.
    pub axes: [Axis; 3],
}

impl Geometry {
    pub fn new(window: &Window, image: &Type, output: &Type) -> Self {
        let pixels = image.shape.sizes();
        let windows = output.shape.sizes();
        let mut axes = [Axis { window: WindowAxis::POINT, pixels: 1, windows: 1 }; 3];
        let first = axes.len() - window.axes.len();
        for (index, &window) in window.axes.iter().enumerate() {
            axes[first + index] = Axis { window, pixels: pixels[index + 1], windows: windows[index + 1] };
        }
        Self { images: pixels[0], channels: pixels[pixels.len() - 1], axes }
    }

    /// Those of one image.
    pub fn pixels(&self) -> usize {
        self.axes.iter().map(|axis| axis.pixels).product()
    }

    /// Those on one image.
    pub fn windows(&self) -> usize {
        self.axes.iter().map(|axis| axis.windows).product()
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.window.size).product()
    }

    /// A kernel whose threads each make a pack of `made`, with the arguments that `windows.cu` reads.
    pub fn call(&self, name: &'static str, file: &'static str, made: Tensor, lanes: Lanes) -> Call {
        let packs = made.elements / lanes.count;
        Call::new(name, file)
            .lanes(lanes)
            .each(packs)
            .count("packs", packs)
            .count("channels", self.channels)
            .divisor("packs_across", self.channels / lanes.count)
            .divisors("pixels", &self.axes.map(|axis| axis.pixels))
            .divisors("windows", &self.axes.map(|axis| axis.windows))
            .divisors("taps", &self.axes.map(|axis| axis.window.size))
            .divisors("strides", &self.axes.map(|axis| axis.window.stride))
            .divisors("dilations", &self.axes.map(|axis| axis.window.dilation))
            .integers("before", &self.axes.map(|axis| axis.window.padding[0] as i64))
    }
}

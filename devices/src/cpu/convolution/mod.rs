//! Convolutions as matrix products whose left rows are windows of the image, read where they lie.

mod depthwise;
mod sweep;
mod weights;
mod winograd;

use polyreme_core::ops::{Conv, ConvInputGrad, ConvWeightGrad};

use super::gemm::Multiply;
use super::phases::{Geometry, Phases};
use super::{Offer, Request};

/// A convolution from a source to a target: from the image to the output, or from the output's gradient to the image's.
struct Slide {
    phases: Phases,
    backward: bool,
    groups: usize,
    /// The channels of a group in the source.
    depth: usize,
    /// The channels of a group in the target.
    columns: usize,
    /// The taps of the weights.
    taps: usize,
}

impl Slide {
    fn new(conv: &Conv, image: &[usize], output: &[usize], backward: bool) -> Self {
        let (geometry, groups) = (Geometry::new(&conv.window, image, output), conv.groups);
        let [inputs, outputs] = [image, output].map(|shape| shape[shape.len() - 1] / groups);
        let (phases, depth, columns) =
            if backward { (geometry.backward(), outputs, inputs) } else { (geometry.forward(), inputs, outputs) };
        Self { phases, backward, groups, depth, columns, taps: geometry.taps() }
    }

    fn is_depthwise(&self) -> bool {
        self.depth == 1 && self.columns == 1 && self.groups > 1
    }
}

pub(super) fn offer<T: Multiply>(request: Request) -> Offer {
    if let Some(kernel) = winograd::offer(request) {
        return Some(kernel);
    }
    let (input, output) = (request.input_sizes(0), request.output_sizes(0));
    if let Some(ConvWeightGrad { conv, .. }) = request.op.downcast() {
        let slide = Slide::new(conv, &input, &request.input_sizes(1), false);
        return if slide.is_depthwise() {
            depthwise::weights::<T>(request, slide)
        } else {
            weights::offer::<T>(request, slide)
        };
    }
    let slide = match request.op.downcast() {
        Some(ConvInputGrad { conv, .. }) => Slide::new(conv, &output, &input, true),
        None => Slide::new(request.op.downcast()?, &input, &output, false),
    };
    if slide.is_depthwise() { depthwise::sweep::<T>(request, slide) } else { sweep::offer::<T>(request, slide) }
}

//! Convolutions as matrix products whose left rows are windows of the image, read where they lie.

mod depthwise;
mod single;
mod sweep;
mod weights;
mod winograd;

use half::bf16;
use polyreme_core::DType;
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
        let geometry = Geometry::new(&conv.window, image, output);
        let groups = conv.groups;
        let [inputs, outputs] = [image, output].map(|shape| shape[shape.len() - 1] / groups);
        let (phases, depth, columns) =
            if backward { (geometry.backward(), outputs, inputs) } else { (geometry.forward(), inputs, outputs) };
        Self { phases, backward, groups, depth, columns, taps: geometry.taps() }
    }

    fn is_depthwise(&self) -> bool {
        self.depth == 1 && self.columns == 1 && self.groups > 1
    }
}

/// The slide of a convolution or of either gradient, and whether it is that of the weights.
fn slide(request: Request) -> Option<(Slide, bool)> {
    let input = request.inputs.first()?.shape.sizes();
    let output = request.output_sizes(0);
    if let Some(ConvWeightGrad { conv, .. }) = request.op.downcast() {
        return Some((Slide::new(conv, &input, &request.input_sizes(1), false), true));
    }
    let slide = match request.op.downcast() {
        Some(ConvInputGrad { conv, .. }) => Slide::new(conv, &output, &input, true),
        None => Slide::new(request.op.downcast()?, &input, &output, false),
    };
    Some((slide, false))
}

pub(super) fn offer<T: Multiply>(request: Request) -> Offer {
    if let Some(kernel) = winograd::offer(request) {
        return Some(kernel);
    }
    match slide(request)? {
        (slide, true) if slide.is_depthwise() => depthwise::weights::<T, T>(request, slide),
        (slide, false) if slide.is_depthwise() => depthwise::sweep::<T, T>(request, slide),
        (slide, true) => weights::offer::<T>(request, slide),
        (slide, false) if slide.groups * slide.columns == 1 && slide.depth >= 16 => single::sweep::<T>(request, slide),
        (slide, false) => sweep::offer::<T>(request, slide),
    }
}

/// Depthwise convolutions whose images are `bf16`.
pub(super) fn offer_narrow(request: Request) -> Offer {
    use DType::{Bf16, F32};
    let (slide, is_of_weights) = slide(request).filter(|(slide, _)| slide.is_depthwise())?;
    let dtypes = Vec::from_iter(request.inputs.iter().chain(request.outputs).map(|ty| ty.dtype));
    match dtypes[..] {
        [Bf16, Bf16, F32] if is_of_weights => depthwise::weights::<bf16, f32>(request, slide),
        [Bf16, Bf16, Bf16] | [Bf16, Bf16, F32, Bf16] if !is_of_weights => depthwise::sweep::<bf16, f32>(request, slide),
        _ => None,
    }
}

//! Convolution and its two gradients: through cuDNN, or else by a depthwise kernel or as products with patches.
//!
//! Each of those wants a tap's channels side by side, which the weights do not have. A copy in such an order is called
//! the filters.

mod depthwise;
mod library;
mod patches;

pub use library::LibraryPass;
use polyreme_core::DType;
use polyreme_core::ops::{Conv, ConvInputGrad, ConvWeightGrad, Op, WindowAxis};

use super::map::View;
use super::windows::Geometry;
use super::{Epilogue, Path, Recipe, Tensor};

/// Which of a convolution's three tensors is made from the other two. For the image and the weights, it is the gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Made {
    Output,
    Image,
    Weights,
}

/// One pass of a convolution.
#[derive(Clone, Copy)]
struct Pass {
    made: Made,
    geometry: Geometry,
    groups: usize,
    /// The channels of the output.
    outputs: usize,
    /// That of the two tensors that are given. For `bf16`, the one that is made may be `f32`.
    dtype: DType,
    image: Tensor,
    weights: Tensor,
    output: Tensor,
}

/// Where the filters have each weight. The inputs of a group are neighbours, and any gaps hold zeros.
#[derive(Clone, Copy)]
struct FilterOrder {
    output_stride: usize,
    tap_stride: usize,
    elements: usize,
}

impl Pass {
    /// The channels of the image in one group.
    fn inputs(&self) -> usize {
        self.geometry.channels / self.groups
    }

    /// Whether each window is one pixel and each pixel one window, so that the image is its own patches.
    fn is_pointwise(&self) -> bool {
        self.geometry.axes.iter().all(|axis| WindowAxis { dilation: 1, ..axis.window } == WindowAxis::POINT)
    }

    fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.inputs() == 1 && self.outputs == self.groups
    }

    /// Whether the weights can stand for the filters.
    fn has_order(&self, order: FilterOrder) -> bool {
        let taps = self.geometry.taps();
        let has_no_gaps = order.elements == self.weights.elements;
        has_no_gaps && order.output_stride == taps * self.inputs() && (taps == 1 || order.tap_stride == 1)
    }

    /// The weights as filters.
    fn filters(&self, recipe: &mut Recipe, order: FilterOrder) -> Tensor {
        if self.has_order(order) {
            return self.weights;
        }
        let filters = recipe.reserve(self.dtype, order.elements);
        if order.elements > self.weights.elements {
            recipe.zero(filters);
        }
        let taps = self.geometry.taps();
        let from = view(self.weights, [self.inputs() * taps, 1, taps]);
        let to = view(filters, [order.output_stride, order.tap_stride, 1]);
        recipe.copy(&[self.outputs, taps, self.inputs()], from, to);
        filters
    }

    /// Makes the gradient of the weights from that of the filters, which `make` writes in this type.
    fn through_filters(
        &self,
        recipe: &mut Recipe,
        order: FilterOrder,
        dtype: DType,
        make: impl FnOnce(&mut Recipe, Tensor),
    ) {
        if self.has_order(order) && self.weights.dtype == dtype {
            return make(recipe, self.weights);
        }
        let filters = recipe.reserve(dtype, order.elements);
        make(recipe, filters);
        let sizes = [self.outputs, self.inputs(), self.geometry.taps()];
        let from = view(filters, [order.output_stride, 1, order.tap_stride]);
        recipe.copy(&sizes, from, View::dense(self.weights, &sizes));
    }
}

fn view(start: Tensor, strides: [usize; 3]) -> View {
    View { start, strides: strides.iter().map(|&stride| stride as isize).collect() }
}

fn convolve(recipe: &mut Recipe, conv: &Conv, made: Made) {
    let result = recipe.output(0);
    let given = [recipe.input(0), recipe.input(1)];
    if result.elements == 0 || given.iter().any(|tensor| tensor.elements == 0) {
        return recipe.zero(result);
    }
    let [image, weights, output] = match made {
        Made::Output => [given[0], given[1], result],
        Made::Image => [result, given[1], given[0]],
        Made::Weights => [given[0], result, given[1]],
    };
    let geometry = match made {
        Made::Output => Geometry::new(&conv.window, recipe.inputs[0], recipe.outputs[0]),
        Made::Image => Geometry::new(&conv.window, recipe.outputs[0], recipe.inputs[0]),
        Made::Weights => Geometry::new(&conv.window, recipe.inputs[0], recipe.inputs[1]),
    };
    let outputs = output.elements / (geometry.images * geometry.windows());
    let pass = Pass { made, geometry, groups: conv.groups, outputs, dtype: given[0].dtype, image, weights, output };

    // A pointwise one is a single product, for which cuBLAS needs no copy and can give `f32`.
    let is_product = pass.is_pointwise() && pass.groups == 1;
    if !is_product && library::can_take(&pass) && recipe.takes(Path::Convolutions) {
        library::convolve(recipe, &pass);
    } else if pass.is_depthwise() {
        depthwise::convolve(recipe, &pass);
    } else {
        patches::convolve(recipe, &pass);
    }
}

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    if let Some(conv) = op.downcast() {
        convolve(recipe, conv, Made::Output);
        let bias = (recipe.inputs.len() > 2).then(|| recipe.input(2));
        recipe.finish(Epilogue { bias, activation: None, before_activation: None });
    } else if let Some(ConvInputGrad { conv, .. }) = op.downcast() {
        convolve(recipe, conv, Made::Image);
    } else {
        let ConvWeightGrad { conv, .. } = op.downcast()?;
        convolve(recipe, conv, Made::Weights);
    }
    Some(())
}

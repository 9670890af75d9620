//! A convolution as cuDNN takes it. Whether that has an algorithm for it shows only when it is loaded.

use polyreme_core::DType;
use polyreme_core::ops::WindowAxis;

use super::patches::Patches;
use super::{FilterOrder, Made, Pass};
use crate::cuda::recipes::map::View;
use crate::cuda::recipes::windows::{Axis, Geometry};
use crate::cuda::recipes::{Lanes, Recipe, Step, Tensor};

/// A deterministic gradient of the filters is summed in parts. The workspace has room for so many, besides the rest.
const FILTER_PARTS: usize = 16;
/// For tables of offsets, which even a tiny convolution has.
const SPARE_BYTES: usize = 1 << 20;

/// One call of cuDNN. Its three tensors have one type, and their channels innermost.
pub struct LibraryPass {
    pub made: Made,
    pub image: Tensor,
    pub filters: Tensor,
    pub output: Tensor,
    pub workspace: Tensor,
    /// Images, channels, and two or three spatial axes.
    pub image_sizes: Vec<i32>,
    /// Likewise.
    pub output_sizes: Vec<i32>,
    /// Outputs, inputs of a group, and taps.
    pub filter_sizes: Vec<i32>,
    pub padding: Vec<i32>,
    pub strides: Vec<i32>,
    pub dilations: Vec<i32>,
    pub groups: i32,
}

impl LibraryPass {
    pub fn traffic(&self) -> usize {
        self.image.bytes() + self.filters.bytes() + self.output.bytes()
    }
}

/// The channels of the image that cuDNN is given. Tensor cores take them in whole packs, which a photograph lacks.
fn padded_channels(pass: &Pass) -> usize {
    let channels = pass.geometry.channels;
    if pass.groups == 1 { channels.next_multiple_of(Lanes::packed(pass.dtype).count) } else { channels }
}

/// cuDNN pads both ends alike. That will do if it gives as many windows, because they then start at the same pixels.
fn has_even_padding(axis: &Axis) -> bool {
    let padded = axis.pixels + 2 * axis.window.padding[0];
    padded.checked_sub(axis.window.span()).is_some_and(|room| room / axis.window.stride + 1 == axis.windows)
}

pub(super) fn can_take(pass: &Pass) -> bool {
    let Geometry { images, axes, .. } = pass.geometry;
    let padded_image = images * pass.geometry.pixels() * padded_channels(pass);
    let padded_filters = pass.outputs * pass.geometry.taps() * padded_channels(pass) / pass.groups;
    let fits_ints = [padded_image, padded_filters, pass.output.elements].iter().all(|&count| count < 1 << 31);
    matches!(pass.dtype, DType::F32 | DType::Bf16) && fits_ints && axes.iter().all(has_even_padding)
}

/// Adds the call for these tensors. Its workspace has room for a copy of each, in case cuDNN wants another layout.
fn call(recipe: &mut Recipe, pass: &Pass, image: Tensor, filters: Tensor, output: Tensor) {
    let bytes = image.bytes() + output.bytes() + FILTER_PARTS * filters.elements * size_of::<f32>() + SPARE_BYTES;
    let workspace = recipe.reserve(DType::U8, bytes);

    let [first, rest @ ..] = &pass.geometry.axes;
    let is_flat = first.pixels == 1 && first.window == WindowAxis::POINT;
    let axes = if is_flat { &rest[..] } else { &pass.geometry.axes[..] };
    let list = |leading: &[usize], of_axis: fn(&Axis) -> usize| -> Vec<i32> {
        leading.iter().copied().chain(axes.iter().map(of_axis)).map(|size| size as i32).collect()
    };
    let images = pass.geometry.images;
    let channels = padded_channels(pass);
    recipe.steps.push(Step::Convolution(LibraryPass {
        made: pass.made,
        image,
        filters,
        output,
        workspace,
        image_sizes: list(&[images, channels], |axis| axis.pixels),
        output_sizes: list(&[images, pass.outputs], |axis| axis.windows),
        filter_sizes: list(&[pass.outputs, channels / pass.groups], |axis| axis.window.size),
        padding: list(&[], |axis| axis.window.padding[0]),
        strides: list(&[], |axis| axis.window.stride),
        dilations: list(&[], |axis| axis.window.dilation),
        groups: pass.groups as i32,
    }));
}

/// The image with zeros after each pixel's channels. Those are the patches of a window of one tap.
fn padded_image(recipe: &mut Recipe, pass: &Pass) -> Tensor {
    let depth = padded_channels(pass);
    if depth == pass.geometry.channels {
        return pass.image;
    }
    let axes = pass.geometry.axes.map(|axis| Axis { window: WindowAxis::POINT, windows: axis.pixels, ..axis });
    let geometry = Geometry { axes, ..pass.geometry };
    let tensor = recipe.reserve(pass.dtype, geometry.images * geometry.pixels() * depth);
    Patches { geometry, groups: 1, depth, tensor }.gather(recipe, pass.image);
    tensor
}

/// Has `make` write `result` in the type that cuDNN gives, and with its rows of `width` elements padded to `padded`.
fn through_copy(
    recipe: &mut Recipe,
    result: Tensor,
    [width, padded]: [usize; 2],
    make: impl FnOnce(&mut Recipe, Tensor),
) {
    let dtype = recipe.input(0).dtype;
    if result.dtype == dtype && width == padded {
        return make(recipe, result);
    }
    let rows = result.elements / width;
    let copy = recipe.reserve(dtype, rows * padded);
    make(recipe, copy);
    recipe.copy(&[rows, width], View::dense(copy, &[rows, padded]), View::dense(result, &[rows, width]));
}

pub(super) fn convolve(recipe: &mut Recipe, pass: &Pass) {
    let inputs = padded_channels(pass) / pass.groups;
    let output_stride = pass.geometry.taps() * inputs;
    let order = FilterOrder { output_stride, tap_stride: inputs, elements: pass.outputs * output_stride };
    match pass.made {
        Made::Output => {
            let image = padded_image(recipe, pass);
            let filters = pass.filters(recipe, order);
            let widths = [pass.outputs; 2];
            through_copy(recipe, pass.output, widths, |recipe, output| call(recipe, pass, image, filters, output));
        }
        Made::Image => {
            let filters = pass.filters(recipe, order);
            let widths = [pass.geometry.channels, padded_channels(pass)];
            through_copy(recipe, pass.image, widths, |recipe, image| call(recipe, pass, image, filters, pass.output));
        }
        Made::Weights => {
            let image = padded_image(recipe, pass);
            let make = |recipe: &mut Recipe, filters| call(recipe, pass, image, filters, pass.output);
            pass.through_filters(recipe, order, pass.dtype, make);
        }
    }
}

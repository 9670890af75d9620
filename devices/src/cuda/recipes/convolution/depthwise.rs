//! A convolution in which each channel is a group. As products, those would each have a single column.

use super::{FilterOrder, Made, Pass};
use crate::cuda::recipes::reduce::Columns;
use crate::cuda::recipes::{Call, Recipe, Stack, Tensor, widened};

const KERNELS: &str = concat!(include_str!("../../kernels/windows.cu"), include_str!("../../kernels/depthwise.cu"));

/// So many partial sums of the filters' gradient give any GPU enough threads.
const PARTIAL_SUMS: usize = 1 << 21;
/// With fewer windows for each, writing the partial sums would cost more than making them.
const LEAST_SPAN: usize = 32;

fn call(recipe: &mut Recipe, pass: &Pass, name: &'static str, made: Tensor) -> Call {
    let lanes = recipe.lanes(recipe.input(0), pass.geometry.channels);
    pass.geometry.call(name, KERNELS, made, lanes)
}

/// Sums over spans of windows, and then over the spans.
fn filter_gradient(recipe: &mut Recipe, pass: &Pass, filters: Tensor) {
    let windows = pass.geometry.images * pass.geometry.windows();
    let span = windows.div_ceil(PARTIAL_SUMS.div_ceil(filters.elements)).max(LEAST_SPAN);
    let stack = Stack { matrices: 1, rows: windows.div_ceil(span), width: filters.elements };
    let parts = recipe.reserve(filters.dtype, stack.rows * stack.width);
    let call = call(recipe, pass, "depthwise_filter_grad", parts)
        .reads("image", pass.image)
        .reads("to_output", pass.output)
        .writes("parts", parts)
        .count("all_windows", windows)
        .count("span", span);
    recipe.launch(call);
    recipe.reduce(Columns::sums(stack, &[("x", parts)], &[("total", filters)]));
}

pub(super) fn convolve(recipe: &mut Recipe, pass: &Pass) {
    let order = FilterOrder { output_stride: 1, tap_stride: pass.outputs, elements: pass.weights.elements };
    match pass.made {
        Made::Output => {
            let filters = pass.filters(recipe, order);
            let call = call(recipe, pass, "depthwise", pass.output)
                .reads("image", pass.image)
                .reads("filters", filters)
                .writes("output", pass.output);
            recipe.launch(call);
        }
        Made::Image => {
            let filters = pass.filters(recipe, order);
            let call = call(recipe, pass, "depthwise_image_grad", pass.image)
                .reads("to_output", pass.output)
                .reads("filters", filters)
                .writes("to_image", pass.image);
            recipe.launch(call);
        }
        Made::Weights => {
            let dtype = widened(pass.dtype);
            pass.through_filters(recipe, order, dtype, |recipe, filters| filter_gradient(recipe, pass, filters));
        }
    }
}

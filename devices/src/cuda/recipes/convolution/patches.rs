//! A convolution as products of its filters with the patches of some images at a time.

use super::{FilterOrder, Made, Pass};
use crate::cuda::recipes::windows::Geometry;
use crate::cuda::recipes::{Lanes, Matrices, Product, Recipe, Tensor, widened};

const KERNELS: &str = concat!(include_str!("../../kernels/windows.cu"), include_str!("../../kernels/patches.cu"));

/// The patches of some images: for each window and group, a row of `depth` elements.
#[derive(Clone, Copy)]
pub(super) struct Patches {
    pub geometry: Geometry,
    pub groups: usize,
    pub depth: usize,
    pub tensor: Tensor,
}

impl Patches {
    /// Fills them. The depth must be whole packs.
    pub fn gather(&self, recipe: &mut Recipe, image: Tensor) {
        let inputs = self.geometry.channels / self.groups;
        let lanes = recipe.lanes(self.tensor, self.depth);
        let name = if inputs.is_multiple_of(lanes.count) { "patches" } else { "patches_of_odd_channels" };
        let call = self
            .geometry
            .call(name, KERNELS, self.tensor, lanes)
            .reads("image", image)
            .writes("patches", self.tensor)
            .divisor("packs_deep", self.depth / lanes.count)
            .divisor("groups", self.groups)
            .divisor("inputs", inputs);
        recipe.launch(call);
    }

    /// Gives each pixel the sum of its places in them.
    fn sum_into(&self, recipe: &mut Recipe, image: Tensor) {
        let inputs = self.geometry.channels / self.groups;
        let lanes = recipe.lanes(self.tensor, inputs);
        let call = self
            .geometry
            .call("patches_grad", KERNELS, image, lanes)
            .reads("to_patches", self.tensor)
            .writes("to_image", image)
            .count("groups", self.groups)
            .count("depth", self.depth)
            .divisor("inputs", inputs);
        recipe.launch(call);
    }
}

/// One product for each group, of which `patches`, `filters` or `output` is the result.
fn product(pass: &Pass, patches: &Patches, filters: Tensor, output: Tensor) -> Product {
    let Patches { groups, depth, .. } = *patches;
    let windows = output.elements / pass.outputs;
    let outputs = pass.outputs / groups;
    let patches = Matrices { start: patches.tensor, transposed: false, row: groups * depth, stride: depth };
    let filters = Matrices { start: filters, transposed: false, row: depth, stride: outputs * depth };
    let output = Matrices { start: output, transposed: false, row: pass.outputs, stride: outputs };
    let product = match pass.made {
        Made::Output => Product::one([windows, outputs, depth], patches, filters.turned(), output),
        Made::Image => Product::one([windows, depth, outputs], output, filters, patches),
        Made::Weights => Product::one([outputs, depth, windows], output.turned(), patches, filters),
    };
    Product { count: groups, ..product }
}

/// Goes through the images in chunks whose patches fit the limit.
fn in_chunks(recipe: &mut Recipe, pass: &Pass, depth: usize, filters: Tensor) {
    let geometry = pass.geometry;
    let image_elements = geometry.pixels() * geometry.channels;
    let output_elements = geometry.windows() * pass.outputs;
    let patch_elements = geometry.windows() * pass.groups * depth;
    // A gradient that is wanted in `f32` is not rounded on its way there.
    let dtype = pass.image.dtype;
    let together = (recipe.limits.patch_bytes / (patch_elements * dtype.size())).clamp(1, geometry.images);
    let scratch = recipe.reserve(dtype, together * patch_elements);

    for first in (0..geometry.images).step_by(together) {
        let images = together.min(geometry.images - first);
        let image = pass.image.part(first * image_elements, images * image_elements);
        let output = pass.output.part(first * output_elements, images * output_elements);
        let patches =
            Patches { geometry, groups: pass.groups, depth, tensor: scratch.part(0, images * patch_elements) };
        let product = product(pass, &patches, filters, output);
        if pass.made == Made::Image {
            recipe.product(product);
            patches.sum_into(recipe, image);
        } else {
            patches.gather(recipe, image);
            recipe.product(Product { adds: pass.made == Made::Weights && first > 0, ..product });
        }
    }
}

pub(super) fn convolve(recipe: &mut Recipe, pass: &Pass) {
    if pass.is_pointwise() {
        let patches =
            Patches { geometry: pass.geometry, groups: pass.groups, depth: pass.inputs(), tensor: pass.image };
        return recipe.product(product(pass, &patches, pass.weights, pass.output));
    }
    // Rows of whole packs suit wide stores, and tensor cores.
    let depth = (pass.geometry.taps() * pass.inputs()).next_multiple_of(Lanes::packed(pass.dtype).count);
    let order = FilterOrder { output_stride: depth, tap_stride: pass.inputs(), elements: pass.outputs * depth };
    if pass.made == Made::Weights {
        // In `bf16`, the sum would be rounded after each chunk, and late ones would be lost.
        let dtype = widened(pass.dtype);
        pass.through_filters(recipe, order, dtype, |recipe, filters| in_chunks(recipe, pass, depth, filters));
    } else {
        let filters = pass.filters(recipe, order);
        in_chunks(recipe, pass, depth, filters);
    }
}

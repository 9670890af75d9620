//! Pooling; and convolution, as products with the matrix of an image's patches.

use polyreme_core::ir::Type;
use polyreme_core::ops::{
    AvgPool, AvgPoolGrad, Conv, ConvInputGrad, ConvWeightGrad, MaxPool, MaxPoolGrad, Op, Window, WindowAxis,
};

use super::{Call, Epilogue, Matrices, Product, Recipe, Tensor};

/// The sizes of a batch of images, and of what a window makes of it.
struct Geometry<'a> {
    window: &'a Window,
    image: Vec<usize>,
    windows: Vec<usize>,
}

impl<'a> Geometry<'a> {
    fn new(window: &'a Window, image: &Type, windows: &Type) -> Self {
        Self { window, image: image.shape.sizes(), windows: windows.shape.sizes() }
    }

    /// A kernel with a thread for each element of `y`.
    fn call(&self, name: &'static str, x: Tensor, y: Tensor) -> Call {
        let axis = |axis: Option<usize>| {
            let (WindowAxis { size, stride, dilation, padding }, image, windows) = axis
                .map_or((WindowAxis::POINT, 1, 1), |axis| {
                    (self.window.axes[axis], self.image[axis + 1], self.windows[axis + 1])
                });
            [image, windows, size, stride, dilation, padding[0], padding[1]].map(|number| number as i64)
        };
        let axes = (0..3).flat_map(|number| axis((number + self.window.axes.len()).checked_sub(3)));
        Call::new(name, include_str!("../kernels/windows.cu"))
            .reads("x", x)
            .writes("y", y)
            .count("count", y.elements)
            .count("channels", self.image[self.image.len() - 1])
            .integers("axes", &Vec::from_iter(axes))
            .each(y.elements)
    }
}

/// The three tensors of a convolution. One of them is made from the other two.
#[derive(Clone, Copy, PartialEq)]
enum Made {
    Output,
    Image,
    Weights,
}

/// `operands` are the numbers of the image, the weights and the output.
fn convolve(recipe: &mut Recipe, conv: &Conv, made: Made, operands: [usize; 3]) {
    let [image, weights, output] = operands.map(|operand| *recipe.inputs.get(operand).unwrap_or(&recipe.outputs[0]));
    if [image, weights, output].iter().any(|ty| ty.elements() == 0) {
        return recipe.zero(recipe.output(0));
    }
    let (geometry, dtype, groups) = (Geometry::new(&conv.window, image, output), image.dtype, conv.groups);
    let (images, filters) = (geometry.image[0], weights.shape.sizes()[0] / groups);
    let (depth, windows) = (weights.elements() / filters / groups, output.elements() / images / filters / groups);
    // With one tap on each pixel, the image is its own matrix of patches.
    let is_plain = conv.window.axes.iter().all(|axis| WindowAxis { dilation: 1, ..*axis } == WindowAxis::POINT);
    let patch_bytes = windows * groups * depth * dtype.size();
    let together = if is_plain { images } else { (recipe.limits.patch_bytes / patch_bytes).clamp(1, images) };
    let tensors =
        operands.map(|operand| if operand < recipe.inputs.len() { recipe.input(operand) } else { recipe.output(0) });
    let scratch = recipe.reserve(dtype, if is_plain { 0 } else { together * windows * groups * depth });
    for first in (0..images).step_by(together) {
        let count = together.min(images - first);
        let own = |tensor: Tensor| tensor.part(first * (tensor.elements / images), count * (tensor.elements / images));
        let rows = count * windows;
        let start = if is_plain { own(tensors[0]) } else { scratch.part(0, rows * groups * depth) };
        let patches = Matrices { start, transposed: false, row: groups * depth, stride: depth };
        let filtered = Matrices { start: own(tensors[2]), transposed: false, row: groups * filters, stride: filters };
        let weights = Matrices { start: tensors[1], transposed: false, row: depth, stride: filters * depth };
        let product = match made {
            Made::Output => Product::one([rows, filters, depth], patches, weights.turned(), filtered),
            Made::Image => Product::one([rows, depth, filters], filtered, weights, patches),
            Made::Weights => Product::one([filters, depth, rows], filtered.turned(), patches, weights),
        };
        if !is_plain && made != Made::Image {
            recipe.launch(geometry.call("patches", own(tensors[0]), start));
        }
        recipe.product(Product { count: groups, adds: made == Made::Weights && first > 0, ..product });
        if !is_plain && made == Made::Image {
            recipe.launch(geometry.call("patches_grad", start, own(tensors[0])));
        }
    }
}

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    let given = *recipe.inputs.first()?;
    let made = recipe.outputs[0];
    let x = recipe.input(0);
    let y = recipe.output(0);
    if let Some(conv) = op.downcast() {
        convolve(recipe, conv, Made::Output, [0, 1, recipe.inputs.len()]);
        let bias = (recipe.inputs.len() > 2).then(|| recipe.input(2));
        recipe.finish(Epilogue { bias, activation: None, before_activation: None });
    } else if let Some(ConvInputGrad { conv, .. }) = op.downcast() {
        convolve(recipe, conv, Made::Image, [2, 1, 0]);
    } else if let Some(ConvWeightGrad { conv, .. }) = op.downcast() {
        convolve(recipe, conv, Made::Weights, [0, 2, 1]);
    } else if let Some(MaxPool { window }) = op.downcast() {
        recipe.launch(Geometry::new(window, given, made).call("max_pool", x, y).writes("winners", recipe.output(1)));
    } else if let Some(MaxPoolGrad { pool, .. }) = op.downcast() {
        let call = Geometry::new(&pool.window, made, given).call("max_pool_grad", x, y);
        recipe.launch(call.reads("winners", recipe.input(1)));
    } else if let Some(AvgPool { window, count_padding }) = op.downcast() {
        recipe.launch(Geometry::new(window, given, made).call("avg_pool", x, y).flag("counts_padding", *count_padding));
    } else {
        let AvgPoolGrad { pool, .. } = op.downcast()?;
        let call = Geometry::new(&pool.window, made, given).call("avg_pool_grad", x, y);
        recipe.launch(call.flag("counts_padding", pool.count_padding));
    }
    Some(())
}

//! Pooling and its gradients.

use polyreme_core::ops::{AvgPool, AvgPoolGrad, MaxPool, MaxPoolGrad, Op, Window};

use super::windows::Geometry;
use super::{Call, Recipe};

const KERNELS: &str = concat!(include_str!("../kernels/windows.cu"), include_str!("../kernels/pool.cu"));

/// A kernel that makes the first output from the first input.
fn call(recipe: &mut Recipe, name: &'static str, geometry: Geometry) -> Call {
    let lanes = recipe.lanes(recipe.input(0), geometry.channels);
    geometry.call(name, KERNELS, recipe.output(0), lanes)
}

fn forward(recipe: &Recipe, window: &Window) -> Geometry {
    Geometry::new(window, recipe.inputs[0], recipe.outputs[0])
}

fn backward(recipe: &Recipe, window: &Window) -> Geometry {
    Geometry::new(window, recipe.outputs[0], recipe.inputs[0])
}

/// Tells a kernel where on each padded axis a tap counts towards the mean.
fn counting(call: Call, geometry: Geometry, count_padding: bool) -> Call {
    let mut starts = [0; 3];
    let mut ends = [0; 3];
    for (index, axis) in geometry.axes.iter().enumerate() {
        let [before, after] = axis.window.padding;
        starts[index] = if count_padding { 0 } else { before } as i64;
        ends[index] = (before + axis.pixels + if count_padding { after } else { 0 }) as i64;
    }
    call.integers("counted_start", &starts).integers("counted_end", &ends)
}

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    let call = if let Some(MaxPool { window }) = op.downcast() {
        call(recipe, "max_pool", forward(recipe, window))
            .reads("image", recipe.input(0))
            .writes("output", recipe.output(0))
            .writes("winners", recipe.output(1))
    } else if let Some(MaxPoolGrad { pool, .. }) = op.downcast() {
        call(recipe, "max_pool_grad", backward(recipe, &pool.window))
            .reads("to_output", recipe.input(0))
            .reads("winners", recipe.input(1))
            .writes("to_image", recipe.output(0))
    } else if let Some(AvgPool { window, count_padding }) = op.downcast() {
        let geometry = forward(recipe, window);
        counting(call(recipe, "avg_pool", geometry), geometry, *count_padding)
            .reads("image", recipe.input(0))
            .writes("output", recipe.output(0))
    } else {
        let AvgPoolGrad { pool, .. } = op.downcast()?;
        let geometry = backward(recipe, &pool.window);
        counting(call(recipe, "avg_pool_grad", geometry), geometry, pool.count_padding)
            .reads("to_output", recipe.input(0))
            .writes("to_image", recipe.output(0))
    };
    recipe.launch(call);
    Some(())
}

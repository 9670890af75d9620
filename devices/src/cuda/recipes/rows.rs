//! Softmax, cross-entropy and norms.

use polyreme_core::ops::{
    CrossEntropy, CrossEntropyGrad, IGNORED_LABEL, LayerNorm, LayerNormGrad, Op, Reduction, RmsNorm, RmsNormGrad,
    Softmax,
};

use super::reduce::Columns;
use super::{At, Recipe, stack};

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    let x = *recipe.inputs.first()?;
    let [_, rows, width] = stack(x, 0..x.rank().checked_sub(1)?);
    let mut addresses: Vec<At> =
        (0..recipe.inputs.len() + recipe.outputs.len()).map(|operand| At(operand, 0)).take(7).collect();
    let (name, numbers) = if let Some(&Softmax { log }) = op.downcast() {
        ("softmax", [log.into(), 0])
    } else if let Some(LayerNorm { epsilon }) = op.downcast() {
        ("layer_norm", [epsilon.to_bits(), 0])
    } else if let Some(&LayerNormGrad(LayerNorm { epsilon })) = op.downcast() {
        recipe.reduce(Columns {
            stack: [1, rows, width],
            reduction: Reduction::Sum,
            terms: "first = INPUT(0) * (INPUT(1) - OF_ROW(2)) * inverse_deviation(OF_ROW(3), SETTING(0)); second = INPUT(0)",
            finish: "OUTPUT(0) = STORED(first); OUTPUT(1) = STORED(second)",
            inputs: &[0, 1, 3, 4].map(|index| recipe.input(index)),
            outputs: &[recipe.output(1), recipe.output(2)],
            setting: epsilon,
        });
        ("layer_norm_grad", [epsilon.to_bits(), 0])
    } else if let Some(RmsNorm { epsilon }) = op.downcast() {
        ("rms_norm", [epsilon.to_bits(), 0])
    } else if let Some(RmsNormGrad(RmsNorm { epsilon })) = op.downcast() {
        addresses[4] = recipe.reserve(rows * x.dtype.size().max(4));
        ("rms_norm_grad", [epsilon.to_bits(), 0])
    } else if op.downcast::<CrossEntropy>().is_some() || op.downcast::<CrossEntropyGrad>().is_some() {
        addresses = vec![At(0, 0), At(1, 0), At(2, 0), recipe.output(0), At::FAULT];
        recipe.fault = Some([
            "label".to_owned(),
            format!("of the batch) is out of range: there are {width} classes, counted from 0"),
        ]);
        (
            if recipe.inputs.len() == 2 { "cross_entropy" } else { "cross_entropy_grad" },
            [recipe.number, IGNORED_LABEL as u64],
        )
    } else {
        return None;
    };
    addresses.resize(7, At::NOTHING);
    let (source, threads) = (
        recipe.source(x.dtype, "", include_str!("../kernels/rows.cu")),
        (width / 8).next_power_of_two().clamp(32, 512),
    );
    recipe.call(source, name, ([rows, 1], [threads, 1, 1]), &addresses, &[width as u64, numbers[0], numbers[1]]);
    if op.downcast::<RmsNormGrad>().is_some() {
        recipe.reduce(Columns {
            stack: [1, rows, width],
            reduction: Reduction::Sum,
            terms: "first = INPUT(0) * INPUT(1) * ADDRESS(const A, 2)[row]",
            finish: "OUTPUT(0) = STORED(first)",
            inputs: &[recipe.input(0), recipe.input(1), addresses[4]],
            outputs: &[recipe.output(1)],
            setting: 0.0,
        });
    }
    Some(())
}

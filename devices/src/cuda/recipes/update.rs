//! Optimizer steps and random draws: the ops that read the step's number from memory.

use polyreme_core::DType;
use polyreme_core::ops::{Adam, Distribution, Guarded, Op, Random, Rows, Sgd};

use super::{At, Recipe, each, words};

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    let count = recipe.outputs[0].elements();
    if let Some(Random { distribution, stream, shape, rows }) = op.downcast() {
        let Rows { axis, before, after } = rows.unwrap_or_default();
        let [run, inner] = [axis, axis + 1].map(|first| shape.sizes().iter().skip(first).product::<usize>());
        let numbers = [
            &[count as u64, *stream][..],
            &words([(*distribution == Distribution::Normal).into(), run, before * inner, (before + after) * inner]),
        ]
        .concat();
        let source = recipe.source(DType::F32, "", include_str!("../kernels/random.cu"));
        recipe.call(source, "random_draws", each(count), &[At(0, 0), At(1, 0)], &numbers);
        return Some(());
    }
    let update = Guarded::update(op);
    let (name, reals, flag) = match (update.downcast(), update.downcast()) {
        (Some(&Sgd { momentum, weight_decay }), _) => ("sgd", [momentum, weight_decay, 0.0, 0.0], false),
        (_, Some(&Adam { betas, epsilon, weight_decay, decoupled })) => {
            ("adam", [betas[0], betas[1], epsilon, weight_decay], decoupled)
        }
        _ => return None,
    };
    let states = recipe.inputs.len() - 2;
    let mut alarm = At::NOTHING;
    if op.downcast::<Guarded>().is_some() {
        recipe.zero(states);
        alarm = recipe.output(states);
    }
    let three = |first: At| [0, 1, 2].map(|state| if state < states { At(first.0 + state, 0) } else { At::NOTHING });
    let others = [recipe.input(states), recipe.input(states + 1), alarm];
    let addresses = [three(recipe.input(0)), three(recipe.output(0)), others].concat();
    let source = recipe.source(recipe.outputs[0].dtype, "", include_str!("../kernels/update.cu"));
    // Each block works out the step's corrections, so it gets enough elements to pay for that.
    recipe.call(
        source,
        name,
        each(count.div_ceil(8)),
        &addresses,
        &[&[count as u64][..], &reals.map(f64::to_bits), &[flag.into()]].concat(),
    );
    Some(())
}

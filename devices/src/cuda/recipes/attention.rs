//! Attention and its gradients, by tiles in shared memory. It uses no tensor cores.

use polyreme_core::ops::{Attention, AttentionGrad, Hiding, Op};

use super::{At, Recipe, words};

/// The positions that a block owns, one for each thread.
const THREADS: usize = 64;

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    let backward = op.downcast::<AttentionGrad>();
    let attention: Attention = *backward.map(|op| &op.attention).or(op.downcast())?;
    let slots = attention.slots();
    let sizes = |index: usize| recipe.inputs[index].shape.sizes();
    let [batch, queries, heads, width] = sizes(0)[..] else { return None };
    let [_, keys, key_heads, value_width] = sizes(2)[..] else { return None };
    let bias = slots.bias.map_or(vec![1; 4], sizes);
    let bounds = slots.bounds.map_or(vec![1, 1, 0], sizes);
    let hiding = attention.hiding.unwrap_or(Hiding::FULLY);

    // In the order of the fields of `Arguments` in the source.
    let optional = [slots.bias, slots.bounds, slots.bounds.map(|first| first + 1), slots.seeds];
    let mut addresses = Vec::from_iter((0..3).map(|index| recipe.input(index)));
    addresses.extend(optional.map(|slot| slot.map_or(At::NOTHING, |index| recipe.input(index))));
    addresses.extend((slots.count..recipe.inputs.len()).map(|index| recipe.input(index)));
    addresses.extend((0..recipe.outputs.len()).map(|index| recipe.output(index)));
    addresses.resize(14, At::NOTHING);
    if backward.is_some() {
        addresses.push(recipe.reserve(batch * heads * queries * size_of::<f64>()));
    }
    addresses.resize(15, At::NOTHING);
    let mut numbers = words([queries, keys, heads, key_heads, width, value_width]).to_vec();
    numbers.extend(bias.iter().chain(&bounds[..3]).map(|&size| size as u64));
    numbers.push(hiding.replaces.into());
    numbers.extend([attention.scale, hiding.score, attention.dropout].map(f64::to_bits));

    let defines = format!("#define WIDTH {}", width.max(value_width).max(16).next_power_of_two());
    let source = recipe.source(recipe.inputs[0].dtype, &defines, include_str!("../kernels/attention.cu"));
    let mut call = |name, heads: usize, positions: usize| {
        let grid = [batch * heads * positions.div_ceil(THREADS), 1];
        recipe.call(source.clone(), name, (grid, [THREADS, 1, 1]), &addresses, &numbers);
    };
    if backward.is_some() {
        call("attention_to_queries", heads, queries);
        call("attention_to_keys", key_heads, keys);
    } else {
        call("attention", heads, queries);
    }
    Some(())
}

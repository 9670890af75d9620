//! Attention and its gradients, by tiles in shared memory. It uses no tensor cores.

use polyreme_core::ops::{Attention, AttentionGrad, Hiding, Op};

use super::{Call, Recipe, widened};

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
    let keeps_scores = backward.is_some_and(|op| op.to_scores);

    let call = |recipe: &Recipe, name, own_heads: usize, positions: usize| {
        Call::new(name, include_str!("../kernels/attention.cu"))
            .constant("WIDTH", width.max(value_width).max(16).next_power_of_two())
            .constant("KEEPS_SCORES", keeps_scores.into())
            .reads("queries", recipe.input(0))
            .reads("keys", recipe.input(1))
            .reads("values", recipe.input(2))
            .may_read("bias", slots.bias.map(|index| recipe.input(index)))
            .may_read("bounds", slots.bounds.map(|index| recipe.input(index)))
            .may_read("marks", slots.bounds.map(|index| recipe.input(index + 1)))
            .may_read("seeds", slots.seeds.map(|index| recipe.input(index)))
            .count("query_count", queries)
            .count("key_count", keys)
            .count("heads", heads)
            .count("key_heads", key_heads)
            .count("width", width)
            .count("value_width", value_width)
            .count("bias_samples", bias[0])
            .count("bias_heads", bias[1])
            .count("bias_rows", bias[2])
            .count("bias_columns", bias[3])
            .count("bound_samples", bounds[0])
            .count("bound_heads", bounds[1])
            .count("conditions", bounds[2])
            .flag("replaces", hiding.replaces)
            .real("scale", attention.scale)
            .real("hidden_score", hiding.score)
            .real("dropout", attention.dropout)
            .grid([batch * own_heads * positions.div_ceil(THREADS), 1], [THREADS, 1, 1])
    };
    if backward.is_none() {
        let forward = call(recipe, "attention", heads, queries);
        recipe.launch(forward.writes("results", recipe.output(0)).writes("statistics", recipe.output(1)));
        return Some(());
    }

    // For each row, the dot product of its result and that's gradient.
    let dots = recipe.reserve(widened(recipe.inputs[0].dtype), batch * heads * queries);
    let [results, statistics, to_results] = [0, 1, 2].map(|index| recipe.input(slots.count + index));
    let to_queries = call(recipe, "attention_to_queries", heads, queries)
        .reads("results", results)
        .reads("statistics", statistics)
        .reads("to_results", to_results)
        .writes("to_queries", recipe.output(0))
        .may_write("to_scores", keeps_scores.then(|| recipe.output(3)))
        .writes("dots", dots);
    recipe.launch(to_queries);
    let to_keys = call(recipe, "attention_to_keys", key_heads, keys)
        .reads("statistics", statistics)
        .reads("to_results", to_results)
        .reads("dots", dots)
        .writes("to_keys", recipe.output(1))
        .writes("to_values", recipe.output(2));
    recipe.launch(to_keys);
    Some(())
}

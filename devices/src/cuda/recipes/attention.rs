//! Attention and its gradients, by tiles in shared memory. These are the plain kernels, for what [`flash`] declines.

use polyreme_core::ops::{Attention, AttentionGrad, Hiding, Op};

use super::{Call, Recipe, THREADS, flash, widened};

/// The most positions that a block owns.
const MAX_OWNED: usize = 64;
/// The bytes of a row that one thread holds. It has up to four rows, which must all stay in registers.
const BYTES_OF_THREAD: usize = 128;

/// An op of attention or of its gradients, with its sizes.
pub(super) struct Problem {
    pub attention: Attention,
    pub is_backward: bool,
    /// Whether it gives the gradient of all scores.
    pub keeps_scores: bool,
    pub batch: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub value_width: usize,
    /// The sizes of the bias, or ones.
    pub bias: Vec<usize>,
    /// The samples, heads and conditions that the bounds have.
    pub bounds: Vec<usize>,
}

impl Problem {
    fn of(recipe: &Recipe, op: &dyn Op) -> Option<Self> {
        let backward = op.downcast::<AttentionGrad>();
        let attention: Attention = *backward.map(|op| &op.attention).or(op.downcast())?;
        let slots = attention.slots();
        let sizes = |index: usize| recipe.inputs[index].shape.sizes();
        let [batch, queries, heads, width] = sizes(0)[..] else { return None };
        let [_, keys, key_heads, value_width] = sizes(2)[..] else { return None };
        Some(Self {
            attention,
            is_backward: backward.is_some(),
            keeps_scores: backward.is_some_and(|op| op.to_scores),
            batch,
            heads,
            key_heads,
            queries,
            keys,
            width,
            value_width,
            bias: slots.bias.map_or(vec![1; 4], sizes),
            bounds: slots.bounds.map_or(vec![1, 1, 0], |index| sizes(index)[..3].to_vec()),
        })
    }

    pub fn hiding(&self) -> Hiding {
        self.attention.hiding.unwrap_or(Hiding::FULLY)
    }
}

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    let problem = Problem::of(recipe, op)?;
    if flash::offer(recipe, &problem).is_some() {
        return Some(());
    }
    if problem.is_backward {
        backward(recipe, &problem);
        return Some(());
    }
    let forward = call(recipe, &problem, "attention", problem.heads, problem.queries);
    recipe.launch(forward.writes("results", recipe.output(0)).writes("statistics", recipe.output(1)));
    Some(())
}

fn backward(recipe: &mut Recipe, problem: &Problem) {
    // For each row, the dot product of its result and that's gradient.
    let dots = recipe.reserve(widened(recipe.inputs[0].dtype), problem.batch * problem.heads * problem.queries);
    let [results, statistics, to_results] =
        [0, 1, 2].map(|index| recipe.input(problem.attention.slots().count + index));
    let to_queries = call(recipe, problem, "attention_to_queries", problem.heads, problem.queries)
        .reads("results", results)
        .reads("statistics", statistics)
        .reads("to_results", to_results)
        .writes("to_queries", recipe.output(0))
        .may_write("to_scores", problem.keeps_scores.then(|| recipe.output(3)))
        .writes("dots", dots);
    recipe.launch(to_queries);
    let to_keys = call(recipe, problem, "attention_to_keys", problem.key_heads, problem.keys)
        .reads("statistics", statistics)
        .reads("to_results", to_results)
        .reads("dots", dots)
        .writes("to_keys", recipe.output(1))
        .writes("to_values", recipe.output(2));
    recipe.launch(to_keys);
}

/// A kernel whose blocks own so many positions of so many heads.
fn call(recipe: &Recipe, problem: &Problem, name: &'static str, own_heads: usize, positions: usize) -> Call {
    let slots = problem.attention.slots();
    let width = problem.width.max(problem.value_width).max(16).next_power_of_two();
    let sharers = (width * widened(recipe.inputs[0].dtype).size()).div_ceil(BYTES_OF_THREAD);
    let owned = MAX_OWNED.min(THREADS / sharers);
    Call::new(name, include_str!("../kernels/attention.cu"))
        .constant("WIDTH", width)
        .constant("SHARERS", sharers)
        .constant("KEEPS_SCORES", problem.keeps_scores.into())
        .reads("queries", recipe.input(0))
        .reads("keys", recipe.input(1))
        .reads("values", recipe.input(2))
        .may_read("bias", slots.bias.map(|index| recipe.input(index)))
        .may_read("bounds", slots.bounds.map(|index| recipe.input(index)))
        .may_read("marks", slots.bounds.map(|index| recipe.input(index + 1)))
        .may_read("seeds", slots.seeds.map(|index| recipe.input(index)))
        .count("query_count", problem.queries)
        .count("key_count", problem.keys)
        .count("heads", problem.heads)
        .count("key_heads", problem.key_heads)
        .count("width", problem.width)
        .count("value_width", problem.value_width)
        .count("bias_samples", problem.bias[0])
        .count("bias_heads", problem.bias[1])
        .count("bias_rows", problem.bias[2])
        .count("bias_columns", problem.bias[3])
        .count("bound_samples", problem.bounds[0])
        .count("bound_heads", problem.bounds[1])
        .count("conditions", problem.bounds[2])
        .flag("replaces", problem.hiding().replaces)
        .real("scale", problem.attention.scale)
        .real("hidden_score", problem.hiding().score)
        .real("dropout", problem.attention.dropout)
        .grid([problem.batch * own_heads * positions.div_ceil(owned), 1], [owned * sharers, 1, 1])
}

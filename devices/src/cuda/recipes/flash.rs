//! Attention and its gradients on tensor cores, for operands in `bf16`.

use polyreme_core::DType;
use polyreme_core::ops::Hiding;

use super::attention::Problem;
use super::{Call, Path, Recipe, Tensor};

/// The source of a kernel that uses tensor cores.
macro_rules! source {
    ($file:literal) => {
        concat!(
            include_str!("../kernels/tensor_cores.cu"),
            include_str!("../kernels/flash_summaries.cu"),
            include_str!("../kernels/flash_tiles.cu"),
            include_str!("../kernels/flash_scores.cu"),
            include_str!($file),
        )
    };
}

const SUMMARIES: &str = include_str!("../kernels/flash_summaries.cu");

/// With more features, the gradients of a key and its value would fill a thread's registers.
const MAX_WIDTH: usize = 128;
/// The positions that have one summary.
const RUN: usize = 32;
const WARPS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    Forward,
    ToQueries,
    ToKeys,
}

/// How a kernel divides the scores among its blocks and their steps.
#[derive(Clone, Copy)]
struct Tiling {
    /// A warp owns so many stripes of 16 positions. With two, it uses twice what it loads from shared memory.
    stripes: usize,
    /// The positions of the other side that it meets at a time.
    step: usize,
    /// Whether its own rows stay in registers.
    holds: bool,
}

impl Tiling {
    /// The largest for which NVRTC spills no registers. A bias or dropout needs some of those.
    fn new(pass: Pass, width: usize, has_extras: bool) -> Self {
        match (pass, width, has_extras) {
            (Pass::Forward, ..=64, false) => Self { stripes: 2, step: 64, holds: true },
            (Pass::Forward, _, false) => Self { stripes: 2, step: 32, holds: false },
            (Pass::Forward, ..=64, true) => Self { stripes: 2, step: 32, holds: false },
            (Pass::Forward, _, true) => Self { stripes: 1, step: 32, holds: true },
            (Pass::ToQueries, ..=64, false) => Self { stripes: 2, step: 32, holds: width == 32 },
            (Pass::ToQueries, ..) => Self { stripes: 1, step: 32, holds: true },
            (Pass::ToKeys, 32, _) | (Pass::ToKeys, 64, false) => Self { stripes: 1, step: 64, holds: true },
            (Pass::ToKeys, ..) => Self { stripes: 1, step: 32, holds: width <= 64 },
        }
    }

    fn owned(self) -> usize {
        WARPS * 16 * self.stripes
    }

    /// The kernels assert that it is the size of what they keep there.
    fn shared_bytes(self, pass: Pass, width: usize) -> usize {
        let row = (width + 8) * DType::Bf16.size();
        let own = if pass == Pass::Forward { row } else { 2 * row };
        let met = if pass == Pass::ToKeys { 2 * row + 16 } else { 2 * row };
        self.owned() * own + 2 * self.step * met
    }
}

/// The vectors of all conditions, and the lowest and highest of each of their runs. Without conditions, all are empty.
struct Conditions {
    bounds: Tensor,
    marks: Tensor,
    bound_ranges: Tensor,
    mark_ranges: Tensor,
}

pub(super) fn offer(recipe: &mut Recipe, problem: &Problem) -> Option<()> {
    if !fits(recipe, problem) || !recipe.takes(Path::Attention) {
        return None;
    }
    let conditions = summarize_conditions(recipe, problem);
    if problem.is_backward {
        backward(recipe, problem, &conditions);
        return Some(());
    }
    let forward = call(recipe, problem, &conditions, Pass::Forward)
        .may_read("extreme_runs", None)
        .writes("results", recipe.output(0))
        .writes("statistics", recipe.output(1));
    recipe.launch(forward);
    Some(())
}

fn fits(recipe: &Recipe, problem: &Problem) -> bool {
    let attention = problem.attention;
    let mut operands = vec![0, 1, 2];
    let statistics = if problem.is_backward {
        let results = attention.slots().count;
        operands.extend([results, results + 2]);
        recipe.input(results + 1)
    } else {
        recipe.output(1)
    };
    let has_types = operands.iter().all(|&index| recipe.inputs[index].dtype == DType::Bf16);
    let has_widths = [problem.width, problem.value_width].iter().all(|&width| width % 8 == 0 && width <= MAX_WIDTH);
    let is_empty = operands.iter().any(|&index| recipe.inputs[index].elements() == 0);
    // Offsets within a sample have 32 bits, and go on to the end of the last block.
    let sample = (problem.queries.max(problem.keys) + 128).saturating_mul(problem.heads * MAX_WIDTH);
    let is_small = sample < 1 << 31 && problem.batch < 1 << 31;
    // The largest product must make the largest score.
    let keeps_order = attention.scale as f32 > 0.0;
    let has_numbers = keeps_order && attention.dropout < 1.0 && problem.hiding().score <= Hiding::HIGHEST;
    has_types && statistics.dtype == DType::F32 && has_widths && !is_empty && is_small && has_numbers
}

fn summarize_conditions(recipe: &mut Recipe, problem: &Problem) -> Conditions {
    let Some(first) = problem.attention.slots().bounds else {
        let empty = Tensor { dtype: DType::I64, elements: 0, ..recipe.input(0) };
        return Conditions { bounds: empty, marks: empty, bound_ranges: empty, mark_ranges: empty };
    };
    let vectors: usize = problem.bounds.iter().product();
    let bound_runs = vectors * problem.queries.div_ceil(RUN);
    let mark_runs = vectors * problem.keys.div_ceil(RUN);
    let conditions = Conditions {
        bounds: recipe.input(first),
        marks: recipe.input(first + 1),
        bound_ranges: recipe.reserve(DType::I64, 2 * bound_runs),
        mark_ranges: recipe.reserve(DType::I64, 2 * mark_runs),
    };
    let ranges = Call::new("flash_ranges", SUMMARIES)
        .reads("bounds", conditions.bounds)
        .reads("marks", conditions.marks)
        .writes("bound_ranges", conditions.bound_ranges)
        .writes("mark_ranges", conditions.mark_ranges)
        .integer("vectors", vectors as i64)
        .int("query_count", problem.queries)
        .int("key_count", problem.keys)
        .grid([(bound_runs + mark_runs).div_ceil(WARPS), 1], [32 * WARPS, 1, 1]);
    recipe.launch(ranges);
    conditions
}

fn backward(recipe: &mut Recipe, problem: &Problem, conditions: &Conditions) {
    let first = problem.attention.slots().count;
    let to_results = recipe.input(first + 2);
    let matrices = problem.batch * problem.heads;
    let terms = recipe.reserve(DType::F32, 4 * matrices * problem.queries);
    let extreme_runs = recipe.reserve(DType::I32, matrices * problem.queries.div_ceil(RUN));
    let of_queries = Call::new("flash_query_terms", SUMMARIES)
        .reads("results", recipe.input(first))
        .reads("statistics", recipe.input(first + 1))
        .reads("to_results", to_results)
        .writes("terms", terms)
        .writes("extreme_runs", extreme_runs)
        .int("query_count", problem.queries)
        .int("heads", problem.heads)
        .int("value_width", problem.value_width)
        .grid([extreme_runs.elements, 1], [8 * RUN, 1, 1]);
    recipe.launch(of_queries);

    let to_scores = problem.keeps_scores.then(|| recipe.output(3));
    if let Some(to_scores) = to_scores
        && problem.attention.hiding.is_some()
    {
        recipe.zero(to_scores);
    }
    let call = |pass| {
        call(recipe, problem, conditions, pass)
            .reads("to_results", to_results)
            .reads("terms", terms)
            .may_read("extreme_runs", Some(extreme_runs))
    };
    let to_queries = call(Pass::ToQueries).writes("to_queries", recipe.output(0)).may_write("to_scores", to_scores);
    let to_keys = call(Pass::ToKeys).writes("to_keys", recipe.output(1)).writes("to_values", recipe.output(2));
    recipe.launch(to_queries);
    recipe.launch(to_keys);
}

/// The stride of an axis of a tensor, which is zero if the tensor repeats along it.
fn stride(sizes: &[usize], axis: usize) -> usize {
    if sizes[axis] == 1 { 0 } else { sizes[axis + 1..].iter().product() }
}

/// One of the three large kernels, with the arguments that they share.
fn call(recipe: &Recipe, problem: &Problem, conditions: &Conditions, pass: Pass) -> Call {
    let attention = problem.attention;
    let slots = attention.slots();
    let width = problem.width.max(problem.value_width).next_multiple_of(32);
    let tiling = Tiling::new(pass, width, slots.bias.is_some() || slots.seeds.is_some());
    let shared_bytes = tiling.shared_bytes(pass, width);
    let blocks_of_sample = match pass {
        Pass::Forward | Pass::ToQueries => problem.heads * problem.queries.div_ceil(tiling.owned()),
        Pass::ToKeys => problem.key_heads * problem.keys.div_ceil(tiling.owned()),
    };
    let call = match pass {
        Pass::Forward => Call::new("flash_attention", source!("../kernels/flash_forward.cu")),
        Pass::ToQueries => Call::new("flash_to_queries", source!("../kernels/flash_backward.cu")),
        Pass::ToKeys => Call::new("flash_to_keys", source!("../kernels/flash_backward.cu")),
    };
    call.constant("WIDTH", width)
        .constant("STRIPES", tiling.stripes)
        .constant("STEP", tiling.step)
        .constant("HOLDS", tiling.holds.into())
        .constant("OWNS_KEYS", (pass == Pass::ToKeys).into())
        .constant("SHARED_BYTES", shared_bytes)
        .reads("queries", recipe.input(0))
        .reads("keys", recipe.input(1))
        .reads("values", recipe.input(2))
        .may_read("bias", slots.bias.map(|index| recipe.input(index)))
        .may_read("seeds", slots.seeds.map(|index| recipe.input(index)))
        .reads("bounds", conditions.bounds)
        .reads("marks", conditions.marks)
        .reads("bound_ranges", conditions.bound_ranges)
        .reads("mark_ranges", conditions.mark_ranges)
        .int("query_count", problem.queries)
        .int("key_count", problem.keys)
        .int("heads", problem.heads)
        .int("key_heads", problem.key_heads)
        .int("group", problem.heads / problem.key_heads)
        .int("width", problem.width)
        .int("value_width", problem.value_width)
        .int("conditions", problem.bounds[2])
        .integer("bound_sample_stride", stride(&problem.bounds, 0) as i64)
        .integer("bound_head_stride", stride(&problem.bounds, 1) as i64)
        .integer("bias_sample_stride", stride(&problem.bias, 0) as i64)
        .integer("bias_head_stride", stride(&problem.bias, 1) as i64)
        .int("bias_query_stride", stride(&problem.bias, 2))
        .int("bias_key_stride", stride(&problem.bias, 3))
        .flag("replaces", problem.hiding().replaces)
        .float("hidden_score", problem.hiding().score)
        .float("scale", attention.scale)
        .float("dropout", attention.dropout)
        .float("boost", 1.0 / (1.0 - attention.dropout))
        .grid([problem.batch * blocks_of_sample, 1], [32 * WARPS, 1, 1])
        .shared(shared_bytes)
}

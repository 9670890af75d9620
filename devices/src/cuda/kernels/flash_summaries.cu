// What small kernels work out ahead of flash attention, for each run of 32 positions.

#define METHOD __device__ __forceinline__

constexpr int RUN = 32;
constexpr f32 LOG2_E = 1.4426950408889634f;
constexpr unsigned ALL_LANES = 0xffffffffu;

FUNCTION int at_most(int x, int limit) { return x < limit ? x : limit; }
FUNCTION int runs_of(int positions) { return (positions + RUN - 1) / RUN; }

// Of the bounds or marks of a run.
struct alignas(16) Range {
    i64 lowest, highest;

    METHOD void include(Range other) {
        lowest = other.lowest < lowest ? other.lowest : lowest;
        highest = other.highest > highest ? other.highest : highest;
    }
};

// A warp takes one run. The runs of all bounds come first, and then those of all marks.
KERNEL(flash_ranges) {
    const i64 number = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
    const i64 of_bounds = (i64)a.vectors * runs_of(a.query_count);
    const bool is_bound = number < of_bounds;
    const int positions = is_bound ? a.query_count : a.key_count;
    const i64 run = is_bound ? number : number - of_bounds;
    const i64 vector = run / runs_of(positions);
    if (vector >= a.vectors) return;

    const int position = at_most(run % runs_of(positions) * RUN + threadIdx.x % 32, positions - 1);
    const i64 own = (is_bound ? a.bounds : a.marks)[vector * positions + position];
    Range range{own, own};
    for (int distance = 1; distance < 32; distance *= 2) {
        const i64 lowest = __shfl_xor_sync(ALL_LANES, range.lowest, distance);
        const i64 highest = __shfl_xor_sync(ALL_LANES, range.highest, distance);
        range.include({lowest, highest});
    }
    if (threadIdx.x % 32 == 0) ((Range*)(is_bound ? a.bound_ranges : a.mark_ranges))[run] = range;
}

// An exponent is mostly one fused multiply-add of a product. If a row's largest score is extreme, that would cancel
// badly or overflow, so the score is subtracted first. Rows that see nothing under a finite mask are among those.
FUNCTION bool is_extreme(f32 top) { return fabs(top) > 1024.0f; }

// What the backward pass needs of a query. A weight is 2 to the power of `(score - shift) * LOG2_E + offset`.
struct alignas(16) QueryTerms {
    f32 offset;
    // The dot product of the result and its gradient.
    f32 dot;
    // The largest score if that is extreme, and else zero.
    f32 shift;
};

// A block takes the run of one head, with eight threads for each query. It also notes whether any is extreme.
KERNEL(flash_query_terms) {
    struct alignas(16) Eight {
        bf16 at[8];
    };
    const int runs = runs_of(a.query_count);
    const i64 matrix = blockIdx.x / runs;
    const int query = at_most(blockIdx.x % runs * RUN + threadIdx.x / 8, a.query_count - 1);
    const i64 start = ((matrix / a.heads * a.query_count + query) * a.heads + matrix % a.heads) * a.value_width;

    f32 dot = 0;
    for (int feature = threadIdx.x % 8 * 8; feature < a.value_width; feature += 64) {
        const Eight result = *(const Eight*)(a.results + start + feature);
        const Eight gradient = *(const Eight*)(a.to_results + start + feature);
        UNROLLED for (int at = 0; at < 8; ++at) dot = fmaf(wide(result.at[at]), wide(gradient.at[at]), dot);
    }
    for (int distance = 1; distance < 8; distance *= 2) dot += __shfl_xor_sync(ALL_LANES, dot, distance);

    const i64 row = matrix * a.query_count + query;
    const f32 top = a.statistics[2 * row];
    const f32 shift = is_extreme(top) ? top : 0.0f;
    const f32 offset = log2f(a.statistics[2 * row + 1]) - (top - shift) * LOG2_E;
    const bool is_there = blockIdx.x % runs * RUN + threadIdx.x / 8 < a.query_count;
    if (is_there && threadIdx.x % 8 == 0) ((QueryTerms*)a.terms)[row] = {offset, dot, shift};

    const bool has_extreme = __syncthreads_or(is_extreme(top));
    if (threadIdx.x == 0) a.extreme_runs[blockIdx.x] = has_extreme;
}

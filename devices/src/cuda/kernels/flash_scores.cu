// Which tiles a block of flash attention visits, and how products become scores there.
//
// The rows of a matrix of scores are the positions that the block owns: keys if OWNS_KEYS, and else queries.

// A bit for each of a thread's scores.
struct Flags {
    unsigned stripes[STRIPES] = {};

    METHOD void set_if(bool holds, int row, int column) {
        if (holds) stripes[row / 2] |= 1u << (2 * column + row % 2);
    }
    METHOD bool operator()(int row, int column) const {
        return stripes[row / 2] & 1u << (2 * column + row % 2);
    }
};

struct Tile {
    // Its first position, which is negative after the last tile.
    int first;
    // Whether it is full, and all its pairs are seen. In the backward pass, none of its queries is extreme either.
    bool is_whole;
};

// The positions of a block, in one head of queries of one sample.
template <class Arguments> struct Block {
    const Arguments& a;
    int sample, head, key_head, first;

    METHOD int own_count() const { return OWNS_KEYS ? a.key_count : a.query_count; }
    METHOD int met_count() const { return OWNS_KEYS ? a.query_count : a.key_count; }

    // Beyond the end, the last position stands in, so that all that is read exists.
    METHOD int own_position(int row) const {
        return at_most(first + place_of_row(row), own_count() - 1);
    }
    METHOD int met_position(Tile tile, int column) const {
        return at_most(tile.first + place_of_column(column), met_count() - 1);
    }

    // The number of its head among those of all samples.
    METHOD i64 matrix() const { return (i64)sample * a.heads + head; }

    template <class Element> METHOD Matrix<Element> of_queries(Element* tensor, int width) const {
        return matrix_of(tensor, sample, head, a.query_count, a.heads, width);
    }
    template <class Element> METHOD Matrix<Element> of_keys(Element* tensor, int width) const {
        return matrix_of(tensor, sample, key_head, a.key_count, a.key_heads, width);
    }

    // The number of one of its conditions, among all vectors of bounds or marks.
    METHOD i64 vector(int condition) const {
        return sample * a.bound_sample_stride + head * a.bound_head_stride + condition;
    }

    METHOD Flags hidden(Tile tile) const {
        Flags flags;
        if (tile.is_whole) return flags;
        _Pragma("unroll 1") for (int condition = 0; condition < a.conditions; ++condition) {
            const i64* owned = (OWNS_KEYS ? a.marks : a.bounds) + vector(condition) * own_count();
            const i64* met = (OWNS_KEYS ? a.bounds : a.marks) + vector(condition) * met_count();
            i64 own[ROWS];
            EACH_OF(row, ROWS) own[row] = owned[own_position(row)];
            EACH_OF(column, COLUMNS) {
                const i64 other = met[met_position(tile, column)];
                EACH_OF(row, ROWS) flags.set_if(OWNS_KEYS ? own[row] > other : other > own[row], row, column);
            }
        }
        return flags;
    }

    METHOD Flags dropped(Tile tile) const {
        Flags flags;
        if constexpr (Arguments::has_seeds) {
            const f32* draws = a.seeds + 2 * matrix();
            const u64 seed = bits((u64)__float_as_uint(draws[0]) << 32 | __float_as_uint(draws[1]), 0);
            // Unrolled, the draws would crowd the sums out of the registers.
            _Pragma("unroll 1") for (int column = 0; column < COLUMNS; ++column) {
                const i64 other = tile.first + place_of_column(column);
                EACH_OF(row, ROWS) {
                    const i64 own = first + place_of_row(row);
                    const i64 pair = OWNS_KEYS ? other * a.key_count + own : own * a.key_count + other;
                    flags.set_if(uniform(seed, pair) < a.dropout, row, column);
                }
            }
        }
        return flags;
    }

    METHOD void add_bias(Scores& scores, Tile tile) const {
        const auto* bias = a.bias + sample * a.bias_sample_stride + head * a.bias_head_stride;
        const unsigned own_stride = OWNS_KEYS ? a.bias_key_stride : a.bias_query_stride;
        const unsigned met_stride = OWNS_KEYS ? a.bias_query_stride : a.bias_key_stride;
        EACH_OF(row, ROWS) {
            const auto* of_row = bias + (u64)own_position(row) * own_stride;
            EACH_OF(column, COLUMNS) scores(row, column) += wide(of_row[(u64)met_position(tile, column) * met_stride]);
        }
    }

    // Turns products into scores, but for a factor that it returns. That leaves nothing to do in most tiles.
    METHOD f32 score(Scores& products, Tile tile, Flags hidden) const {
        if (!Arguments::has_bias && tile.is_whole) return a.scale;
        EACH_OF(row, ROWS) EACH_OF(column, COLUMNS) products(row, column) *= a.scale;
        if constexpr (Arguments::has_bias) add_bias(products, tile);
        if (tile.is_whole) return 1;

        EACH_OF(row, ROWS) EACH_OF(column, COLUMNS) {
            f32& score = products(row, column);
            if (hidden(row, column)) score = a.hidden_score + (a.replaces ? 0.0f : score);
        }
        if (tile.first + STEP <= met_count()) return 1;

        EACH_OF(row, ROWS) EACH_OF(column, COLUMNS) {
            if (tile.first + place_of_column(column) >= met_count()) products(row, column) = -INFINITE;
        }
        return 1;
    }
};

// This block's positions, in the first head of queries that they belong to. Under causality, late queries and early
// keys have the most work, so they start first.
template <class Arguments> FUNCTION Block<Arguments> this_block(const Arguments& a) {
    const unsigned blocks = ((OWNS_KEYS ? a.key_count : a.query_count) + OWNED - 1) / OWNED;
    const unsigned heads = OWNS_KEYS ? a.key_heads : a.heads;
    const unsigned matrix = blockIdx.x / blocks;
    const int sample = matrix / heads;
    const unsigned head = matrix % heads;
    const unsigned group = a.group;
    const int number = blockIdx.x % blocks;
    if (OWNS_KEYS) return {a, sample, (int)(head * group), (int)head, number * OWNED};
    return {a, sample, (int)head, (int)(head / group), ((int)blocks - 1 - number) * OWNED};
}

// The range of COUNT positions from `first` on, in one of the vectors of bounds or marks.
template <int COUNT> FUNCTION Range range_of(const void* all, i64 vector, int positions, int first) {
    const Range* runs = (const Range*)all + vector * runs_of(positions);
    Range range = runs[first / RUN];
    EACH_OF(run, COUNT / RUN - 1) range.include(runs[at_most(first / RUN + run + 1, runs_of(positions) - 1)]);
    return range;
}

enum class Visit {
    // The tiles in which some pair may be seen, or in the backward pass may have weight.
    SEEN,
    // All the others.
    HIDDEN,
};

// Goes through the tiles that a block needs, in order. The lanes judge 32 tiles at a time, and all warps alike.
template <class Arguments> struct Walk {
    const Block<Arguments>& block;
    Visit visit;
    // The first position of the tiles that were judged last, and a bit for each of those.
    int first = -32 * STEP;
    unsigned needed = 0, whole = 0;

    METHOD Tile next() {
        while (!needed) {
            first += 32 * STEP;
            if (first >= block.met_count()) return {-1, false};
            judge();
        }
        const int number = __ffs(needed) - 1;
        needed &= needed - 1;
        return {first + number * STEP, (whole >> number & 1) != 0};
    }

    METHOD void judge() {
        constexpr int QUERIES = OWNS_KEYS ? STEP : OWNED;
        constexpr int KEYS = OWNS_KEYS ? OWNED : STEP;
        const Arguments& a = block.a;
        const bool is_there = first + lane() * STEP < block.met_count();
        const int start = is_there ? first + lane() * STEP : first;
        const int query = OWNS_KEYS ? start : block.first;
        const int key = OWNS_KEYS ? block.first : start;

        bool is_seen = true;
        bool is_whole = start + STEP <= block.met_count();
        _Pragma("unroll 1") for (int condition = 0; condition < a.conditions; ++condition) {
            const Range bounds = range_of<QUERIES>(a.bound_ranges, block.vector(condition), a.query_count, query);
            const Range marks = range_of<KEYS>(a.mark_ranges, block.vector(condition), a.key_count, key);
            is_seen &= marks.lowest <= bounds.highest;
            is_whole &= marks.highest <= bounds.lowest;
        }
        bool is_needed = visit == Visit::HIDDEN ? !is_seen : is_seen;
        if constexpr (Arguments::has_extreme_runs) {
            const int runs = runs_of(a.query_count);
            const int* extreme_runs = a.extreme_runs + block.matrix() * runs;
            bool has_extreme = false;
            EACH_OF(run, QUERIES / RUN) has_extreme |= extreme_runs[at_most(query / RUN + run, runs - 1)] != 0;
            is_needed |= has_extreme && a.hidden_score > -INFINITE;
            is_whole &= !has_extreme;
        }
        needed = __ballot_sync(ALL_LANES, is_there && is_needed);
        whole = __ballot_sync(ALL_LANES, is_whole);
    }
};

// Brings a walk's tiles to shared memory. While the block works on one of two stages, the next tile fills the other.
template <class Arguments, class Stage> struct Pipeline {
    Walk<Arguments> walk;
    Stage* stages;
    Tile tile, coming;
    int turn;

    // When it returns, all copies that the block has started before have arrived too.
    METHOD void start() {
        turn = 1;
        fetch();
        await_copies();
        __syncthreads();
    }

    // Whether there is another tile. If not, all threads are done with the stages.
    METHOD bool advance() {
        await_copies();
        __syncthreads();
        tile = coming;
        turn ^= 1;
        if (tile.first < 0) return false;
        fetch();
        return true;
    }

    METHOD const Stage& stage() const { return stages[turn]; }

    METHOD void fetch() {
        coming = walk.next();
        if (coming.first >= 0) stages[turn ^ 1].fetch(walk.block, coming.first);
    }
};

// The stage of the kernels whose blocks own queries.
struct KeyStage {
    TileRows keys, values;

    template <class Arguments> METHOD void fetch(const Block<Arguments>& block, int first) {
        keys.fetch(block.of_keys(block.a.keys, block.a.width), first);
        values.fetch(block.of_keys(block.a.values, block.a.value_width), first);
    }
};

FUNCTION void zero_where(Flags flags, Scores& scores) {
    EACH_OF(row, ROWS) EACH_OF(column, COLUMNS) {
        if (flags(row, column)) scores(row, column) = 0;
    }
}

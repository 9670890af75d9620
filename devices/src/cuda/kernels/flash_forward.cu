// The forward pass of flash attention. A block owns queries, and takes their softmax as the keys pass by.

// Over the four lanes that share a row.
FUNCTION f32 largest_of_row(f32 x) {
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

FUNCTION f32 sum_of_row(f32 x) {
    x += __shfl_xor_sync(ALL_LANES, x, 1);
    return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// Exponentials are taken relative to a base, which follows a row's largest score only when that gets far ahead. So
// after the first tile, the results are seldom scaled and the lanes seldom talk.
struct Softmax {
    static constexpr f32 LEAD = 5;
    f32 bases[ROWS];
    // Of this thread's columns alone.
    f32 tops[ROWS], totals[ROWS];

    METHOD Softmax() {
        EACH_OF(row, ROWS) {
            // It is finite, so that a score of minus infinity has the weight zero.
            bases[row] = -3.4028234663852886e38f;
            tops[row] = -INFINITE;
            totals[row] = 0;
        }
    }

    METHOD void follow(Scores& scores, f32 factor, Features& results) {
        bool is_behind = false;
        EACH_OF(row, ROWS) {
            f32 top = scores(row, 0);
            EACH_OF(column, COLUMNS) top = fmaxf(top, scores(row, column));
            tops[row] = fmaxf(tops[row], top * factor);
            is_behind |= tops[row] - bases[row] > LEAD;
        }
        if (!__any_sync(ALL_LANES, is_behind)) return;

        EACH_OF(row, ROWS) {
            const f32 base = fmaxf(bases[row], largest_of_row(tops[row]));
            const f32 shrinkage = two_to_the((bases[row] - base) * LOG2_E);
            bases[row] = base;
            totals[row] *= shrinkage;
            scale_row(results, row, shrinkage);
        }
    }

    METHOD void exponentiate(Scores& scores, f32 factor) {
        bool has_extreme = false;
        f32 offsets[ROWS];
        EACH_OF(row, ROWS) {
            has_extreme |= is_extreme(bases[row]);
            offsets[row] = -bases[row] * LOG2_E;
        }
        if (__any_sync(ALL_LANES, has_extreme)) {
            EACH_OF(row, ROWS) {
                EACH_OF(column, COLUMNS) scores(row, column) = scores(row, column) * factor - bases[row];
                offsets[row] = 0;
            }
            factor = 1;
        }
        EACH_OF(row, ROWS) EACH_OF(column, COLUMNS) {
            scores(row, column) = two_to_the(fmaf(scores(row, column), factor * LOG2_E, offsets[row]));
            totals[row] += scores(row, column);
        }
    }

    // Whether hidden keys have weight in one of the block's rows, because it sees nothing.
    METHOD bool weighs_hidden(f32 hidden_score) const {
        if (hidden_score == -INFINITE) return false;
        bool is_blind = false;
        EACH_OF(row, ROWS) is_blind |= bases[row] < hidden_score / 2;
        // The vote tells the compiler that the warp stays together, so that it can use uniform registers.
        return __any_sync(ALL_LANES, __syncthreads_or(is_blind));
    }
};

struct ForwardMemory {
    OwnRows queries;
    KeyStage stages[2];
};
static_assert(sizeof(ForwardMemory) == SHARED_BYTES);

KERNEL(flash_attention) {
    ForwardMemory& memory = *(ForwardMemory*)shared_memory();
    const auto block = this_block(a);
    memory.queries.fetch(block.of_queries(a.queries, a.width), block.first);

    Left queries{memory.queries};
    Features results;
    Softmax softmax;
    for (Visit visit = Visit::SEEN;; visit = Visit::HIDDEN) {
        Pipeline<Arguments, KeyStage> tiles{{block, visit}, memory.stages};
        tiles.start();
        queries.hold();
        while (tiles.advance()) {
            const Flags hidden = block.hidden(tiles.tile);
            const Flags dropped = block.dropped(tiles.tile);
            Scores scores = queries.times_transposed(tiles.stage().keys);
            const f32 factor = block.score(scores, tiles.tile, hidden);
            softmax.follow(scores, factor, results);
            softmax.exponentiate(scores, factor);
            zero_where(dropped, scores);
            add_weighted(results, scores, tiles.stage().values);
        }
        if (visit == Visit::HIDDEN || !softmax.weighs_hidden(a.hidden_score)) break;
    }

    EACH_OF(row, ROWS) {
        const f32 top = largest_of_row(softmax.tops[row]);
        const f32 total = sum_of_row(softmax.totals[row]);
        const f32 inverse = total == 0 ? 0.0f : 1 / total;
        scale_row(results, row, inverse * a.boost);

        const int query = block.first + place_of_row(row);
        if (query >= a.query_count || lane() % 4 != 0) continue;
        f32* statistics = a.statistics + 2 * (block.matrix() * a.query_count + query);
        statistics[0] = top == -INFINITE ? 0.0f : top;
        statistics[1] = inverse * two_to_the((top - softmax.bases[row]) * LOG2_E);
    }
    store_rows(block.of_queries(a.results, a.value_width), block.first, results, memory.queries);
}

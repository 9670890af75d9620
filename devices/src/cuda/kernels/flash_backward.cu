// The backward pass of flash attention. One kernel's blocks own queries and the other's own keys, so that each gradient
// is summed by one thread, in order. For that, both compute the weights and the gradients of the scores.

// Turns products into weights, before dropout. `terms(row, column)` gives those of a score's query.
template <class Arguments, class Terms>
FUNCTION void weigh(Scores& products, const Block<Arguments>& block, Tile tile, Flags hidden, const Terms& terms) {
    const f32 factor = block.score(products, tile, hidden) * LOG2_E;
    if (!tile.is_whole) {
        EACH_OF(row, ROWS) EACH_OF(column, COLUMNS) products(row, column) -= terms(row, column).shift;
    }
    EACH_OF(row, ROWS) EACH_OF(column, COLUMNS) {
        products(row, column) = two_to_the(fmaf(products(row, column), factor, terms(row, column).offset));
    }
}

// Turns the gradients of the weights after dropout into those of the scores.
template <class Arguments, class Terms>
FUNCTION void through_softmax(Scores& gradients, Scores& weights, const Arguments& a, Tile tile, Flags dropped,
                              const Terms& terms) {
    EACH_OF(row, ROWS) EACH_OF(column, COLUMNS) {
        f32& gradient = gradients(row, column);
        if (Arguments::has_seeds) gradient = dropped(row, column) ? 0.0f : gradient * a.boost;
        gradient = weights(row, column) * (gradient - terms(row, column).dot);
    }
    if (tile.is_whole || !a.replaces || a.hidden_score == -INFINITE) return;

    // A query that sees nothing has only scores that were replaced.
    EACH_OF(row, ROWS) EACH_OF(column, COLUMNS) {
        if (terms(row, column).shift == a.hidden_score) gradients(row, column) = 0;
    }
}

struct TermsByRow {
    QueryTerms rows[ROWS];

    METHOD const QueryTerms& operator()(int row, int) const { return rows[row]; }
};

template <class Arguments> FUNCTION void store_scores(Scores& gradients, const Block<Arguments>& block, Tile tile) {
    const Arguments& a = block.a;
    EACH_OF(row, ROWS) {
        const int query = block.first + place_of_row(row);
        if (query >= a.query_count) continue;
        auto* of_row = a.to_scores + (block.matrix() * a.query_count + query) * a.key_count + tile.first;
        EACH_OF(column, COLUMNS) {
            const int place = place_of_column(column);
            if (tile.first + place < a.key_count) put(of_row + place, gradients(row, column));
        }
    }
}

struct ToQueriesMemory {
    OwnRows queries, to_results;
    KeyStage stages[2];
};
static_assert(OWNS_KEYS || sizeof(ToQueriesMemory) == SHARED_BYTES);

// If the gradient of all scores is asked for, it also writes that, but for the tiles that it skips.
KERNEL(flash_to_queries) {
    ToQueriesMemory& memory = *(ToQueriesMemory*)shared_memory();
    const auto block = this_block(a);
    memory.queries.fetch(block.of_queries(a.queries, a.width), block.first);
    memory.to_results.fetch(block.of_queries(a.to_results, a.value_width), block.first);
    TermsByRow terms;
    const QueryTerms* of_head = (const QueryTerms*)a.terms + block.matrix() * a.query_count;
    EACH_OF(row, ROWS) terms.rows[row] = of_head[block.own_position(row)];

    Left queries{memory.queries};
    Left to_results{memory.to_results};
    Features to_queries;
    Pipeline<Arguments, KeyStage> tiles{{block, Visit::SEEN}, memory.stages};
    tiles.start();
    queries.hold();
    to_results.hold();
    while (tiles.advance()) {
        const Flags hidden = block.hidden(tiles.tile);
        const Flags dropped = block.dropped(tiles.tile);
        Scores weights = queries.times_transposed(tiles.stage().keys);
        weigh(weights, block, tiles.tile, hidden, terms);
        Scores gradients = to_results.times_transposed(tiles.stage().values);
        through_softmax(gradients, weights, a, tiles.tile, dropped, terms);
        if constexpr (Arguments::has_to_scores) store_scores(gradients, block, tiles.tile);
        add_weighted(to_queries, gradients, tiles.stage().keys);
    }
    scale_all(to_queries, a.scale);
    store_rows(block.of_queries(a.to_queries, a.width), block.first, to_queries, memory.queries);
}

struct TermsByColumn {
    QueryTerms columns[STEP];

    METHOD const QueryTerms& operator()(int, int column) const {
        return columns[place_of_column(column)];
    }
};

struct QueryStage {
    TileRows queries, to_results;
    TermsByColumn terms;

    template <class Arguments> METHOD void fetch(const Block<Arguments>& block, int first) {
        const Arguments& a = block.a;
        const int query = first + threadIdx.x;
        const QueryTerms* from = (const QueryTerms*)a.terms + block.matrix() * a.query_count + query;
        if (threadIdx.x < STEP) start_copy(&terms.columns[threadIdx.x], from, query < a.query_count);
        queries.fetch(block.of_queries(a.queries, a.width), first);
        to_results.fetch(block.of_queries(a.to_results, a.value_width), first);
    }
};

struct ToKeysMemory {
    OwnRows keys, values;
    QueryStage stages[2];
};
static_assert(!OWNS_KEYS || sizeof(ToKeysMemory) == SHARED_BYTES);

// The gradients of keys and their values, summed over the heads that share them.
KERNEL(flash_to_keys) {
    ToKeysMemory& memory = *(ToKeysMemory*)shared_memory();
    const auto lead = this_block(a);
    memory.keys.fetch(lead.of_keys(a.keys, a.width), lead.first);
    memory.values.fetch(lead.of_keys(a.values, a.value_width), lead.first);

    Left keys{memory.keys};
    Left values{memory.values};
    Features to_keys;
    Features to_values;
    for (auto block = lead; block.head < lead.head + a.group; ++block.head) {
        Pipeline<Arguments, QueryStage> tiles{{block, Visit::SEEN}, memory.stages};
        tiles.start();
        keys.hold();
        values.hold();
        while (tiles.advance()) {
            const QueryStage& stage = tiles.stage();
            const Flags hidden = block.hidden(tiles.tile);
            const Flags dropped = block.dropped(tiles.tile);
            Scores weights = keys.times_transposed(stage.queries);
            weigh(weights, block, tiles.tile, hidden, stage.terms);
            Scores kept = weights;
            zero_where(dropped, kept);
            add_weighted(to_values, kept, stage.to_results);

            Scores gradients = values.times_transposed(stage.to_results);
            through_softmax(gradients, weights, a, tiles.tile, dropped, stage.terms);
            add_weighted(to_keys, gradients, stage.queries);
        }
    }
    scale_all(to_keys, a.scale);
    scale_all(to_values, a.boost);
    store_rows(lead.of_keys(a.to_keys, a.width), lead.first, to_keys, memory.keys);
    store_rows(lead.of_keys(a.to_values, a.value_width), lead.first, to_values, memory.values);
}

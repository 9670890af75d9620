// Ops along one axis of a stack of matrices. That axis has `size` rows, of `width` elements.

// The row that a position picks, or -1 after a fault.
template <class Arguments> FUNCTION i64 picked(const Arguments& a, I element) {
    const i64 position = a.positions[element], size = (i64)a.size;
    if (position >= a.lowest && position < size) return position < 0 ? position + size : position;
    a.faults.note(element, position);
    return -1;
}

KERNEL(gather) {
    EACH(pack, a.packs) {
        I matrix = pack;
        const I column = a.packs_of_row.take_from(matrix) * LANES;
        const i64 row = picked(a, a.count.take_from(matrix));
        A x[LANES] = {};
        if (row >= 0) load(x, a.x + (matrix * a.size + (I)row) * a.width + column);
        store(a.y + pack * LANES, x);
    }
}

// Adds to zeros. Each warp owns the rows of one remainder, and a pack of columns for each thread. It goes through all
// positions, 32 at a time, and adds in their order, so there are no atomics.
KERNEL(scatter_add) {
    I matrix = blockIdx.x;
    const I owner = a.owners.take_from(matrix);
    const I column = (a.tiles.take_from(matrix) * 32 + threadIdx.x) * LANES;
    for (I first = 0; first < a.count; first += 32) {
        const i64 row = first + threadIdx.x < a.count ? picked(a, first + threadIdx.x) : -1;
        I rest = row < 0 ? 0 : (I)row;
        const bool is_own = a.owners.take_from(rest) == owner && row >= 0;
        for (unsigned own = __ballot_sync(0xffffffffu, is_own); own; own &= own - 1) {
            const int position = __ffs(own) - 1;
            const I to = (matrix * a.size + (I)__shfl_sync(0xffffffffu, row, position)) * a.width + column;
            if (column >= a.width) continue;
            A sums[LANES], terms[LANES];
            load(sums, a.y + to);
            load(terms, a.x + (matrix * a.count + first + position) * a.width + column);
            EACH_LANE(lane) sums[lane] += terms[lane];
            store(a.y + to, sums);
        }
    }
}

// A NaN beats all.
KERNEL(arg_extreme) {
    const auto beats = [&](A one, A other) {
        return other == other && (one != one || (a.largest ? one > other : one < other));
    };
    EACH(i, a.columns) {
        I matrix = i;
        const I column = a.width.take_from(matrix), width = (I)a.width.size;
        const auto* x = a.x + matrix * a.size * width + column;
        I best = 0;
        for (I row = 1; row < a.size; ++row) {
            const A old = wide(x[best * width]), next = wide(x[row * width]);
            best = beats(next, old) || (a.last && !beats(old, next)) ? row : best;
        }
        a.y[i] = (i64)best;
    }
}

KERNEL(cumsum) {
    EACH(i, a.columns) {
        I matrix = i;
        const I column = a.width.take_from(matrix);
        A total = 0;
        for (I row = 0; row < a.size; ++row) {
            const I at = (matrix * a.size + (a.reverse ? a.size - 1 - row : row)) * (I)a.width.size + column;
            const A before = total;
            total = plus(total, wide(a.x[at]));
            put(a.y + at, a.exclusive ? before : total);
        }
    }
}

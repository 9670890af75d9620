// Pooling and its gradients.

// The first tap of a window that lies on the image, or 0 if none does.
template <class Arguments> FUNCTION i32 first_tap(const Arguments& a, const Position& window) {
    I tap = 0;
    bool is_empty = false;
    UNROLLED for (int axis = 0; axis < 3; ++axis) {
        const Range taps = taps_on_image(a, axis, window.at[axis]);
        is_empty |= taps.start == taps.end;
        tap = tap * (I)a.taps[axis].size + taps.start;
    }
    return is_empty ? 0 : (i32)tap;
}

KERNEL(max_pool) {
    EACH(pack, a.packs) {
        const Spot window = spot_of(a, pack, a.windows);
        const i32 first = first_tap(a, window.position);
        A best[LANES];
        i32 winners[LANES];
        EACH_LANE(lane) {
            best[lane] = -INFINITE;
            winners[lane] = first;
        }
        each_tap(a, window.position, [&](I pixel, I tap) {
            A x[LANES];
            load(x, a.image + (pixel * a.channels + window.channel));
            EACH_LANE(lane) {
                const bool wins = (x[lane] > best[lane]) | (x[lane] != x[lane]);
                best[lane] = wins ? x[lane] : best[lane];
                winners[lane] = wins ? (i32)tap : winners[lane];
            }
        });
        store(a.output + pack * LANES, best);
        store(a.winners + pack * LANES, winners);
    }
}

KERNEL(max_pool_grad) {
    EACH(pack, a.packs) {
        const Spot pixel = spot_of(a, pack, a.pixels);
        A sums[LANES] = {};
        each_window(a, pixel.position, [&](I window, I tap, const Position&) {
            A to_output[LANES];
            i32 winners[LANES];
            load(to_output, a.to_output + (window * a.channels + pixel.channel));
            load(winners, a.winners + (window * a.channels + pixel.channel));
            EACH_LANE(lane) sums[lane] += winners[lane] == (i32)tap ? to_output[lane] : (A)0;
        });
        store(a.to_image + pack * LANES, sums);
    }
}

// One over the number of a window's taps that count: those from `counted_start` up to `counted_end` of each padded axis.
template <class Arguments> FUNCTION A share_of_tap(const Arguments& a, const Position& window) {
    A count = 1;
    UNROLLED for (int axis = 0; axis < 3; ++axis) {
        const I start = taps_before(a, axis, window.at[axis], (I)a.counted_start[axis]);
        const I end = taps_before(a, axis, window.at[axis], (I)a.counted_end[axis]);
        count *= (A)(end - start);
    }
    return (A)1 / count;
}

KERNEL(avg_pool) {
    EACH(pack, a.packs) {
        const Spot window = spot_of(a, pack, a.windows);
        A sums[LANES] = {};
        each_tap(a, window.position, [&](I pixel, I) {
            A x[LANES];
            load(x, a.image + (pixel * a.channels + window.channel));
            EACH_LANE(lane) sums[lane] += x[lane];
        });
        const A share = share_of_tap(a, window.position);
        EACH_LANE(lane) sums[lane] *= share;
        store(a.output + pack * LANES, sums);
    }
}

KERNEL(avg_pool_grad) {
    EACH(pack, a.packs) {
        const Spot pixel = spot_of(a, pack, a.pixels);
        A sums[LANES] = {};
        each_window(a, pixel.position, [&](I window, I, const Position& position) {
            A to_output[LANES];
            load(to_output, a.to_output + (window * a.channels + pixel.channel));
            const A share = share_of_tap(a, position);
            EACH_LANE(lane) sums[lane] += to_output[lane] * share;
        });
        store(a.to_image + pack * LANES, sums);
    }
}

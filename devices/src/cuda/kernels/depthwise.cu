// A convolution in which each channel is a group. The filters have a row of channels for each tap.

template <class X, class Y> FUNCTION void add_products(A (&sums)[LANES], const X* left, const Y* right) {
    A x[LANES];
    A y[LANES];
    load(x, left);
    load(y, right);
    EACH_LANE(lane) sums[lane] += x[lane] * y[lane];
}

KERNEL(depthwise) {
    EACH(pack, a.packs) {
        const Spot window = spot_of(a, pack, a.windows);
        A sums[LANES] = {};
        each_tap(a, window.position, [&](I pixel, I tap) {
            add_products(sums, a.image + (pixel * a.channels + window.channel), a.filters + (tap * a.channels + window.channel));
        });
        store(a.output + pack * LANES, sums);
    }
}

KERNEL(depthwise_image_grad) {
    EACH(pack, a.packs) {
        const Spot pixel = spot_of(a, pack, a.pixels);
        A sums[LANES] = {};
        each_window(a, pixel.position, [&](I window, I tap, const Position&) {
            add_products(sums, a.to_output + (window * a.channels + pixel.channel), a.filters + (tap * a.channels + pixel.channel));
        });
        store(a.to_image + pack * LANES, sums);
    }
}

// Each part is the gradient of all filters from a span of windows. Its threads are neighbours, and so share the cache.
KERNEL(depthwise_filter_grad) {
    EACH(pack, a.packs) {
        const Spot tap = spot_of(a, pack, a.taps);
        const I start = tap.position.image * a.span;
        const I end = smaller(start + a.span, a.all_windows);
        A sums[LANES] = {};
#pragma unroll 2
        for (I window = start; window < end; ++window) {
            const OFFSET pixel = pixel_under(a, position_of(window, a.windows), tap.position.at);
            if (pixel < 0) continue;
            add_products(sums, a.image + ((I)pixel * a.channels + tap.channel), a.to_output + (window * a.channels + tap.channel));
        }
        store(a.parts + pack * LANES, sums);
    }
}

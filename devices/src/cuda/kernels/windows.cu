// How windows slide over channels-last images, for the files that come after this one. There are three axes, of which
// the first may have one position. A thread makes a pack of one pixel or window, so gradients gather and need no atomics.

// A pixel or a window of one image.
struct Position {
    I image;
    I at[3];
};

FUNCTION Position position_of(I index, const Divisor (&sizes)[3]) {
    Position position;
    UNROLLED for (int axis = 2; axis >= 0; --axis) position.at[axis] = sizes[axis].take_from(index);
    position.image = index;
    return position;
}

// The pixel under a tap of a window, counted through all images; or -1 on the padding.
template <class Arguments> FUNCTION OFFSET pixel_under(const Arguments& a, const Position& window, const I (&tap)[3]) {
    I pixel = window.image;
    bool is_inside = true;
    UNROLLED for (int axis = 0; axis < 3; ++axis) {
        // Before the image this wraps, so one comparison does for both ends.
        const I at = window.at[axis] * (I)a.strides[axis].size + tap[axis] * (I)a.dilations[axis].size - (I)a.before[axis];
        is_inside &= at < (I)a.pixels[axis].size;
        pixel = pixel * (I)a.pixels[axis].size + at;
    }
    return is_inside ? (OFFSET)pixel : -1;
}

struct Range {
    I start, end;
};

// How many taps of a window lie before this position of the padded axis.
template <class Arguments> FUNCTION I taps_before(const Arguments& a, int axis, I window, I end) {
    const I start = window * (I)a.strides[axis].size;
    if (end <= start) return 0;
    return smaller(a.dilations[axis].quotient(end - start - 1) + 1, (I)a.taps[axis].size);
}

template <class Arguments> FUNCTION Range taps_on_image(const Arguments& a, int axis, I window) {
    const I start = (I)a.before[axis];
    return Range{taps_before(a, axis, window, start), taps_before(a, axis, window, start + (I)a.pixels[axis].size)};
}

// Calls `visit(pixel, tap)` for each tap of a window that lies on the image, in their order.
template <class Arguments, class Visit> FUNCTION void each_tap(const Arguments& a, const Position& window, Visit visit) {
    Range taps[3];
    UNROLLED for (int axis = 0; axis < 3; ++axis) taps[axis] = taps_on_image(a, axis, window.at[axis]);
    const auto pixel = [&](int axis, I outer, I tap) {
        const I at = window.at[axis] * (I)a.strides[axis].size + tap * (I)a.dilations[axis].size - (I)a.before[axis];
        return outer * (I)a.pixels[axis].size + at;
    };
#pragma unroll 1
    for (I deep = taps[0].start; deep < taps[0].end; ++deep) {
#pragma unroll 1
        for (I high = taps[1].start; high < taps[1].end; ++high) {
            const I row = pixel(1, pixel(0, window.image, deep), high);
            const I first_tap = (deep * (I)a.taps[1].size + high) * (I)a.taps[2].size;
            // This has two loads under way together. With three, sm_80 spills registers.
#pragma unroll 2
            for (I broad = taps[2].start; broad < taps[2].end; ++broad) visit(pixel(2, row, broad), first_tap + broad);
        }
    }
}

// Calls `visit(window, tap)` for each window along one axis that has a tap on this pixel.
template <class Arguments, class Visit> FUNCTION void each_window_along(const Arguments& a, int axis, I pixel, Visit visit) {
    const Divisor& stride = a.strides[axis];
    const I padded = pixel + (I)a.before[axis];
    const I span = ((I)a.taps[axis].size - 1) * (I)a.dilations[axis].size + 1;
    const I start = padded < span ? 0 : stride.quotient(padded - span) + 1;
    const I end = smaller(stride.quotient(padded) + 1, (I)a.windows[axis].size);
#pragma unroll 1
    for (I window = start; window < end; ++window) {
        I tap = padded - window * (I)stride.size;
        if (a.dilations[axis].take_from(tap) == 0) visit(window, tap);
    }
}

// Calls `visit(window, tap, position)` for each window that has a tap on this pixel. Windows count through all images.
template <class Arguments, class Visit> FUNCTION void each_window(const Arguments& a, const Position& pixel, Visit visit) {
    each_window_along(a, 0, pixel.at[0], [&](I deep, I deep_tap) {
        each_window_along(a, 1, pixel.at[1], [&](I high, I high_tap) {
            const I row = (pixel.image * (I)a.windows[0].size + deep) * (I)a.windows[1].size + high;
            const I first_tap = (deep_tap * (I)a.taps[1].size + high_tap) * (I)a.taps[2].size;
            each_window_along(a, 2, pixel.at[2], [&](I broad, I broad_tap) {
                visit(row * (I)a.windows[2].size + broad, first_tap + broad_tap, Position{pixel.image, {deep, high, broad}});
            });
        });
    });
}

// What a thread makes: LANES channels from this one on, of a pixel or a window.
struct Spot {
    Position position;
    I channel;
};

template <class Arguments> FUNCTION Spot spot_of(const Arguments& a, I pack, const Divisor (&sizes)[3]) {
    const I channel = a.packs_across.take_from(pack) * LANES;
    return Spot{position_of(pack, sizes), channel};
}

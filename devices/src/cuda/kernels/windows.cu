// Pooling, and the patches through which a convolution is a product. Images are channels-last, with three axes, of
// which some may have one position. Each thread makes one element, so gradients gather and need no atomics.

struct Axis {
    i64 image, windows, size, stride, dilation, before, after;
};
#define AXIS(number) (((const Axis*)a.axes)[number])

// A channel of a pixel, or of a window.
struct Spot {
    I image, channel;
    OFFSET at[3];
};

template <class Arguments> FUNCTION Spot spot(const Arguments& a, I index, bool of_windows) {
    Spot spot;
    spot.channel = index % a.channels;
    index /= a.channels;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
        const I size = (I)(of_windows ? AXIS(axis).windows : AXIS(axis).image);
        spot.at[axis] = (OFFSET)(index % size);
        index /= size;
    }
    spot.image = index;
    return spot;
}

template <class Arguments> FUNCTION I index_of(const Arguments& a, const Spot& spot, OFFSET d, OFFSET h, OFFSET w, bool of_windows) {
    const OFFSET at[3] = {d, h, w};
    I index = spot.image;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) index = index * (I)(of_windows ? AXIS(axis).windows : AXIS(axis).image) + (I)at[axis];
    return index * a.channels + spot.channel;
}

// The pixel under a window's tap, or -1.
FUNCTION OFFSET pixel_of(const Axis& axis, OFFSET window, int tap) {
    const i64 pixel = window * axis.stride + tap * axis.dilation - axis.before;
    return pixel >= 0 && pixel < axis.image ? (OFFSET)pixel : -1;
}

// The window that has a pixel under this tap, or -1.
FUNCTION OFFSET window_of(const Axis& axis, OFFSET pixel, int tap) {
    const i64 start = pixel + axis.before - tap * axis.dilation;
    if (start < 0 || start >= axis.windows * axis.stride) return -1;
    return (I)start % (I)axis.stride == 0 ? (OFFSET)((I)start / (I)axis.stride) : -1;
}

// Runs over the taps for which `find` has a position on each axis: `d`, `h` and `w`.
#define TAPS(find, spot)                                         \
    for (OFFSET i = 0, d; i < AXIS(0).size; ++i)                 \
        if ((d = find(AXIS(0), spot.at[0], i)) >= 0)             \
            for (OFFSET j = 0, h; j < AXIS(1).size; ++j)         \
                if ((h = find(AXIS(1), spot.at[1], j)) >= 0)     \
                    for (OFFSET k = 0, w; k < AXIS(2).size; ++k) \
                        if ((w = find(AXIS(2), spot.at[2], k)) >= 0)
#define TAP ((i * (OFFSET)AXIS(1).size + j) * (OFFSET)AXIS(2).size + k)
#define ALL_TAPS ((I)(AXIS(0).size * AXIS(1).size * AXIS(2).size))

// A row for each window, with each channel's taps side by side, as the weights have them.
KERNEL(patches) {
    EACH(index, a.count) {
        const Spot window = spot(a, index / ALL_TAPS, true);
        const int tap = (int)(index % ALL_TAPS), high = (int)AXIS(1).size, broad = (int)AXIS(2).size;
        const OFFSET d = pixel_of(AXIS(0), window.at[0], tap / broad / high);
        const OFFSET h = pixel_of(AXIS(1), window.at[1], tap / broad % high), w = pixel_of(AXIS(2), window.at[2], tap % broad);
        put(a.y + index, (d | h | w) < 0 ? (A)0 : wide(a.x[index_of(a, window, d, h, w, false)]));
    }
}

KERNEL(patches_grad) {
    EACH(index, a.count) {
        const Spot pixel = spot(a, index, false);
        A sum = 0;
        TAPS(window_of, pixel) sum += wide(a.x[index_of(a, pixel, d, h, w, true) * ALL_TAPS + TAP]);
        put(a.y + index, sum);
    }
}

KERNEL(max_pool) {
    EACH(index, a.count) {
        const Spot window = spot(a, index, true);
        A best = -INFINITE;
        i32 winner = -1;
        TAPS(pixel_of, window) {
            const A x = wide(a.x[index_of(a, window, d, h, w, false)]);
            winner = winner < 0 || x > best || x != x ? (i32)TAP : winner;
            best = larger(x, best);
        }
        put(a.y + index, best);
        a.winners[index] = winner;
    }
}

KERNEL(max_pool_grad) {
    EACH(index, a.count) {
        const Spot pixel = spot(a, index, false);
        A sum = 0;
        TAPS(window_of, pixel) {
            const I window = index_of(a, pixel, d, h, w, true);
            if (a.winners[window] == TAP) sum += wide(a.x[window]);
        }
        put(a.y + index, sum);
    }
}

// How many of a window's taps count: those on the image and, with the flag, on its padding.
template <class Arguments> FUNCTION A counted(const Arguments& a, OFFSET d, OFFSET h, OFFSET w) {
    const OFFSET at[3] = {d, h, w};
    A count = 1;
#pragma unroll
    for (int number = 0; number < 3; ++number) {
        const Axis& axis = AXIS(number);
        const auto before = [&](i64 end) {
            const i64 room = end - at[number] * axis.stride;
            return room <= 0 ? 0 : smaller((room + axis.dilation - 1) / axis.dilation, axis.size);
        };
        const i64 end = axis.before + axis.image;
        count *= (A)(a.counts_padding ? before(end + axis.after) : before(end) - before(axis.before));
    }
    return count;
}

KERNEL(avg_pool) {
    EACH(index, a.count) {
        const Spot window = spot(a, index, true);
        A sum = 0;
        TAPS(pixel_of, window) sum += wide(a.x[index_of(a, window, d, h, w, false)]);
        put(a.y + index, sum / counted(a, window.at[0], window.at[1], window.at[2]));
    }
}

KERNEL(avg_pool_grad) {
    EACH(index, a.count) {
        const Spot pixel = spot(a, index, false);
        A sum = 0;
        TAPS(window_of, pixel) sum += wide(a.x[index_of(a, pixel, d, h, w, true)]) / counted(a, d, h, w);
        put(a.y + index, sum);
    }
}

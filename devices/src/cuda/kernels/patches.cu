// The patches through which a convolution is a product. Each window has one for each group: the group's channels under
// the first tap, those under the next, and so on, and then zeros up to the depth.

// Goes on to the next tap. After the last one, the first axis is out of range.
template <class Arguments> FUNCTION void advance(const Arguments& a, I (&tap)[3]) {
    ++tap[2];
    UNROLLED for (int axis = 2; axis > 0; --axis) {
        if (tap[axis] == (I)a.taps[axis].size) {
            tap[axis] = 0;
            ++tap[axis - 1];
        }
    }
}

// With WHOLE, a pack lies under one tap. Without, as for the three colours of a photograph, only the store is wide.
template <bool WHOLE, class Arguments, class X> FUNCTION void gather_pack(const Arguments& a, I pack, const X* image) {
    I rest = pack;
    I column = a.packs_deep.take_from(rest) * LANES;
    const I group = a.groups.take_from(rest);
    const Position window = position_of(rest, a.windows);
    I input = a.inputs.take_from(column);
    I tap[3];
    tap[2] = a.taps[2].take_from(column);
    tap[1] = a.taps[1].take_from(column);
    tap[0] = column;

    const auto find_pixel = [&] { return tap[0] < (I)a.taps[0].size ? pixel_under(a, window, tap) : -1; };
    OFFSET pixel = find_pixel();
    const auto source = [&] { return image + ((I)pixel * a.channels + group * (I)a.inputs.size + input); };
    X values[LANES] = {};
    if constexpr (WHOLE) {
        if (pixel >= 0) load(values, source());
    } else {
        EACH_LANE(lane) {
            if (pixel >= 0) values[lane] = *source();
            if (++input == (I)a.inputs.size) {
                input = 0;
                advance(a, tap);
                pixel = find_pixel();
            }
        }
    }
    store(a.patches + pack * LANES, values);
}

KERNEL(patches) {
    EACH(pack, a.packs) gather_pack<true>(a, pack, a.image);
}

KERNEL(patches_of_odd_channels) {
    EACH(pack, a.packs) gather_pack<false>(a, pack, a.image);
}

KERNEL(patches_grad) {
    EACH(pack, a.packs) {
        const Spot pixel = spot_of(a, pack, a.pixels);
        I group = pixel.channel;
        const I input = a.inputs.take_from(group);
        A sums[LANES] = {};
        each_window(a, pixel.position, [&](I window, I tap, const Position&) {
            A to_patch[LANES];
            load(to_patch, a.to_patches + ((window * a.groups + group) * a.depth + tap * (I)a.inputs.size + input));
            EACH_LANE(lane) sums[lane] += to_patch[lane];
        });
        store(a.to_image + pack * LANES, sums);
    }
}

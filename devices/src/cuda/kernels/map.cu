// Any function of elements, and any copy. Each of INPUTS and OUTPUTS is walked by its own strides, a pack at a time, and
// BODY says what happens in each lane. The fastest axis comes first.

FUNCTION OFFSET offset_of(const I (&position)[AXES], const i64 (&strides)[AXES]) {
    OFFSET offset = 0;
    UNROLLED for (int axis = 0; axis < AXES; ++axis) offset += (OFFSET)position[axis] * (OFFSET)strides[axis];
    return offset;
}

template <bool REPEATS, class Y, class X> FUNCTION void read(Y (&to)[LANES], const X* from, I left) {
    if constexpr (REPEATS) {
        const Y repeated = as<Y>(*from);
        EACH_LANE(lane) to[lane] = repeated;
    } else {
        load(to, from, left);
    }
}

#define READ(name, type, repeats) \
    type name[LANES];             \
    read<repeats>(name, a.name + offset_of(position, a.name##_strides), left);
#define DECLARE(name, type) type name[LANES];
#define WRITE(name, type) store(a.name + offset_of(position, a.name##_strides), name, left);

KERNEL(map) {
    EACH(pack, a.packs) {
        const I left = a.count - pack * LANES;
        I position[AXES];
        I rest = pack;
        UNROLLED for (int axis = 0; axis + 1 < AXES; ++axis) position[axis] = a.sizes[axis].take_from(rest);
        position[AXES - 1] = rest;

        INPUTS(READ)
        OUTPUTS(DECLARE)
        EACH_LANE(lane) { BODY }
        OUTPUTS(WRITE)
    }
}

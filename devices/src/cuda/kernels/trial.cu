// The inputs on which a fast path is compared with the plain one.

KERNEL(draw) {
    EACH(i, a.count) {
        const f32 draw = uniform((u64)a.seed, i);
        I rest = i;
        const f32 position = (f32)a.period.take_from(rest);
        put(a.x + i, (f32)a.lowest + (f32)a.range * draw + (f32)a.slope * position);
    }
}

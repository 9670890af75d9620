// Random tensors. A draw follows from its position in the whole batch, of which this tensor has runs.

KERNEL(random_draws) {
    const u64 key = bits(bits(bits((u64)a.state[0], 0), (u64)a.state[1]), (u64)a.stream);
    EACH(i, a.count) {
        const u64 position = i + (u64)a.before + a.run.quotient(i) * (u64)a.between;
        if constexpr (IS_NORMAL) {
            const f64 radius = uniform(key, 2 * position), angle = uniform(key, 2 * position + 1);
            a.draws[i] = (f32)(sqrt(-2 * log(1 - radius)) * cos(6.283185307179586 * angle));
        } else {
            a.draws[i] = uniform(key, position);
        }
    }
}

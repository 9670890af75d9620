// Random tensors. A draw follows from its position in the whole batch.

// Words 2 to 7: the count, the stream, whether they are normal, a run's length, what lies before the first, and between two.
KERNEL(random_draws) {
    const u64* state = ADDRESS(const u64, 0);
    const u64 key = bits(bits(bits(state[0], 0), state[1]), words.at[3]);
    EACH(i, COUNT(2)) {
        const u64 position = i + words.at[6] + i / COUNT(5) * words.at[7];
        f32 draw = uniform(key, position);
        if (words.at[4]) {
            const f64 radius = uniform(key, 2 * position), angle = uniform(key, 2 * position + 1);
            draw = (f32)(sqrt(-2 * log(1 - radius)) * cos(6.283185307179586 * angle));
        }
        ADDRESS(f32, 1)[i] = draw;
    }
}

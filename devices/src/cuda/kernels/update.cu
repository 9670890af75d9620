// Optimizer steps. The addresses are the weight and two states, as they were and as they will be; the gradient; the
// rate, the gradient's factor and the step; and the alarm of a guarded step. The step is read here, so that a replayed
// graph sees each one's.

#define OLD(number) wide(ADDRESS(const T, number)[i])
#define NEW(number) ADDRESS(T, 3 + number)[i]
#define GRADIENT OLD(6)
#define SETTINGS ADDRESS(const f64, 7)
#define ALARM ADDRESS(T, 8)
#define LENGTH COUNT(9)

// Under a guard, a gradient that is not finite leaves so many tensors as they were, and raises the alarm.
FUNCTION bool is_held_back(const Words& words, I i, A gradient, int tensors) {
    if (ALARM == nullptr || gradient * (A)0 == (A)0) return false;
    for (int tensor = 0; tensor < tensors; tensor++) NEW(tensor) = ADDRESS(const T, tensor)[i];
    *ALARM = STORED(gradient * (A)0);
    return true;
}

// Words 10 and 11: the momentum and the decay.
KERNEL(sgd) {
    const A rate = (A)SETTINGS[0], scale = (A)SETTINGS[1], momentum = (A)REAL(10), decay = (A)REAL(11);
    const bool has_velocity = REAL(10) != 0;
    EACH(i, LENGTH) {
        if (is_held_back(words, i, GRADIENT * scale, 1 + has_velocity)) continue;
        const A weight = OLD(0);
        A step = GRADIENT * scale + decay * weight;
        if (has_velocity) {
            step = momentum * OLD(1) + step;
            NEW(1) = STORED(step);
        }
        NEW(0) = STORED(weight - rate * step);
    }
}

// Words 10 to 14: the betas, epsilon, the decay, and whether that is decoupled.
KERNEL(adam) {
    __shared__ A corrections[2];
    const f64* settings = SETTINGS;
    if (threadIdx.x == 0) {
        corrections[0] = (A)(settings[0] / (1 - pow(REAL(10), settings[2])));
        corrections[1] = (A)(1 / sqrt(1 - pow(REAL(11), settings[2])));
    }
    __syncthreads();
    const A stride = corrections[0], unbias = corrections[1], scale = (A)settings[1], epsilon = (A)REAL(12);
    const A shrink = (A)(words.at[14] ? 1 - settings[0] * REAL(13) : 1), decay = (A)(words.at[14] ? 0 : REAL(13));
    const A kept[2] = {(A)REAL(10), (A)REAL(11)}, added[2] = {(A)(1 - REAL(10)), (A)(1 - REAL(11))};
    EACH(i, LENGTH) {
        if (is_held_back(words, i, GRADIENT * scale, 3)) continue;
        const A weight = OLD(0), g = GRADIENT * scale + decay * weight;
        const A mean = kept[0] * OLD(1) + added[0] * g, square = kept[1] * OLD(2) + added[1] * g * g;
        NEW(0) = STORED(weight * shrink - stride * mean / (sqrt(square) * unbias + epsilon));
        NEW(1) = STORED(mean);
        NEW(2) = STORED(square);
    }
}

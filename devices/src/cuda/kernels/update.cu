// Optimizer steps. The settings are read from memory, so that a replayed graph sees each step's.

struct Settings {
    f64 rate, gradient_factor, step;
};

// Has the grid go through the packs of the weight.
#define EACH_PACK                                                                                       \
    for (I at = ((I)blockIdx.x * blockDim.x + threadIdx.x) * LANES, left = a.count - at; at < a.count; \
         at += (I)gridDim.x * blockDim.x * LANES, left = a.count - at)
#define PACK(name) \
    A name[LANES]; \
    load(name, a.name + at, left)

// Under a guard, a gradient that is not finite leaves its element as it was, and raises the alarm.
template <class Arguments> FUNCTION bool is_held_back(const Arguments& a, A gradient) {
    if constexpr (Arguments::has_alarm) {
        if (gradient * (A)0 == (A)0) return false;
        put(a.alarm, gradient * (A)0);
    }
    return Arguments::has_alarm;
}

KERNEL(sgd) {
    const Settings settings = *(const Settings*)a.settings;
    const A rate = (A)settings.rate, factor = (A)settings.gradient_factor, momentum = (A)a.momentum, decay = (A)a.decay;
    EACH_PACK {
        PACK(weight);
        PACK(gradient);
        A velocity[LANES];
        if constexpr (Arguments::has_velocity) load(velocity, a.velocity + at, left);
        EACH_LANE(lane) {
            if (is_held_back(a, gradient[lane] * factor)) continue;
            A step = gradient[lane] * factor + decay * weight[lane];
            if constexpr (Arguments::has_velocity) step = velocity[lane] = momentum * velocity[lane] + step;
            weight[lane] -= rate * step;
        }
        store(a.new_weight + at, weight, left);
        if constexpr (Arguments::has_velocity) store(a.new_velocity + at, velocity, left);
    }
}

// The power of a number by a whole one, in a few registers.
FUNCTION f64 raised(f64 base, u64 exponent) {
    f64 result = 1;
    for (; exponent; exponent /= 2, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}

KERNEL(adam) {
    __shared__ A corrections[2];
    const Settings settings = *(const Settings*)a.settings;
    if (threadIdx.x == 0) {
        corrections[0] = (A)(settings.rate / (1 - raised(a.mean_beta, (u64)settings.step)));
        corrections[1] = (A)(1 / sqrt(1 - raised(a.square_beta, (u64)settings.step)));
    }
    __syncthreads();
    const A stride = corrections[0], unbias = corrections[1];
    const A factor = (A)settings.gradient_factor, epsilon = (A)a.epsilon;
    const A shrink = (A)(a.is_decoupled ? 1 - settings.rate * a.decay : 1), decay = (A)(a.is_decoupled ? 0 : a.decay);
    const A mean_kept = (A)a.mean_beta, mean_added = (A)(1 - a.mean_beta);
    const A square_kept = (A)a.square_beta, square_added = (A)(1 - a.square_beta);
    EACH_PACK {
        PACK(weight);
        PACK(gradient);
        PACK(mean);
        PACK(square);
        EACH_LANE(lane) {
            if (is_held_back(a, gradient[lane] * factor)) continue;
            const A g = gradient[lane] * factor + decay * weight[lane];
            mean[lane] = mean_kept * mean[lane] + mean_added * g;
            square[lane] = square_kept * square[lane] + square_added * g * g;
            weight[lane] = weight[lane] * shrink - stride * mean[lane] / (sqrt(square[lane]) * unbias + epsilon);
        }
        store(a.new_weight + at, weight, left);
        store(a.new_mean + at, mean, left);
        store(a.new_square + at, square, left);
    }
}

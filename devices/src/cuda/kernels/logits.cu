// Softmax, and cross-entropy together with its gradient.

// The largest of some logits, and the sum of their exponentials less that. A NaN reaches the result through the sum.
struct Exponentials {
    A top = -INFINITE, total = 0;

    __device__ __forceinline__ void add(const A (&logits)[LANES]) {
        const A before = top;
        EACH_LANE(lane) top = logits[lane] > top ? logits[lane] : top;
        const A shift = top == -INFINITE ? (A)0 : top;
        if (top != before) total *= exp(before - shift);
        EACH_LANE(lane) total += exp(logits[lane] - shift);
    }

    __device__ __forceinline__ void merge_across() {
        const A own = top;
        top = largest_across(own);
        total = sum_across(total * exp(own - top));
    }
};

KERNEL(softmax) {
    Exponentials all;
    EACH_PACK(column) {
        PACK(x, ROW(x) + column);
        all.add(x);
    }
    all.merge_across();
    const A shift = log(all.total), factor = (A)1 / all.total;
    EACH_PACK(column) {
        PACK(y, ROW(x) + column);
        EACH_LANE(lane) y[lane] = a.gives_logarithms ? y[lane] - all.top - shift : exp(y[lane] - all.top) * factor;
        store(ROW(y) + column, y);
    }
}

template <class Arguments> FUNCTION A bias_of(const Arguments& a, I column) {
    if constexpr (Arguments::has_bias) return wide(a.bias[column]); else return 0;
}

// The columns beyond the classes are padding, and have no weight.
template <class Arguments> FUNCTION void load_logits(const Arguments& a, A (&logits)[LANES], I column) {
    load(logits, ROW(logits) + column);
    EACH_LANE(lane) logits[lane] = column + lane < a.classes ? logits[lane] + bias_of(a, column + lane) : (A)-INFINITE;
}

// The gradient may take the logits' place.
KERNEL(cross_entropy) {
    const i64 label = a.labels[blockIdx.x];
    const bool counts = label >= 0 && (u64)label < (u64)a.classes;
    if (!counts && label != a.ignored) a.faults.note(a.first_row + blockIdx.x, label);

    Exponentials all;
    A loss = 0, rivals = 0;
    if (counts) {
        const A own = wide(ROW(logits)[label]) + bias_of(a, (I)label);
        EACH_PACK(column) {
            A logits[LANES];
            load_logits(a, logits, column);
            all.add(logits);
            EACH_LANE(lane) rivals += logits[lane] > own || (logits[lane] == own && column + lane < (I)label);
        }
        all.merge_across();
        loss = log(all.total) - (own - all.top);
    }
    if constexpr (Arguments::has_losses) {
        if (threadIdx.x == 0) put(a.losses + blockIdx.x, loss);
    }
    if constexpr (Arguments::has_hits) {
        rivals = sum_across(rivals);
        if (threadIdx.x == 0) a.hits[blockIdx.x] = counts && rivals == 0 && loss == loss;
    }
    if constexpr (Arguments::has_to_logits) {
        const A to_loss = wide(a.to_losses[blockIdx.x]), factor = to_loss / all.total;
        EACH_PACK(column) {
            A to_logits[LANES] = {};
            if (counts) {
                load_logits(a, to_logits, column);
                EACH_LANE(lane) {
                    const A of_label = column + lane == (I)label ? to_loss : (A)0;
                    to_logits[lane] = exp(to_logits[lane] - all.top) * factor - of_label;
                }
            }
            store(ROW(to_logits) + column, to_logits);
        }
    }
}

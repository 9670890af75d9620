// Attention. SHARERS neighbouring threads own one position of one head, and keep its features in their registers,
// padded to WIDTH. The positions that they meet pass through shared memory a tile at a time, and a tile that no thread
// needs is skipped.

constexpr int TILE = WIDTH * sizeof(A) > 1024 ? 8 : 16;

constexpr int OWN_WIDTH = WIDTH / SHARERS;

#define FEATURES(d) UNROLLED for (int d = 0; d < OWN_WIDTH; ++d)

FUNCTION bool is_first_sharer() { return threadIdx.x % SHARERS == 0; }

// Which feature a thread's register holds. The sharers take 16 bytes in turn, so that they read different banks.
FUNCTION int feature(int d) {
    constexpr int RUN = 16 / sizeof(A);
    return (d / RUN * SHARERS + threadIdx.x % SHARERS) * RUN + d % RUN;
}

// One head of queries of one sample.
template <class Arguments> struct Head {
    const Arguments& a;
    u64 sample, head;

    __device__ u64 of_query(u64 query, u64 width) const { return ((sample * a.query_count + query) * a.heads + head) * width; }
    __device__ u64 of_key(u64 key, u64 width) const {
        return ((sample * a.key_count + key) * a.key_heads + head / (a.heads / a.key_heads)) * width;
    }
    __device__ u64 row(u64 query) const { return (sample * a.heads + head) * a.query_count + query; }

    __device__ bool sees(u64 query, u64 key) const {
        if constexpr (Arguments::has_bounds) {
            const u64 first = (sample % a.bound_samples * a.bound_heads + head % a.bound_heads) * a.conditions;
            for (u64 condition = first; condition < first + a.conditions; ++condition)
                if (a.marks[condition * a.key_count + key] > a.bounds[condition * a.query_count + query]) return false;
        }
        return true;
    }

    // Whether the hidden keys have weight in a row whose largest score is `top`, because it sees nothing.
    __device__ bool weighs_hidden(A top) const { return a.hidden_score > -INFINITE && (f64)top < a.hidden_score / 2; }

    __device__ A score(A product, u64 query, u64 key) const {
        A score = product * (A)a.scale;
        if constexpr (Arguments::has_bias) {
            const u64 matrix = sample % a.bias_samples * a.bias_heads + head % a.bias_heads;
            score += wide(a.bias[(matrix * a.bias_rows + query % a.bias_rows) * a.bias_columns + key % a.bias_columns]);
        }
        if (sees(query, key)) return score;
        return a.replaces ? (A)a.hidden_score : score + (A)a.hidden_score;
    }

    // What dropout multiplies a weight by.
    __device__ A kept(u64 query, u64 key) const {
        if constexpr (Arguments::has_seeds) {
            const f32* draws = a.seeds + 2 * (sample * a.heads + head);
            const u64 seed = bits((u64)__float_as_uint(draws[0]) << 32 | __float_as_uint(draws[1]), 0);
            return uniform(seed, query * a.key_count + key) >= (f32)a.dropout ? (A)(1 / (1 - a.dropout)) : (A)0;
        } else {
            return 1;
        }
    }

    // Whether a pair adds anything to a gradient.
    __device__ bool matters(u64 query, u64 key) const {
        return KEEPS_SCORES || sees(query, key) || weighs_hidden(a.statistics[2 * row(query)]);
    }

    // The gradient of a score, and its weight after dropout.
    __device__ A to_score(A product, A to_weight, A dot, u64 query, u64 key, A& weight) const {
        const A top = a.statistics[2 * row(query)], factor = kept(query, key);
        const A share = exp(score(product, query, key) - top) * a.statistics[2 * row(query) + 1];
        weight = share * factor;
        return a.replaces && top == (A)a.hidden_score ? (A)0 : share * (to_weight * factor - dot);
    }
};

template <class T> FUNCTION void load_features(A* to, const T* from, int width, bool is_there) {
    FEATURES(d) to[d] = is_there && feature(d) < width ? wide(from[feature(d)]) : (A)0;
}

template <class T> FUNCTION void store_features(T* to, const A* from, int width, A factor) {
    FEATURES(d) if (feature(d) < width) put(to + feature(d), from[d] * factor);
}

// All lanes of the warp must come here. Each sharer gets the same bits.
FUNCTION A sum_of_sharers(A sum) {
    UNROLLED for (int distance = 1; distance < SHARERS; distance *= 2) {
        sum += __shfl_xor_sync(0xffffffffu, sum, distance);
    }
    return sum;
}

// Of the features in the sharers' registers and a row of a tile.
FUNCTION A dot_product(const A* own, const A* row) {
    A sum = 0;
    FEATURES(d) sum += own[d] * row[feature(d)];
    return sum_of_sharers(sum);
}

// Has the block load `count` rows that are `across` apart.
template <class T> FUNCTION void load_tile(A (*tile)[WIDTH], const T* from, u64 across, u64 width, int count) {
    for (int at = threadIdx.x; at < count * WIDTH; at += blockDim.x)
        tile[at / WIDTH][at % WIDTH] = (u64)(at % WIDTH) < width ? wide(from[at / WIDTH * across + at % WIDTH]) : (A)0;
}

FUNCTION int tile_size(u64 first, u64 count) { return count - first < (u64)TILE ? (int)(count - first) : TILE; }

// This thread's position among `count`, and the number of its head among those of all samples.
FUNCTION u64 own_position(u64 count, u64& head) {
    const unsigned owned = blockDim.x / SHARERS;
    const unsigned blocks = (count + owned - 1) / owned;
    head = blockIdx.x / blocks;
    return blockIdx.x % blocks * (u64)owned + threadIdx.x / SHARERS;
}

KERNEL(attention) {
    alignas(16) __shared__ A keys[TILE][WIDTH], values[TILE][WIDTH];
    u64 number;
    const u64 query = own_position(a.query_count, number);
    const Head<Arguments> head{a, number / a.heads, number % a.heads};
    const bool is_there = query < a.query_count;
    A features[OWN_WIDTH], result[OWN_WIDTH], top, total;
    load_features(features, a.queries + head.of_query(query, a.width), a.width, is_there);
    // A second round takes in the hidden keys, if they have weight in some row.
    for (bool skips_hidden = true;; skips_hidden = false) {
        top = -INFINITE;
        total = 0;
        FEATURES(d) result[d] = 0;
        for (u64 first = 0; first < a.key_count; first += TILE) {
            const int count = tile_size(first, a.key_count);
            bool is_needed = !skips_hidden;
            for (int at = 0; is_there && !is_needed && at < count; ++at) is_needed = head.sees(query, first + at);
            // The vote also waits until all are done with the tile before.
            if (!__syncthreads_or(is_needed)) continue;
            load_tile(keys, a.keys + head.of_key(first, a.width), a.key_heads * a.width, a.width, count);
            load_tile(values, a.values + head.of_key(first, a.value_width), a.key_heads * a.value_width, a.value_width, count);
            __syncthreads();
            for (int at = 0; at < count; ++at) {
                const A product = dot_product(features, keys[at]);
                if (!is_there || !is_needed) continue;
                const A score = head.score(product, query, first + at);
                if (score == -INFINITE) continue;
                if (score > top) {
                    const A factor = exp(top - score);
                    total *= factor;
                    FEATURES(d) result[d] *= factor;
                    top = score;
                }
                const A share = exp(score - top), weight = share * head.kept(query, first + at);
                total += share;
                FEATURES(d) result[d] += weight * values[at][feature(d)];
            }
        }
        if (!skips_hidden || !__syncthreads_or(is_there && head.weighs_hidden(top))) break;
    }
    if (!is_there) return;
    const A inverse_sum = total == 0 ? (A)0 : (A)1 / total;
    store_features(a.results + head.of_query(query, a.value_width), result, a.value_width, inverse_sum);
    if (!is_first_sharer()) return;
    a.statistics[2 * head.row(query)] = top == -INFINITE ? (A)0 : top;
    a.statistics[2 * head.row(query) + 1] = inverse_sum;
}

// It also writes the rows' dot products, and the gradient of all scores if that is asked for.
KERNEL(attention_to_queries) {
    alignas(16) __shared__ A keys[TILE][WIDTH], values[TILE][WIDTH];
    u64 number;
    const u64 query = own_position(a.query_count, number);
    const Head<Arguments> head{a, number / a.heads, number % a.heads};
    const bool is_there = query < a.query_count;
    A features[OWN_WIDTH], to_result[OWN_WIDTH], sums[OWN_WIDTH];
    load_features(features, a.queries + head.of_query(query, a.width), a.width, is_there);
    load_features(to_result, a.to_results + head.of_query(query, a.value_width), a.value_width, is_there);
    load_features(sums, a.results + head.of_query(query, a.value_width), a.value_width, is_there);
    A dot = 0;
    FEATURES(d) dot += sums[d] * to_result[d];
    dot = sum_of_sharers(dot);
    FEATURES(d) sums[d] = 0;
    for (u64 first = 0; first < a.key_count; first += TILE) {
        const int count = tile_size(first, a.key_count);
        bool is_needed = false;
        for (int at = 0; is_there && !is_needed && at < count; ++at) is_needed = head.matters(query, first + at);
        if (!__syncthreads_or(is_needed)) continue;
        load_tile(keys, a.keys + head.of_key(first, a.width), a.key_heads * a.width, a.width, count);
        load_tile(values, a.values + head.of_key(first, a.value_width), a.key_heads * a.value_width, a.value_width, count);
        __syncthreads();
        for (int at = 0; at < count; ++at) {
            const A product = dot_product(features, keys[at]);
            const A to_weight = dot_product(to_result, values[at]);
            if (!is_needed) continue;
            A weight;
            const A to_score = head.to_score(product, to_weight, dot, query, first + at, weight);
            if constexpr (Arguments::has_to_scores) {
                if (is_first_sharer()) put(a.to_scores + head.row(query) * a.key_count + first + at, to_score);
            }
            FEATURES(d) sums[d] += to_score * keys[at][feature(d)];
        }
    }
    if (!is_there) return;
    store_features(a.to_queries + head.of_query(query, a.width), sums, a.width, (A)a.scale);
    if (is_first_sharer()) a.dots[head.row(query)] = dot;
}

// The gradients of a key and its value, summed over the heads that share them, in order.
KERNEL(attention_to_keys) {
    alignas(16) __shared__ A queries[TILE][WIDTH], to_results[TILE][WIDTH];
    u64 number;
    const u64 key = own_position(a.key_count, number), group = a.heads / a.key_heads;
    const Head<Arguments> lead{a, number / a.key_heads, number % a.key_heads * group};
    const bool is_there = key < a.key_count;
    A features[OWN_WIDTH], value[OWN_WIDTH], to_key[OWN_WIDTH], to_value[OWN_WIDTH];
    load_features(features, a.keys + lead.of_key(key, a.width), a.width, is_there);
    load_features(value, a.values + lead.of_key(key, a.value_width), a.value_width, is_there);
    FEATURES(d) to_key[d] = to_value[d] = 0;
    for (u64 own = 0; own < group; ++own) {
        const Head<Arguments> head{a, lead.sample, lead.head + own};
        for (u64 first = 0; first < a.query_count; first += TILE) {
            const int count = tile_size(first, a.query_count);
            bool is_needed = false;
            for (int at = 0; is_there && !is_needed && at < count; ++at) is_needed = head.matters(first + at, key);
            if (!__syncthreads_or(is_needed)) continue;
            const auto* gradients = a.to_results + head.of_query(first, a.value_width);
            load_tile(queries, a.queries + head.of_query(first, a.width), a.heads * a.width, a.width, count);
            load_tile(to_results, gradients, a.heads * a.value_width, a.value_width, count);
            __syncthreads();
            for (int at = 0; at < count; ++at) {
                const A product = dot_product(features, queries[at]);
                const A to_weight = dot_product(value, to_results[at]);
                if (!is_needed) continue;
                A weight;
                const A to_score = head.to_score(product, to_weight, a.dots[head.row(first + at)], first + at, key, weight);
                FEATURES(d) to_key[d] += to_score * queries[at][feature(d)];
                FEATURES(d) to_value[d] += weight * to_results[at][feature(d)];
            }
        }
    }
    if (!is_there) return;
    store_features(a.to_keys + lead.of_key(key, a.width), to_key, a.width, (A)a.scale);
    store_features(a.to_values + lead.of_key(key, a.value_width), to_value, a.value_width, (A)1);
}

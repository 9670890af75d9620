// Softmax, cross-entropy and norms: a block of whole warps for each row. Word 7 is the width of a row.

#define ROW(type, word) (ADDRESS(type, word) + (u64)blockIdx.x * width)
#define COLUMNS(i) for (I i = threadIdx.x; i < width; i += blockDim.x)

// The sum, or the largest, of what the threads of the block have. All get the same bits.
FUNCTION A across(A value, bool largest) {
    __shared__ A warps[32];
    for (int distance = 16; distance > 0; distance /= 2) {
        const A other = __shfl_xor_sync(0xffffffffu, value, distance);
        value = largest ? (other > value ? other : value) : value + other;
    }
    if (blockDim.x == 32) return value;
    // The call before may still be reading.
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = warps[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; ++warp)
        value = largest ? (warps[warp] > value ? warps[warp] : value) : value + warps[warp];
    return value;
}

// The largest logit, and the sum of the exponentials less that. A NaN reaches the result through the sum.
FUNCTION A exponentials(const T* x, I width, A& top) {
    A total = 0;
    top = -INFINITE;
    COLUMNS(i) top = wide(x[i]) > top ? wide(x[i]) : top;
    top = across(top, true);
    COLUMNS(i) total += exp(wide(x[i]) - top);
    return across(total, false);
}

KERNEL(softmax) {
    const I width = COUNT(7);
    const T* x = ROW(const T, 0);
    A top;
    const A total = exponentials(x, width, top), shift = log(total), factor = (A)1 / total;
    COLUMNS(i) ROW(T, 1)[i] = STORED(words.at[8] ? wide(x[i]) - top - shift : exp(wide(x[i]) - top) * factor);
}

// The row's label, or -1 if it has none that counts.
FUNCTION i64 label_of(const Words& words) {
    const i64 label = ADDRESS(const i64, 1)[blockIdx.x];
    if (label >= 0 && (u64)label < words.at[7]) return label;
    if (label != (i64)words.at[9]) fault(ADDRESS(u64, 4), words.at[8], blockIdx.x, label);
    return -1;
}

KERNEL(cross_entropy) {
    const I width = COUNT(7);
    const i64 label = label_of(words);
    A top, loss = 0;
    if (label >= 0) {
        const A total = exponentials(ROW(const T, 0), width, top);
        loss = log(total) - (wide(ROW(const T, 0)[label]) - top);
    }
    if (threadIdx.x == 0) ADDRESS(T, 3)[blockIdx.x] = STORED(loss);
}

KERNEL(cross_entropy_grad) {
    const I width = COUNT(7);
    const i64 label = label_of(words);
    if (label < 0) {
        COLUMNS(i) ROW(T, 3)[i] = STORED(0);
        return;
    }
    const T* x = ROW(const T, 0);
    A top;
    const A gradient = wide(ADDRESS(const T, 2)[blockIdx.x]), factor = gradient / exponentials(x, width, top);
    COLUMNS(i) ROW(T, 3)[i] = STORED(exp(wide(x[i]) - top) * factor - ((i64)i == label ? gradient : (A)0));
}

KERNEL(layer_norm) {
    const I width = COUNT(7);
    const T *x = ROW(const T, 0), *scale = ADDRESS(const T, 1), *shift = ADDRESS(const T, 2);
    A mean = 0, variance = 0;
    COLUMNS(i) mean += wide(x[i]);
    mean = across(mean, false) / (A)width;
    COLUMNS(i) variance += (wide(x[i]) - mean) * (wide(x[i]) - mean);
    variance = across(variance, false) / (A)width;
    const A factor = inverse_deviation(variance, REAL(8));
    COLUMNS(i) ROW(T, 3)[i] = STORED((wide(x[i]) - mean) * factor * wide(scale[i]) + wide(shift[i]));
    if (threadIdx.x == 0) {
        ADDRESS(T, 4)[blockIdx.x] = STORED(mean);
        ADDRESS(T, 5)[blockIdx.x] = STORED(variance);
    }
}

// Only that of the input. Those of the scale and the shift are sums down the columns.
KERNEL(layer_norm_grad) {
    const I width = COUNT(7);
    const T *g = ROW(const T, 0), *x = ROW(const T, 1), *scale = ADDRESS(const T, 2);
    const A mean = wide(ADDRESS(const T, 3)[blockIdx.x]);
    const A factor = inverse_deviation(wide(ADDRESS(const T, 4)[blockIdx.x]), REAL(8));
    A offset = 0, slope = 0;
    COLUMNS(i) {
        const A scaled = wide(g[i]) * wide(scale[i]) * factor;
        offset += scaled;
        slope += scaled * (wide(x[i]) - mean);
    }
    offset = across(offset, false) / (A)width;
    slope = across(slope, false) * factor * factor / (A)width;
    COLUMNS(i) ROW(T, 5)[i] = STORED(wide(g[i]) * wide(scale[i]) * factor - offset - (wide(x[i]) - mean) * slope);
}

FUNCTION A inverse_root(const T* x, I width, f64 epsilon) {
    A squares = 0;
    COLUMNS(i) squares += wide(x[i]) * wide(x[i]);
    return inverse_deviation(across(squares, false) / (A)width, epsilon);
}

KERNEL(rms_norm) {
    const I width = COUNT(7);
    const T *x = ROW(const T, 0), *scale = ADDRESS(const T, 1);
    const A factor = inverse_root(x, width, REAL(8));
    COLUMNS(i) ROW(T, 2)[i] = STORED(wide(x[i]) * factor * wide(scale[i]));
}

// That of the input. It leaves each row's factor for the sums down the columns, which give that of the scale.
KERNEL(rms_norm_grad) {
    const I width = COUNT(7);
    const T *g = ROW(const T, 0), *x = ROW(const T, 1), *scale = ADDRESS(const T, 2);
    const A factor = inverse_root(x, width, REAL(8));
    A slope = 0;
    COLUMNS(i) slope += wide(g[i]) * wide(scale[i]) * factor * wide(x[i]);
    slope = across(slope, false) * factor * factor / (A)width;
    COLUMNS(i) ROW(T, 3)[i] = STORED(wide(g[i]) * wide(scale[i]) * factor - wide(x[i]) * slope);
    if (threadIdx.x == 0) ADDRESS(A, 4)[blockIdx.x] = factor;
}

// For kernels in which a block of whole warps takes each row. A second pass over a row finds it in the cache.

#define ROW(name) (a.name + (u64)blockIdx.x * a.width)
#define EACH_PACK(column) for (I column = threadIdx.x * LANES; column < a.width; column += blockDim.x * LANES)
// Declares the lanes `name`, and reads them.
#define PACK(name, from) \
    A name[LANES];       \
    load(name, from)

// What the threads of the block have, combined. All get the same bits.
template <class Combine> FUNCTION A across(A value, Combine combine) {
    __shared__ A warps[32];
    UNROLLED for (int distance = 16; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
    if (blockDim.x == 32) return value;
    // The call before may still be reading.
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = warps[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, warps[warp]);
    return value;
}

FUNCTION A sum_across(A value) {
    return across(value, [](A one, A other) { return one + other; });
}

FUNCTION A largest_across(A value) {
    return across(value, [](A one, A other) { return other > one ? other : one; });
}


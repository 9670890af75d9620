// What CUDA gives a kernel, for the host's compiler. It has no headers, so that each source compiles quickly.

struct Triple {
    unsigned x, y, z;
};

struct Machine {
    Triple thread, block, block_size, grid_size;
    unsigned char* shared_memory;
    unsigned shared_bytes;
    void (*touch)(const void* address, unsigned long bytes, bool writes);
    void (*barrier)();
    // Gives what each lane of the warp has put in.
    const unsigned long long* (*exchange)(unsigned long long);
};

#ifndef STANDIN_RUNTIME
extern "C" {
Machine* machine;
}

#define threadIdx (machine->thread)
#define blockIdx (machine->block)
#define blockDim (machine->block_size)
#define gridDim (machine->grid_size)
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
// One block runs at a time.
#define __shared__ static
#define __syncthreads() machine->barrier()
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __ffs __builtin_ffs

inline unsigned char* shared_memory() { return machine->shared_memory; }
inline unsigned __umulhi(unsigned one, unsigned other) { return (unsigned long long)one * other >> 32; }

template <class X> X __shfl_sync(unsigned, X value, int lane) {
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    __builtin_memcpy(&value, machine->exchange(bits) + lane, sizeof value);
    return value;
}

template <class X> X __shfl_xor_sync(unsigned lanes, X value, int distance) {
    return __shfl_sync(lanes, value, ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) % 32 ^ distance);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const unsigned long long* votes = machine->exchange(vote);
    unsigned all = 0;
    for (int lane = 0; lane < 32; ++lane) all |= (unsigned)votes[lane] << lane;
    return all;
}

inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote); }
inline void __syncwarp() { machine->exchange(0); }

inline bool __syncthreads_or(bool vote) {
    static bool any;
    any |= vote;
    __syncthreads();
    const bool result = any;
    __syncthreads();
    any = false;
    __syncthreads();
    return result;
}

inline unsigned long long atomicCAS(unsigned long long* at, unsigned long long expected, unsigned long long value) {
    return __sync_val_compare_and_swap(at, expected, value);
}

#define ONE(name)                                                \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define TWO(name)                                                            \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
ONE(fabs) ONE(floor) ONE(ceil) ONE(rint) ONE(sqrt) ONE(exp) ONE(log) ONE(log1p) ONE(sin) ONE(cos) ONE(tanh) ONE(erf) ONE(erfc)
TWO(fmod) TWO(pow)
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define log2f __builtin_log2f

#include "tensor_cores.h"

// The compiler calls these before each access, if it is asked to.
#define ACCESS(name, writes)                                                                              \
    extern "C" __attribute__((no_sanitize_address)) void __asan_##name##N_noabort(void* at, long bytes) { \
        machine->touch(at, bytes, writes);                                                                \
    }                                                                                                     \
    SIZED(name, 1) SIZED(name, 2) SIZED(name, 4) SIZED(name, 8) SIZED(name, 16)
#define SIZED(name, bytes) \
    extern "C" void __asan_##name##bytes##_noabort(void* at) { __asan_##name##N_noabort(at, bytes); }
#ifdef __SANITIZE_ADDRESS__
ACCESS(load, false) ACCESS(store, true)
extern "C" void __asan_handle_no_return() {}
#endif

// A way to call a kernel, and what a real module records of it too.
#define ENTRY(entry, kernel, threads)                                  \
    extern "C" const unsigned long entry##_bytes = sizeof(Arguments); \
    extern "C" const unsigned entry##_threads = threads;              \
    extern "C" void entry(const void* parameter) { kernel(*(const Arguments*)parameter); }
#endif

// What all kernels share. No header is included, because NVRTC has none without a toolkit.

typedef float f32;
typedef double f64;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned long long u64;
struct bf16 {
    unsigned short bits;
};

// The type that is computed in, and those of an index and of a difference of two.
typedef COMPUTED A;
typedef INDEX I;
typedef SIGNED_INDEX OFFSET;

#define FUNCTION static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define INFINITE __uint_as_float(0x7f800000u)

// A kernel's arguments are the fields of `a`. Shapes are among them, so one build serves all.
#define KERNEL(name) template <class Arguments> FUNCTION void name(const Arguments& a)

#ifndef ENTRY
#define ENTRY(entry, kernel, threads) \
    extern "C" __global__ void __launch_bounds__(threads, 1) entry(const __grid_constant__ Arguments a) { kernel(a); }

FUNCTION u8* shared_memory() {
    extern __shared__ __align__(128) u8 memory[];
    return memory;
}
#endif

// Has the threads of the grid go through so many items.
#define EACH(i, count) \
    for (I i = (I)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += (I)gridDim.x * blockDim.x)
#define EACH_LANE(lane) UNROLLED for (int lane = 0; lane < LANES; ++lane)

template <class X> FUNCTION X wide(X x) { return x; }
FUNCTION f32 wide(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }

template <class To> struct Convert {
    template <class X> FUNCTION To of(X x) { return (To)wide(x); }
};
template <> struct Convert<bf16> {
    FUNCTION bf16 of(bf16 x) { return x; }

    // To the nearest, and on a tie to the even one. A NaN stays one.
    template <class X> FUNCTION bf16 of(X x) {
#if __CUDA_ARCH__ >= 800
        bf16 rounded;
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"((f32)x));
        return rounded;
#else
        unsigned bits = __float_as_uint((f32)x);
        bits = x != x ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u);
        return bf16{(unsigned short)(bits >> 16)};
#endif
    }
};

template <class To, class X> FUNCTION To as(X x) { return Convert<To>::of(x); }
template <class To, class X> FUNCTION void put(To* to, X x) { *to = as<To>(x); }
// A number as it would come back from memory of this type.
template <class To, class X> FUNCTION auto as_stored_in(const To*, X x) { return wide(as<To>(x)); }

// So many bytes, which move in the widest accesses that there are.
template <int BYTES> struct alignas(BYTES < 16 ? BYTES : 16) Bytes {
    unsigned words[BYTES / 4];
};
template <> struct Bytes<2> {
    unsigned short word;
};
template <> struct Bytes<1> {
    u8 word;
};

template <class X> union Pack {
    Bytes<LANES * sizeof(X)> bytes;
    X lanes[LANES];
};

// Reads a thread's LANES elements, of which only `left` may exist. With PACKED, the address is aligned for them all.
template <class Y, class X> FUNCTION void load(Y (&to)[LANES], const X* from, I left = LANES) {
    if (PACKED && (!RAGGED || left >= LANES)) {
        Pack<X> pack;
        pack.bytes = *(const decltype(pack.bytes)*)from;
        EACH_LANE(lane) to[lane] = as<Y>(pack.lanes[lane]);
    } else {
        EACH_LANE(lane) to[lane] = !RAGGED || (I)lane < left ? as<Y>(from[lane]) : as<Y>(0);
    }
}

template <class X, class Y> FUNCTION void store(X* to, const Y (&from)[LANES], I left = LANES) {
    if (PACKED && (!RAGGED || left >= LANES)) {
        Pack<X> pack;
        EACH_LANE(lane) pack.lanes[lane] = as<X>(from[lane]);
        *(decltype(pack.bytes)*)to = pack.bytes;
    } else {
        EACH_LANE(lane) if (!RAGGED || (I)lane < left) put(to + lane, from[lane]);
    }
}

// Divides an index by a size that is only known at run time, with a multiplication.
struct Divisor {
    u64 size;
    unsigned factor, shift;

    __device__ __forceinline__ I quotient(I index) const {
        if constexpr (sizeof(I) == 8) return index / size;
        return (__umulhi((unsigned)index, factor) + index) >> shift;
    }

    // Gives the remainder, and leaves the quotient in `index`.
    __device__ __forceinline__ I take_from(I& index) const {
        const I whole = index;
        index = quotient(whole);
        return whole - index * (I)size;
    }
};

struct Faults {
    u64* record;
    u64 kernel;

    // Notes a position that is out of range, for the host to find after the step. The first to get here is heard.
    __device__ __forceinline__ void note(u64 element, i64 position) const {
        if (atomicCAS(record, 0ull, kernel) != 0ull) return;
        record[1] = element;
        record[2] = (u64)position;
    }
};

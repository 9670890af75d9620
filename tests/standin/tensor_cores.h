// The instructions of devices/src/cuda/kernels/tensor_cores.cu, for the host, with the layouts of the PTX manual.
// tensor_cores_test.cc compares those with CUTLASS's. It is a part of kernel.h.

extern "C" int dprintf(int, const char*, ...);

namespace tensor_cores {

inline void require(bool holds, const char* rule) {
    if (holds) return;
    dprintf(2, "stand-in: %s\n", rule);
    __builtin_abort();
}

// What a lane gives to an instruction of its whole warp.
struct Operands {
    unsigned left[4], right[2];
    // Of the blocks that are loaded.
    unsigned short row[8];
    unsigned long address;
};

inline float element(unsigned pair, int half) { return __uint_as_float(half ? pair & 0xffff0000u : pair << 16); }

// One lane's part of mma.m16n8k16.
inline void multiply_add(float (&sums)[4], const Operands* lanes, int lane) {
    for (int index = 0; index < 4; ++index) {
        const int row = lane / 4 + index / 2 * 8;
        const int column = lane % 4 * 2 + index % 2;
        for (int inner = 0; inner < 16; inner += 2) {
            const unsigned left = lanes[row % 8 * 4 + inner % 8 / 2].left[inner / 8 * 2 + row / 8];
            const unsigned right = lanes[column * 4 + inner % 8 / 2].right[inner / 8];
            sums[index] += element(left, 0) * element(right, 0) + element(left, 1) * element(right, 1);
        }
    }
}

// One lane's part of ldmatrix.x4.
inline void load_blocks(unsigned (&blocks)[4], const Operands* lanes, int lane, bool transposes) {
    for (int block = 0; block < 4; ++block) {
        const Operands* rows = lanes + 8 * block;
        blocks[block] = 0;
        for (int half = 0; half < 2; ++half) {
            const int row = lane / 4;
            const int column = lane % 4 * 2 + half;
            const unsigned bits = transposes ? rows[column].row[row] : rows[row].row[column];
            blocks[block] |= bits << 16 * half;
        }
    }
}

// A GPU would only be slower, which no test could see.
inline bool has_bank_conflict(const Operands* rows) {
    unsigned taken = 0;
    for (int row = 0; row < 8; ++row) taken |= 1u << rows[row].address / 16 % 8;
    return taken != 0xff;
}

inline unsigned thread() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }

enum Instruction { MULTIPLY_ADD = 1, LOAD, LOAD_TRANSPOSED };

// Waits for the warp, and gives the operands of all its lanes. A lane may be one instruction ahead of another, so they
// use two sets in turn.
inline const Operands* gather(Instruction instruction, const Operands& own) {
    static Operands sets[2][1024];
    static bool turns[1024];
    const unsigned number = thread();
    turns[number] = !turns[number];
    Operands* set = sets[turns[number]];
    set[number] = own;
    const unsigned long long* instructions = machine->exchange(instruction);
    require(instructions[(number + 1) % 32] == instruction, "the lanes of a warp are at different instructions");
    return set + number / 32 * 32;
}

inline void require_shared(const void* address) {
    const unsigned long offset = (const char*)address - (const char*)machine->shared_memory;
    require(offset / 16 < machine->shared_bytes / 16, "16 bytes lie outside shared memory");
    require(offset % 16 == 0, "16 bytes of shared memory are not aligned");
}

__attribute__((noinline)) inline void load(unsigned (&blocks)[4], const void* row, Instruction instruction) {
    require_shared(row);
    Operands own;
    own.address = (unsigned long)row;
    __builtin_memcpy(own.row, row, 16);
    const Operands* lanes = gather(instruction, own);
    const int lane = thread() % 32;
    require(lane % 8 || !has_bank_conflict(lanes + lane), "two rows of a block are in the same banks");
    load_blocks(blocks, lanes, lane, instruction == LOAD_TRANSPOSED);
}

// The copies that a thread has started and not waited for.
struct Copies {
    static constexpr int MOST = 64;
    Triple block;
    int count;
    void* to[MOST];
    const void* from[MOST];
};

inline Copies& own_copies() {
    static Copies all[1024];
    Copies& own = all[thread()];
    const bool is_same_block = __builtin_memcmp(&own.block, &blockIdx, sizeof own.block) == 0;
    require(own.count == 0 || is_same_block, "a block has ended before its copies");
    own.block = blockIdx;
    return own;
}

// To the nearest, and on a tie to the even one.
inline unsigned rounded(float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace tensor_cores

__attribute__((noinline))
inline void multiply_add(float (&sums)[4], const unsigned (&left)[4], unsigned upper, unsigned lower) {
    const tensor_cores::Operands own{{left[0], left[1], left[2], left[3]}, {upper, lower}};
    const tensor_cores::Operands* lanes = tensor_cores::gather(tensor_cores::MULTIPLY_ADD, own);
    tensor_cores::multiply_add(sums, lanes, tensor_cores::thread() % 32);
}

inline void load_blocks(unsigned (&blocks)[4], const void* row) { tensor_cores::load(blocks, row, tensor_cores::LOAD); }

inline void load_transposed_blocks(unsigned (&blocks)[4], const void* row) {
    tensor_cores::load(blocks, row, tensor_cores::LOAD_TRANSPOSED);
}

// A real copy lands at any time up to its wait. So until then its target holds NaNs, and neither the old nor the new.
__attribute__((noinline)) inline void start_copy(void* to, const void* from, bool is_there) {
    tensor_cores::Copies& copies = tensor_cores::own_copies();
    tensor_cores::require_shared(to);
    tensor_cores::require((unsigned long)from % 16 == 0, "the source of a copy is not aligned");
    tensor_cores::require(copies.count < copies.MOST, "a thread has more copies under way than the stand-in can hold");
    __builtin_memset(to, 0xff, 16);
    copies.to[copies.count] = to;
    copies.from[copies.count] = is_there ? from : nullptr;
    ++copies.count;
}

__attribute__((noinline)) inline void await_copies() {
    static const char zeros[16] = {};
    tensor_cores::Copies& copies = tensor_cores::own_copies();
    for (int copy = 0; copy < copies.count; ++copy) {
        __builtin_memcpy(copies.to[copy], copies.from[copy] ? copies.from[copy] : zeros, 16);
    }
    copies.count = 0;
}

inline unsigned thread_here() { return threadIdx.x; }

inline unsigned pack(float first, float second) {
    return tensor_cores::rounded(first) | tensor_cores::rounded(second) << 16;
}

inline float two_to_the(float exponent) { return exponent < -126 ? 0 : __builtin_exp2f(exponent); }

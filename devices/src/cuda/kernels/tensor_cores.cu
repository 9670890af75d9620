// The instructions of sm_80 that feed and use tensor cores. Tests have their own, in tests/standin/tensor_cores.h.
//
// A warp holds a matrix as blocks of 8 by 8. Of each block, a lane has two neighbours: those in row `lane / 4`, from
// column `lane % 4 * 2` on. Two bf16 share a register, with the first in its low half.

#ifdef __CUDA_ARCH__

// Adds the product of 16 by 16 and 16 by 8. The blocks of `left` and `sums` go down the columns. Those of the right
// operand are transposed, and are its upper and its lower half.
FUNCTION void multiply_add(f32 (&sums)[4], const unsigned (&left)[4], unsigned upper, unsigned lower) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(upper), "r"(lower));
}

FUNCTION unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Loads four blocks from shared memory. Each lane names one of their 32 rows, of 16 aligned bytes.
FUNCTION void load_blocks(unsigned (&blocks)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(shared_address(row))
                 : "memory");
}

FUNCTION void load_transposed_blocks(unsigned (&blocks)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Starts to copy 16 aligned bytes from global to shared memory. If they are not there, it reads none and writes zeros.
FUNCTION void start_copy(void* to, const void* from, bool is_there) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(is_there ? 16 : 0)
                 : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
FUNCTION void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// `threadIdx.x`, read where it is asked for. What follows from it cannot be moved out of a loop, into scarce registers.
FUNCTION unsigned thread_here() {
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

// Rounds both to the nearest bf16.
FUNCTION unsigned pack(f32 first, f32 second) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// In one instruction, which gives zero for what would be subnormal.
FUNCTION f32 two_to_the(f32 exponent) {
    f32 power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

#endif

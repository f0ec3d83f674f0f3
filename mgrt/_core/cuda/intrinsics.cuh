// Everything that kernels need and plain C++ cannot say. NVRTC has no headers of its own.

#define DEVICE static __device__ __forceinline__

// A kernel in a graph may start while the one before it still runs. Until this call it may read
// only constants, and it must not end without it: the next kernel waits for this one alone.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#define ON_HALVES(name)                                                         \
    DEVICE unsigned short half_##name(unsigned short a, unsigned short b) {     \
        unsigned short result;                                                  \
        asm(#name ".rn.f16 %0, %1, %2;" : "=h"(result) : "h"(a), "h"(b));       \
        return result;                                                          \
    }
ON_HALVES(add) ON_HALVES(sub) ON_HALVES(mul)
#undef ON_HALVES

// Within one unit in the last place, for a normal number with a normal reciprocal.
DEVICE float rough_reciprocal(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// An address that is not aligned for `T` is fatal to the context.
template <class T> DEVICE T* as_aligned(const void* address) { return (T*)address; }

// mma.m16n8k16 on float16 or bfloat16. A lane has two sums of an upper row and two of a lower one.
template <bool BFLOAT>
DEVICE void mma(float* upper, float* lower, const unsigned (&a)[4], const unsigned (&b)[2]) {
#define MMA(type)                                                                      \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                 \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"              \
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (BFLOAT) MMA("bf16"); else MMA("f16");
#undef MMA
}

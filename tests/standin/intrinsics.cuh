// The host's twin of mgrt's header of this name, and of the CUDA built-ins that kernels use.

#include "kernel.h"

static Machine* machine;

#define DEVICE static inline
#define __device__
#define __global__
#define __noinline__ __attribute__((noinline))
#define __shared__ static  // blocks run one after another
#define __launch_bounds__(...)

struct Coordinate { unsigned x; };
#define threadIdx (Coordinate{machine->thread})
#define blockIdx (Coordinate{machine->block})
#define blockDim (Coordinate{machine->threads})

#define memcpy __builtin_memcpy
#define TWINS(name) \
    template <class... T> DEVICE float name##f(T... x) { return __builtin_##name##f(x...); } \
    template <class... T> DEVICE double name(T... x) { return __builtin_##name(x...); }
TWINS(fma) TWINS(fabs) TWINS(sqrt) TWINS(floor) TWINS(ceil) TWINS(trunc) TWINS(rint)

DEVICE void await_inputs() { machine->awaited = true; }
DEVICE void __syncthreads() { machine->barrier(); }

template <class T> DEVICE T __shfl_xor_sync(unsigned, T value, int lane_mask) {
    unsigned long long bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = machine->exchange(bits, lane_mask);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> DEVICE T atomicCAS(T* address, T expected, T value) {
    const T old = *address;
    if (old == expected) *address = value;
    return old;
}

template <class T> DEVICE T* as_aligned(const void* address) {
    if ((unsigned long long)address % alignof(T)) machine->fault(716, "a misaligned vector");
    return (T*)address;
}

DEVICE float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE unsigned short float_to_half(float value) {
    return __builtin_bit_cast(unsigned short, (_Float16)value);
}

#define ON_HALVES(name, sign)                                                  \
    DEVICE unsigned short half_##name(unsigned short a, unsigned short b) {    \
        return float_to_half(half_to_float(a) sign half_to_float(b));          \
    }
ON_HALVES(add, +) ON_HALVES(sub, -) ON_HALVES(mul, *)

// As far from the truth as the instruction may be.
DEVICE float rough_reciprocal(float x) { return 1 / x * (1 - 0x1p-24f); }

// With g = lane / 4 and t = lane % 4, half h of a[r] is A[g + 8(r % 2)][2t + h + 8(r / 2)], that of
// b[r] is B[2t + h + 8r][g], and the sums are C[g][2t], C[g][2t + 1] and the same of row g + 8.
template <bool BFLOAT>
DEVICE void mma(float* upper, float* lower, const unsigned (&a)[4], const unsigned (&b)[2]) {
    const auto number = [](unsigned pair, int h) {
        const unsigned bits = pair >> 16 * h;
        return BFLOAT ? __builtin_bit_cast(float, bits << 16) : half_to_float(bits);
    };
    // Two sets in turn, as a lane may reach the next instruction before another has read this one.
    static struct { float a[16][16], b[8][16]; } operands[32][2];
    static bool turns[1024];
    const unsigned thread = threadIdx.x, g = thread % 32 / 4, t = thread % 4;
    auto& warp = operands[thread / 32][turns[thread] ^= true];
    for (int h = 0; h < 2; h++) {
        for (int r = 0; r < 4; r++) warp.a[g + r % 2 * 8][2 * t + h + r / 2 * 8] = number(a[r], h);
        for (int r = 0; r < 2; r++) warp.b[g][2 * t + h + 8 * r] = number(b[r], h);
    }
    machine->exchange(0, 0);  // the whole warp must be here
    for (int n = 0; n < 2; n++) {
        for (int k = 0; k < 16; k++) {
            upper[n] += warp.a[g][k] * warp.b[2 * t + n][k];
            lower[n] += warp.a[g + 8][k] * warp.b[2 * t + n][k];
        }
    }
}

#ifdef FLUSH_DENORMALS
constexpr bool FLUSHES = true;
#else
constexpr bool FLUSHES = false;
#endif

template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;

template <auto KERNEL> struct Launch;
template <class... Parameter, void (*KERNEL)(Parameter...)> struct Launch<KERNEL> {
    static_assert(((sizeof(Parameter) == 8) && ...), "mgrt passes every argument as 8 bytes");

    static void prepare(Machine* given, long long* next) {
        machine = given;
        ((*next = is_pointer<Parameter> ? (long long)given->translate(*next) : *next, next++), ...);
    }
    // Braces evaluate their items in order, which a call's parentheses need not.
    struct Call { Call(Parameter... arguments) { KERNEL(arguments...); } };
    static void run(const long long* next) { Call{(Parameter)*next++...}; }

    static constexpr Entry entry = {sizeof...(Parameter), FLUSHES, prepare, run};
};
#define EXPORT_KERNEL(name) extern "C" const Entry entry_##name = Launch<name>::entry;

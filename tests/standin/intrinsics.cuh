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

    static constexpr Entry entry = {sizeof...(Parameter), prepare, run};
};
#define EXPORT_KERNEL(name) extern "C" const Entry entry_##name = Launch<name>::entry;

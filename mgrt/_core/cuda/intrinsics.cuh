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

// An address that is not aligned for `T` is fatal to the context.
template <class T> DEVICE T* as_aligned(const void* address) { return (T*)address; }

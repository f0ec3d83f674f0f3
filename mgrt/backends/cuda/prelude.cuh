// What generated kernels call.

#include "intrinsics.cuh"

#define UNROLL _Pragma("unroll")

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

template <class To, class From> DEVICE To bitcast(From value) {
    static_assert(sizeof(To) == sizeof(From));
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}

// Indices. Only an array with no elements divides by zero, and then the quotient is never used.

template <class Index> DEVICE Index larger(Index a, Index b) { return a > b ? a : b; }
template <class Index> DEVICE Index smaller(Index a, Index b) { return a < b ? a : b; }

// For operands that are not negative, which spares the sign's correction.
template <class Index> DEVICE Index divide(Index a, Index b) {
    if (b == 0) return 0;
    return sizeof(Index) == 4 ? (Index)((u32)a / (u32)b) : (Index)((u64)a / (u64)b);
}

template <class Index> DEVICE Index floor_divide(Index a, Index b) {
    return b == 0 ? 0 : a / b - (a % b != 0 && (a ^ b) < 0);
}

// The first failure of a run claims the status, which is in the host's memory.
static __device__ __noinline__ void report(i64* status, i64 code, i64 value, i64 limit) {
    if (*(volatile i64*)status == 0 && atomicCAS((u64*)status, (u64)0, (u64)code) == 0) {
        status[1] = value;
        status[2] = limit;
    }
}

DEVICE i64 checked(i64 value, i64 limit, bool reached, i64* status, i64 code) {
    if ((u64)value < (u64)limit) return value;
    if (reached) report(status, code, value, limit);
    return 0;
}

// Neighbouring elements that move in one access.

template <class T, int WIDTH>
struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Vector {
    T at[WIDTH];
};

template <int WIDTH, class T> DEVICE Vector<T, WIDTH> load_vector(const T* address) {
    return *as_aligned<const Vector<T, WIDTH>>(address);
}

template <int WIDTH, class T> DEVICE void store_vector(T* address, Vector<T, WIDTH> value) {
    *as_aligned<Vector<T, WIDTH>>(address) = value;
}

template <class T> DEVICE T shuffle(T value, int distance) {
    return (T)__shfl_xor_sync(0xffffffffu, value, distance);
}

// Products

// Adds up each of COUNT sums over LANES neighbouring lanes. In each round a lane keeps half of its
// sums and hands its partner the others, so it ends with those from lane * COUNT / LANES onwards.
template <int LANES, int COUNT, class T> DEVICE void scatter_sums(T* sums) {
    if constexpr (LANES > 1) {
        constexpr int DISTANCE = LANES / 2, KEPT = COUNT / 2;
        const bool upper = threadIdx.x & DISTANCE;
        if constexpr (KEPT == 0) sums[0] += shuffle(sums[0], DISTANCE);
        UNROLL for (int i = 0; i < KEPT; i++) {
            const T low = sums[i], high = sums[i + KEPT];
            sums[i] = (upper ? high : low) + shuffle(upper ? low : high, DISTANCE);
        }
        scatter_sums<DISTANCE, KEPT ? KEPT : 1>(sums);
    }
}

DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }

template <int ROWS, int COLUMNS, class T>
DEVICE void add_outer_product(T* sums, const T (&left)[ROWS], const T (&right)[COLUMNS]) {
    UNROLL for (int i = 0; i < ROWS; i++) {
        UNROLL for (int j = 0; j < COLUMNS; j++) {
            sums[i * COLUMNS + j] = multiply_add(left[i], right[j], sums[i * COLUMNS + j]);
        }
    }
}

template <int COUNT, class T> DEVICE void move_sums(T (&totals)[COUNT], T (&sums)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; i++) {
        totals[i] += sums[i];
        sums[i] = 0;
    }
}

// Where the i-th of a thread's COUNT items lies on a side of a tile. They come in runs of at most
// four, so that the threads of a warp read consecutive vectors from shared memory.
template <int COUNT, int SIDE> DEVICE int tile_offset(int thread, int i) {
    constexpr int RUN = COUNT < 4 ? COUNT : 4;
    return i / RUN * (SIDE / COUNT * RUN) + thread * RUN + i % RUN;
}

template <int SIDE, int COUNT, class T>
DEVICE void read_tile(T (&items)[COUNT], const T* side, int thread) {
    constexpr int RUN = COUNT < 4 ? COUNT : 4;
    UNROLL for (int i = 0; i < COUNT; i += RUN) {
        const Vector<T, RUN> run = load_vector<RUN>(side + tile_offset<COUNT, SIDE>(thread, i));
        UNROLL for (int j = 0; j < RUN; j++) items[i + j] = run.at[j];
    }
}

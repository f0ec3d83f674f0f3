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

// The float32 quotient, with no branch. One correction rounds it correctly, as the operands have so
// few digits; where that is not needed or not a number, the estimate is already right.
DEVICE float half_div(u16 numerator, u16 denominator) {
    const float a = half_to_float(numerator), b = half_to_float(denominator);
    const float inverse = rough_reciprocal(b), estimate = a * inverse;
    const float rest = fmaf(-estimate, b, a), corrected = fmaf(rest, inverse, estimate);
    return fabsf(rest) > 0 ? corrected : estimate;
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

// A caller's array may start anywhere, which only the kernel can see.
DEVICE bool is_aligned(const void* buffer) { return (u64)buffer % 16 == 0; }

template <int WIDTH, class T> DEVICE Vector<T, WIDTH> load_vector(const T* address, bool aligned) {
    // The compiler splits a load of small elements if they are used far apart, but not a word's.
    if constexpr (sizeof(T) < 4 && sizeof(T) * WIDTH == 8) {
        if (aligned) return bitcast<Vector<T, WIDTH>>(*as_aligned<const u64>(address));
    }
    if (aligned) return *as_aligned<const Vector<T, WIDTH>>(address);
    Vector<T, WIDTH> value;
    UNROLL for (int i = 0; i < WIDTH; i++) value.at[i] = address[i];
    return value;
}

template <int WIDTH, class T>
DEVICE void store_vector(Vector<T, WIDTH> value, T* address, bool aligned) {
    if (aligned) {
        *as_aligned<Vector<T, WIDTH>>(address) = value;
    } else {
        UNROLL for (int i = 0; i < WIDTH; i++) address[i] = value.at[i];
    }
}

template <int WIDTH, class T> DEVICE void add_vector(T (&sums)[WIDTH], Vector<T, WIDTH> terms) {
    UNROLL for (int i = 0; i < WIDTH; i++) sums[i] += terms.at[i];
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
        const auto run = load_vector<RUN>(side + tile_offset<COUNT, SIDE>(thread, i), true);
        UNROLL for (int j = 0; j < RUN; j++) items[i + j] = run.at[j];
    }
}

// Tensor cores. A warp multiplies 16 rows by 16 columns over 32 terms. Lane 4g + t brings terms 8t
// to 8t + 7 of rows g and g + 8, and of two columns; the order of the terms does not matter, as
// both sides have the same. It gets four neighbouring sums of each of its rows, from column 4t.

using Fragment = Vector<u32, 4>;

DEVICE Fragment load_fragment(const u16* address, bool aligned) {
    if (aligned) return *as_aligned<const Fragment>(address);
    return bitcast<Fragment>(load_vector<8>(address, false));
}

// For sizes that do not promise a whole, aligned fragment: `count` terms remain.
DEVICE Fragment load_terms(const u16* address, i64 count) {
    if (count >= 8 && is_aligned(address)) return load_fragment(address, true);
    Vector<u16, 8> terms;
    UNROLL for (int i = 0; i < 8; i++) terms.at[i] = i < count ? address[i] : 0;
    return bitcast<Fragment>(terms);
}

// Which row and which column of the 16 a lane brings as its first (0) or second (1).
DEVICE int fragment_row(int which) { return which * 8 + threadIdx.x % 32 / 4; }
DEVICE int fragment_column(int which) {
    return threadIdx.x % 32 / 8 * 4 + which * 2 + threadIdx.x / 4 % 2;
}

// Where a run of 8 terms of one of SIDE items lies in shared memory. Odd slabs swap neighbouring
// items, so that the eight lanes of an access are on different banks, across items or along one.
template <int SIDE> DEVICE Fragment* staged_fragment(u16* stage, int item, int run) {
    return as_aligned<Fragment>(stage) + (run / 4 * SIDE + (item ^ run / 4)) * 4 + run % 4;
}

template <bool BFLOAT, int ROWS, int COLUMNS>
DEVICE void add_products(
    float (&sums)[ROWS][COLUMNS][4],
    const Fragment (&left)[ROWS],
    const Fragment (&right)[COLUMNS * 2]
) {
    UNROLL for (int k = 0; k < 4; k += 2) {
        UNROLL for (int i = 0; i < ROWS; i += 2) {
            UNROLL for (int j = 0; j < COLUMNS * 2; j++) {
                const Fragment top = left[i], bottom = left[i + 1];
                const u32 a[] = {top.at[k], bottom.at[k], top.at[k + 1], bottom.at[k + 1]};
                const u32 b[] = {right[j].at[k], right[j].at[k + 1]};
                mma<BFLOAT>(&sums[i][j / 2][j % 2 * 2], &sums[i + 1][j / 2][j % 2 * 2], a, b);
            }
        }
    }
}

// Transposes of square blocks in 16-byte vectors, which every target has and Cython cannot spell.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

namespace mgrt {

// Alternate lanes of `a` and `b`, from lane `FROM` of each.
template <int FROM, typename Vector, int... LANE>
inline Vector interleave(Vector a, Vector b, std::integer_sequence<int, LANE...>) {
    constexpr int count = sizeof...(LANE);
#ifdef __clang__
    return __builtin_shufflevector(a, b, (FROM + LANE / 2 + LANE % 2 * count)...);
#else
    return __builtin_shuffle(a, b, Vector{(FROM + LANE / 2 + LANE % 2 * count)...});
#endif
}

// A block has as many rows as a vector has lanes. Steps are between rows, in elements.
template <typename T>
inline void transpose_block(T* target, int64_t target_step, const T* source, int64_t source_step) {
    typedef T Vector __attribute__((vector_size(16)));
    constexpr int count = 16 / sizeof(T), half = count / 2;
    constexpr auto lanes = std::make_integer_sequence<int, count>();
    Vector rows[count], mixed[count];
    for (int i = 0; i < count; i++) std::memcpy(&rows[i], source + i * source_step, 16);
    for (int round = 1; round < count; round *= 2) {
        for (int i = 0; i < half; i++) {
            mixed[2 * i] = interleave<0>(rows[i], rows[i + half], lanes);
            mixed[2 * i + 1] = interleave<half>(rows[i], rows[i + half], lanes);
        }
        for (int i = 0; i < count; i++) rows[i] = mixed[i];
    }
    for (int i = 0; i < count; i++) std::memcpy(target + i * target_step, &rows[i], 16);
}

// Asks for the cache lines of a run of bytes. The addresses need not be valid.
inline void prefetch(const void* start, int64_t nbytes) {
    for (int64_t at = 0; at < nbytes; at += 64) __builtin_prefetch((const char*)start + at, 0, 2);
}

}  // namespace mgrt

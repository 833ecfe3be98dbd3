// Vectors of floats, as wide as the instruction set that this file is compiled for.
// No other file knows which one that is.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <cpuid.h>
#include <immintrin.h>
#endif

#define FUNNET_INLINE __attribute__((always_inline))

namespace funnet {

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr Index kLanes = 4, kRegisters = 32;
#else
constexpr Index kLanes = 4, kRegisters = 16;
#endif

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Integers = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Unsigned = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = std::int8_t __attribute__((vector_size(kLanes)));

constexpr Index divide_up(Index n, Index by) { return (n + by - 1) / by; }
constexpr Index round_up(Index n, Index to) { return divide_up(n, to) * to; }

inline Vector splat(float value) { return value - Vector{}; }

// Loads and stores touch the first `lanes` elements only. A load fills the other lanes with zeros.
template <class To>
FUNNET_INLINE inline To load_as(const void* from, Index lanes = kLanes) {
  To values{};
  std::memcpy(&values, from, lanes * (sizeof(To) / kLanes));
  return values;
}

#if defined(__AVX512F__)
inline __mmask16 first(Index lanes) { return (1u << lanes) - 1; }
inline Vector load_some(const float* from, Index n) { return _mm512_maskz_loadu_ps(first(n), from); }
inline void store_some(float* to, Vector v, Index n) { _mm512_mask_storeu_ps(to, first(n), v); }
inline Integers widen(Bytes b) { return Integers(_mm512_maskz_cvtepi8_epi32(-1, __m128i(b))); }
inline Bytes shorten(Integers v) { return __builtin_convertvector(v, Bytes); }
#elif defined(__AVX2__)
inline __m256i first(Index lanes) { return __m256i(Integers{0, 1, 2, 3, 4, 5, 6, 7} < int(lanes)); }
inline Vector load_some(const float* from, Index n) { return _mm256_maskload_ps(from, first(n)); }
inline void store_some(float* to, Vector v, Index n) { _mm256_maskstore_ps(to, first(n), v); }
inline Integers widen(Bytes b) { return Integers(_mm256_cvtepi8_epi32(_mm_loadu_si64(&b))); }
inline Bytes shorten(Integers v) {  // GCC would convert these one at a time.
  __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
  return Bytes(_mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
}
#else
inline Vector load_some(const float* from, Index n) { return load_as<Vector>(from, n); }
inline void store_some(float* to, Vector v, Index n) { std::memcpy(to, &v, 4 * n); }
inline Integers widen(Bytes b) { return __builtin_convertvector(b, Integers); }
inline Bytes shorten(Integers v) { return __builtin_convertvector(v, Bytes); }
#endif

FUNNET_INLINE inline Vector load(const float* from, Index lanes = kLanes) {
  return lanes == kLanes ? load_as<Vector>(from) : load_some(from, lanes);
}

FUNNET_INLINE inline void store(float* to, Vector values, Index lanes = kLanes) {
  if (lanes < kLanes) return store_some(to, values, lanes);
  // Unlike memcpy, this tells the compiler that only floats change.
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = values;
}

FUNNET_INLINE inline void add_to(float* to, Vector values, Index lanes = kLanes) {
  store(to, load(to, lanes) + values, lanes);
}

FUNNET_INLINE inline Integers load(const std::int8_t* from, Index lanes) {
  return widen(load_as<Bytes>(from, lanes));
}

FUNNET_INLINE inline void store(std::int8_t* to, Integers values, Index lanes) {
  Bytes bytes = shorten(values);
  std::memcpy(to, &bytes, lanes);
}

// Calls `f(at, lanes)` for each vector of a row of `count` elements. Only the last can be short.
template <class F>
FUNNET_INLINE inline void for_vectors(Index count, F f) {
  Index at = 0;
  for (; at + kLanes <= count; at += kLanes) f(at, kLanes);
  if (at < count) f(at, count - at);
}

// Interleaves the low halves of two vectors, or the high halves.
template <int kHalf, int... kLane>
inline Vector zip(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  constexpr int kWidth = kLanes, kStart = kHalf * kWidth / 2;
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kStart + kLane / 2 + kLane % 2 * kWidth)...);
#else
  return __builtin_shuffle(a, b, Integers{(kStart + kLane / 2 + kLane % 2 * kWidth)...});
#endif
}

template <int kHalf>
inline Vector zip(Vector a, Vector b) {
  return zip<kHalf>(a, b, std::make_integer_sequence<int, kLanes>());
}

inline Vector square_root(Vector v) {
  for (Index at = 0; at < kLanes; ++at) v[at] = std::sqrt(v[at]);  // The compiler makes this one instruction.
  return v;
}

// A *pair* is two bfloat16 numbers in the place of one float. This rounds each to the nearest.
FUNNET_INLINE inline Vector paired(Vector low, Vector high) {
  auto rounded = [](Vector v) {
    return (Unsigned(v == v ? v : splat(NAN)) + 0x7FFF + (Unsigned(v) >> 16 & 1)) >> 16;
  };
  return Vector(rounded(low) | rounded(high) << 16);
}

#if defined(__AVX512F__)
constexpr bool kMayHavePairs = true;

// Adds both products of each lane's pairs. Given a reference to the sums, GCC would keep them in memory.
FUNNET_INLINE inline Vector plus_pairs(Vector sums, Vector a, Vector b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// AMD's processors do that as fast as one product of floats. On Intel's it is no faster than two.
inline bool gains_by_pairs() {
  static const bool gains = [] {
    unsigned a, b, c, d;
    return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  }();
  return gains;
}
#else
constexpr bool kMayHavePairs = false;
inline Vector plus_pairs(Vector sums, Vector, Vector) { return sums; }
inline bool gains_by_pairs() { return false; }
#endif

inline float largest_lane(Vector v) {
#pragma GCC unroll 4
  for (Index left = kLanes; left > 1; left /= 2)
    v = zip<0>(v, v) > zip<1>(v, v) ? zip<0>(v, v) : zip<1>(v, v);
  return v[0];
}

inline float sum_of_lanes(Vector v) {
#pragma GCC unroll 4
  for (Index left = kLanes; left > 1; left /= 2) v = zip<0>(v, v) + zip<1>(v, v);
  return v[0];
}

}  // namespace funnet

// Elementwise functions on vectors. Each turns NaN into NaN.
#pragma once

#include <atomic>
#include <cmath>

#include "call.h"
#include "simd.h"

namespace funnet {

FUNNET_INLINE inline Vector clip(Vector x, float low, float high) {
  x = splat(low) > x ? splat(low) : x;
  return splat(high) < x ? splat(high) : x;
}

// exp(x) is `scale * (1 + rest)`. The scale is the nearest power of two, and the rest a Taylor series.
struct Exponential {
  Vector scale, rest;

  FUNNET_INLINE explicit Exponential(Vector x) {
    x = clip(x, -88, 88);  // At the low end, the scale is zero.
    // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits. 127 is the exponent's bias.
    constexpr float kRounder = 0x1.8p23f + 127;
    Vector rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
    using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
    scale = Vector(Bits(rounded) << 23);
    Vector r = x - n * 0.693145752f - n * 1.42860682e-6f;  // ln 2 in two parts, so that no digit is lost.
    Vector series = 1.f / 720 + r * (1.f / 5040);
    series = 1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * series)));
    rest = r + r * r * series;
  }
};

FUNNET_INLINE inline Vector exp(Vector x) {
  Exponential e(x);
  return e.scale * e.rest + e.scale;
}

// 1 / (1 + e), for a result of `exp`, which never reaches infinity.
FUNNET_INLINE inline Vector over_one_plus(Vector e) { return e > 1e37f ? Vector{} : 1 / (1 + e); }

FUNNET_INLINE inline Vector sigmoid(Vector x) { return 1 / (1 + exp(-x)); }

FUNNET_INLINE inline Vector tanh(Vector x) {
  Exponential e(splat(20) < x ? splat(40) : 2 * x);
  Vector less_one = e.scale * e.rest + (e.scale - 1);  // This keeps its digits near zero.
  return less_one / (less_one + 2);
}

inline Vector relu(Vector x) { return x < 0 ? Vector{} : x; }

inline bool all_finite(const float* values, Index count) {
  Integers spoiled{};
  for_vectors(count, [&](Index at, Index lanes) { spoiled |= load(values + at, lanes) * 0 != 0; });
  return sum_of_lanes(__builtin_convertvector(spoiled, Vector)) == 0;
}

inline bool all_finite(Call& call, const float* values, Index count) {
  std::atomic<bool> is_finite{true};
  call.share(count, kCostOfMemory / 4, [&](Range own) {
    if (!all_finite(values + own.start, own.size())) is_finite = false;
  });
  return is_finite;
}

// 24 random bits for each seed and counter, as in ops/hashing.py.
FUNNET_INLINE inline Integers hashed(Unsigned seed, Unsigned counter) {
  Unsigned h = seed + counter * 0x9E3779B9u;
  h = (h ^ h >> 16) * 0x85EBCA6Bu;
  h = (h ^ h >> 13) * 0xC2B2AE35u;
  return Integers((h ^ h >> 16) >> 8);
}

}  // namespace funnet

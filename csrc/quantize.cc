// Rounding to a few bits, a group of neighbouring values at a time. ops/quantize.py has the rules.
#include "call.h"
#include "functions.h"

namespace funnet {

// Byte i of a group holds the codes of its values i, i + bytes, i + 2 * bytes and so on, lowest bits first.
FUNNET_KERNEL(quantize) {
  constexpr Index kLargestGroup = 256;
  Index rows = kAny, width = kAny, groups = kAny, bytes = kAny;
  const float* all_x = call.input(rows, width);
  const Unsigned seed = Unsigned{} + std::uint32_t(*call.input<std::int32_t>());
  auto* codes = call.output<std::int8_t>(rows, groups, bytes);
  float* scales = call.output(rows, groups, 2);
  const Index bits = call.setting("bits"), size = bytes * 8 / std::max<Index>(bits, 1);
  require(bits == 2 || bits == 4 || bits == 8, "the bits must be 2, 4 or 8");
  require(width == call.setting("count") && size > 0 && size <= kLargestGroup && size % 64 == 0 &&
              groups == divide_up(width, size),
          "the groups must cover the rows");
  Unsigned lane{};
  for (Index at = 0; at < kLanes; ++at) lane[at] = at;
  call.share(rows * groups, size * kCostOfMemory, [&](Range own) {
    for (Index group = own.start; group < own.stop; ++group) {
      const Index first = group % groups * size, count = std::min(size, width - first);
      alignas(64) float filled[kLargestGroup];
      const float* x = all_x + group / groups * width + first;
      if (count < size) {
        std::fill(std::copy_n(x, count, filled), filled + size, x[count - 1]);
        x = filled;
      }
      Vector least = splat(INFINITY), most = -least, zeros{}, spoiled{};
      for (Index i = 0; i < size; i += kLanes) {
        Vector v = load(x + i);
        least = v < least && v != 0 ? v : least;
        most = v > most ? v : most;
        zeros = v == 0 ? splat(1) : zeros;
        spoiled += v * 0;
      }
      float low = -largest_lane(-least), high = largest_lane(most);
      const bool has_zeros = largest_lane(zeros) > 0, spares_zero = has_zeros && low > 0;
      low = std::min(low, high) + sum_of_lanes(spoiled);
      const int top = (1 << bits) - 1 - spares_zero;
      const float step = (high - low) / top, inverse = step > 0 ? 1 / step : 0;
      scales[2 * group] = low;
      scales[2 * group + 1] = spares_zero ? -step : step;
      for (Index i = 0; i < bytes; i += kLanes) {
        Integers packed{};
        for (int shift = 0, at = i; shift < 8; shift += bits, at += bytes) {
          Vector v = load(x + at), chance = __builtin_convertvector(
                                       hashed(seed, lane + std::uint32_t(group * size + at)), Vector);
          Vector level = (v - low) * inverse + chance * 0x1p-24f;
          Integers code = __builtin_convertvector(level < float(top) ? level : splat(top), Integers);
          packed |= (spares_zero ? (v == 0 ? Integers{} : code + 1) : code) << shift;
        }
        store(codes + group * bytes + i, (packed ^ 128) - 128, kLanes);
      }
    }
  });
}

}  // namespace funnet

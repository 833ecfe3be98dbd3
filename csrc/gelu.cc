// GELU as in layers/activations.py, in its approximate form. XLA would keep the tanh as well as x and y.
// Here it is computed again, which is faster than reading it.
#include "call.h"
#include "functions.h"

namespace funnet {
namespace {

constexpr float kRoot = 0.7978845608f, kCubic = 0.044715f;

// Calls `f(at, lanes, gate)` for each vector of x, in parallel. GELU is x times the gate, (1 + tanh(u)) / 2,
// which is 1 / (1 + exp(-2u)). A strip goes through three short loops, since the processor overlaps the
// rounds of those better than the rounds of a long one.
template <class F>
void for_gates(Call& call, const float* all_x, Index count, F f) {
  constexpr Index kStrip = 16 * kLanes;
  call.share(divide_up(count, kStrip), 2 * kCostOfMemory * kStrip, [&](Range strips) {
    for (Index start = strips.start * kStrip; start < strips.stop * kStrip; start += kStrip) {
      Index size = std::min(kStrip, count - start);
      alignas(64) float strip[kStrip];
      for_vectors(size, [&](Index at, Index lanes) FUNNET_INLINE {
        Vector x = load(all_x + start + at, lanes);
        store(strip + at, x * (-2 * kRoot - 2 * kRoot * kCubic * x * x));
      });
      for (Index at = 0; at < size; at += kLanes) store(strip + at, exp(load(strip + at)));
      for_vectors(size, [&](Index at, Index lanes) FUNNET_INLINE {
        Vector e = load(strip + at);
        f(start + at, lanes, e > 1e30f ? Vector{} : 1 / (1 + e));  // exp never reaches infinity.
      });
    }
  });
}

}  // namespace

FUNNET_KERNEL(gelu) {
  Index count = kAny;
  const float* all_x = call.input(count);
  float* y = call.output(count);
  for_gates(call, all_x, count, [=](Index at, Index lanes, Vector gate) FUNNET_INLINE {
    store(y + at, load(all_x + at, lanes) * gate, lanes);
  });
}

FUNNET_KERNEL(gelu_gradient) {
  Index count = kAny;
  const float* all_x = call.input(count);
  const float* dy = call.input(count);
  float* dx = call.output(count);
  for_gates(call, all_x, count, [=](Index at, Index lanes, Vector gate) FUNNET_INLINE {
    Vector x = clip(load(all_x + at, lanes), -20, 20);  // The slope is flat by then.
    Vector slope = gate * (1 + x * (1 - gate) * (2 * kRoot + 6 * kRoot * kCubic * x * x));
    store(dx + at, load(dy + at, lanes) * slope, lanes);
  });
}

}  // namespace funnet

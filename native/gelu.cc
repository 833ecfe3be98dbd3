// GELU as in layers/activations.py, in its approximate form. XLA would keep the tanh as well as x and y.
// Here it is computed again, which is faster than reading it.
#include "call.h"
#include "functions.h"

namespace funnet {
namespace {

constexpr float kRoot = 0.7978845608f, kCubic = 0.044715f;

FUNNET_INLINE inline Vector gelu_tanh(Vector x) { return tanh(kRoot * (x + kCubic * x * x * x)); }

// Calls `f(at, lanes)` for each vector of an array, in parallel.
template <class F>
void for_elements(Call& call, Index count, F f) {
  call.share(divide_up(count, kLanes), 2 * kCostOfMemory * kLanes, [&](Range vectors) {
    Index start = vectors.start * kLanes, stop = std::min(vectors.stop * kLanes, count);
    for_vectors(stop - start, [&](Index at, Index lanes) FUNNET_INLINE { f(start + at, lanes); });
  });
}

}  // namespace

FUNNET_KERNEL(gelu) {
  Index count = kAny;
  const float* all_x = call.input(count);
  float* y = call.output(count);
  for_elements(call, count, [=](Index at, Index lanes) FUNNET_INLINE {
    Vector x = load(all_x + at, lanes);
    store(y + at, x * ((1 + gelu_tanh(x)) / 2), lanes);
  });
}

FUNNET_KERNEL(gelu_gradient) {
  Index count = kAny;
  const float* all_x = call.input(count);
  const float* dy = call.input(count);
  float* dx = call.output(count);
  for_elements(call, count, [=](Index at, Index lanes) FUNNET_INLINE {
    Vector x = clip(load(all_x + at, lanes), -20, 20), t = gelu_tanh(x);  // The slope is flat by then.
    Vector slope = (1 + t) / 2 * (1 + x * (1 - t) * kRoot * (1 + 3 * kCubic * x * x));
    store(dx + at, load(dy + at, lanes) * slope, lanes);
  });
}

}  // namespace funnet

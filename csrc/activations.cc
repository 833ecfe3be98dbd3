// SiLU and the approximate GELU, as in layers/activations.py. Each is x times a gate, sigmoid(u(x)). XLA
// would keep the gate as well as x and y. Here it is computed again, which is faster than reading it.
#include "call.h"
#include "functions.h"

namespace funnet {
namespace {

// u = x * (linear + cubic * x * x). GELU's (1 + tanh(u / 2)) / 2 is the same as sigmoid(u).
struct Gate {
  float linear = 1, cubic = 0;

  explicit Gate(Call& call) {
    if (call.setting("gelu")) linear = 2 * 0.7978845608f, cubic = 0.044715f * linear;
  }
};

// Calls `f(at, lanes, gate)` for each vector of x, in parallel. A strip goes through three short loops, since
// the processor overlaps the rounds of those better than the rounds of a long one.
template <class F>
void for_gates(Call& call, const Gate u, const float* all_x, Index count, F f) {
  constexpr Index kStrip = 16 * kLanes;
  call.share(divide_up(count, kStrip), 2 * kCostOfMemory * kStrip, [&, u](Range strips) {
    for (Index start = strips.start * kStrip; start < strips.stop * kStrip; start += kStrip) {
      Index size = std::min(kStrip, count - start);
      alignas(64) float strip[kStrip];
      for_vectors(size, [&](Index at, Index lanes) FUNNET_INLINE {
        Vector x = clip(load(all_x + start + at, lanes), -100, 100);
        store(strip + at, x * (-u.linear - u.cubic * x * x));
      });
      for (Index at = 0; at < size; at += kLanes) store(strip + at, exp(load(strip + at)));
      for_vectors(size, [&](Index at, Index lanes)
                            FUNNET_INLINE { f(start + at, lanes, over_one_plus(load(strip + at))); });
    }
  });
}

}  // namespace

FUNNET_KERNEL(gated) {
  Index count = kAny;
  const float* all_x = call.input(count);
  float* y = call.output(count);
  for_gates(call, Gate(call), all_x, count, [=](Index at, Index lanes, Vector gate) FUNNET_INLINE {
    store(y + at, load(all_x + at, lanes) * gate, lanes);
  });
}

FUNNET_KERNEL(gated_gradient) {
  Index count = kAny;
  const float* all_x = call.input(count);
  const float* dy = call.input(count);
  float* dx = call.output(count);
  const Gate u(call);
  for_gates(call, u, all_x, count, [=](Index at, Index lanes, Vector gate) FUNNET_INLINE {
    Vector x = clip(load(all_x + at, lanes), -100, 100);  // The slope is flat by then.
    Vector slope = gate * (1 + x * (1 - gate) * (u.linear + 3 * u.cubic * x * x));
    store(dx + at, load(dy + at, lanes) * slope, lanes);
  });
}

// Each row's softmax, written over its logits, and -ln of that at its label. A label out of range gives NaN.
FUNNET_KERNEL(softmax_cross_entropy) {
  Index rows = kAny, classes = kAny;
  const float* all_z = call.input(rows, classes);
  const std::int32_t* labels = call.input<std::int32_t>(rows, 1);
  float* all_p = call.output(rows, classes);
  float* losses = call.output(rows, 1);
  require(classes > 0, "there must be a class");
  call.share(rows, 3 * classes * kCostOfMemory, [=](Range own) {
    for (Index i = own.start; i < own.stop; ++i) {
      const float* z = all_z + i * classes;
      float *p = all_p + i * classes, chosen = labels[i] >= 0 && labels[i] < classes ? z[labels[i]] : NAN;
      Index whole = classes / kLanes * kLanes;
      Vector tops = splat(*std::max_element(z + std::min(whole, classes - 1), z + classes)), totals{};
      for (Index j = 0; j < whole; j += kLanes) tops = load(z + j) > tops ? load(z + j) : tops;
      float top = tops[0];
      for (Index lane = 1; lane < kLanes; ++lane) top = std::max(top, tops[lane]);
      for_vectors(classes, [&](Index j, Index lanes) FUNNET_INLINE {
        store(p + j, exp(load(z + j, lanes) - top), lanes);
        totals += load(p + j, lanes);
      });
      float total = sum_of_lanes(totals), share = 1 / total;
      for_vectors(classes, [&](Index j, Index lanes) { store(p + j, load(p + j, lanes) * share, lanes); });
      losses[i] = std::log(total) - (chosen - top);
    }
  });
}

}  // namespace funnet

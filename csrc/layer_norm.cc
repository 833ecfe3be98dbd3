// Layer norm on (rows, features). Unless it is "centered", the mean is taken as zero, which is RMS norm.
#include <cmath>

#include "call.h"
#include "multiply.h"
#include "scratch.h"

namespace funnet {
namespace {

// The mean of `term(at, lanes)` along a row.
template <class F>
FUNNET_INLINE inline float mean_of(Index features, F term) {
  Vector sum{};
  for_vectors(features, [&](Index at, Index lanes) FUNNET_INLINE {
    float terms[kLanes];
    store(terms, term(at, lanes));
    sum += load(terms, lanes);  // This leaves out the lanes past the end of the row.
  });
  return sum_of_lanes(sum) / features;
}

}  // namespace

// It also returns each row's mean, and `inverse`, which is 1 / deviation.
FUNNET_KERNEL(layer_norm) {
  Index rows = kAny, features = kAny;
  const float* x = call.input(rows, features);
  const float* scale = call.input(features);
  const float* bias = call.input(features);
  const float epsilon = *call.input();
  float* y = call.output(rows, features);
  float* means = call.output(rows, 1);
  float* inverses = call.output(rows, 1);
  const bool is_centered = call.setting("centered");
  call.share(rows, 2 * features * kCostOfMemory, [&](Range own) {
    for (Index i = own.start; i < own.stop; ++i) {
      auto value = [&](Index j, Index n) { return load(x + i * features + j, n); };
      float mean = means[i] = is_centered ? mean_of(features, value) : 0;
      auto square = [&](Index j, Index n) { return (value(j, n) - mean) * (value(j, n) - mean); };
      float inverse = inverses[i] = 1 / std::sqrt(mean_of(features, square) + epsilon);
      for_vectors(features, [&](Index j, Index n) {
        store(y + i * features + j, (value(j, n) - mean) * inverse * load(scale + j, n) + load(bias + j, n),
              n);
      });
    }
  });
}

// With g = dy * scale: dx = (g - mean(g) - x_hat * mean(g * x_hat)) * inverse.
FUNNET_KERNEL(layer_norm_gradients) {
  Index rows = kAny, features = kAny;
  const float* x = call.input(rows, features);
  const float* means = call.input(rows, 1);
  const float* inverses = call.input(rows, 1);
  const float* scale = call.input(features);
  const float* dy = call.input(rows, features);
  float* dx = call.output(rows, features);
  float* dscale = call.output(features);
  float* dbias = call.output(features);
  const bool is_centered = call.setting("centered");

  Index parts = std::clamp<Index>(std::min(rows * features / 6144, rows / 8), 1, 64);
  Index step = round_up(features, kLanes);
  Scratch dscales(parts * step), dbiases(parts * step);
  call.parallel(parts, [&](Index part) {
    float *scale_sum = dscales + part * step, *bias_sum = dbiases + part * step;
    std::fill_n(scale_sum, step, 0.f);
    std::fill_n(bias_sum, step, 0.f);
    Range own = part_of(rows, part, parts);
    for (Index i = own.start; i < own.stop; ++i) {
      const float mean = means[i], inverse = inverses[i];
      auto x_hat = [&](Index j, Index n) { return (load(x + i * features + j, n) - mean) * inverse; };
      auto given = [&](Index j, Index n) { return load(dy + i * features + j, n); };
      auto g = [&](Index j, Index n) { return given(j, n) * load(scale + j, n); };
      float mean_g = is_centered ? mean_of(features, g) : 0;
      float mean_g_x_hat = mean_of(features, [&](Index j, Index n) { return g(j, n) * x_hat(j, n); });
      for_vectors(features, [&](Index j, Index n) FUNNET_INLINE {
        add_to(scale_sum + j, given(j, n) * x_hat(j, n));
        add_to(bias_sum + j, given(j, n));
        store(dx + i * features + j, (g(j, n) - mean_g - x_hat(j, n) * mean_g_x_hat) * inverse, n);
      });
    }
  });
  add_parts(call, parts, features, dscales, step, dscale);
  add_parts(call, parts, features, dbiases, step, dbias);
}

}  // namespace funnet

// Attention for one new step. It reads the earlier keys and values where they lie, and only those in use.
#include <cfloat>
#include <cmath>

#include "call.h"
#include "functions.h"
#include "scratch.h"

namespace funnet {

FUNNET_KERNEL(attention_step) {
  Index batch = kAny, heads = kAny, kv_heads = kAny, width = kAny, columns = kAny;
  const float* all_q = call.input(batch, heads, width);
  const float* k = call.input(batch, kv_heads, width);
  const float* v = call.input(batch, kv_heads, width);
  const float* keys = call.input(batch, kv_heads, columns, width);
  const float* values = call.input(batch, kv_heads, columns, width);
  const std::int32_t* firsts = call.input<std::int32_t>(batch);
  const Index stop = *call.input<std::int32_t>();
  const float* bias = call.setting("biased") ? call.input(batch, heads, columns + 1) : nullptr;
  float* all_out = call.output(batch, heads, width);
  require(kv_heads > 0 && heads % kv_heads == 0, "the key heads must divide the heads");
  require(stop >= 0 && stop <= columns, "the place is out of range");

  call.share(batch * heads, (stop + 1) * width * kCostOfMemory, [&](Range own) {
    Scratch p(round_up(stop + 1, kLanes));
    for (Index head = own.start; head < own.stop; ++head) {
      Index shared = head / (heads / kv_heads), first = std::clamp<Index>(firsts[head / heads], 0, stop);
      Index count = stop - first + 1, start = (shared * columns + first) * width;
      // The new step's own row comes last.
      auto row = [&](const float* earlier, const float* latest, Index j) {
        return j + 1 < count ? earlier + start + j * width : latest + shared * width;
      };
      const float* q = all_q + head * width;
      float scale = 1 / std::sqrt(float(width)), top = -FLT_MAX, total = 0;
      for (Index j = 0; j < count; ++j) {
        const float* key = row(keys, k, j);
        Vector sum{};
        for_vectors(width, [&](Index w, Index lanes) { sum += load(q + w, lanes) * load(key + w, lanes); });
        p[j] = scale * sum_of_lanes(sum);
        if (bias) p[j] += bias[head * (columns + 1) + (j + 1 < count ? first + j : columns)];
        top = std::max(top, p[j]);
      }
      for_vectors(count, [&](Index j, Index lanes) { store(p + j, exp(load(p + j, lanes) - top), lanes); });
      for (Index j = 0; j < count; ++j) total += p[j];
      if (total == 0) total = 1;  // The bias hides every key.
      for_vectors(width, [&](Index w, Index lanes) {
        Vector sum{};
        for (Index j = 0; j < count; ++j) sum += p[j] * load(row(values, v, j) + w, lanes);
        store(all_out + head * width + w, sum / total, lanes);
      });
    }
  });
}

}  // namespace funnet

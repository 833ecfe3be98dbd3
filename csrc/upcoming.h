// Memory that a kernel will read or write next. `multiply` fetches it into the cache as it works, so the
// time for memory is hidden behind the time for arithmetic. It never changes a result.
#pragma once

#include <vector>

#include "simd.h"

namespace funnet {

// Some floats in a row.
struct Span {
  const float* data = nullptr;
  Index count = 0;
};

struct Upcoming {
  std::vector<Span> spans;

  // Where the next `count` floats to fetch start, or null if none is left.
  const float* take(Index count) {
    for (Span& span : spans) {
      if (span.count > 0) return std::exchange(span, {span.data + count, span.count - count}).data;
    }
    return nullptr;
  }
};

}  // namespace funnet

// Takes a batch straight from the caller's data, so that the host need not copy it first.
#include "call.h"

namespace funnet {

// These rows of a matrix that comes in two pieces: its first few numbers, and the rest.
FUNNET_KERNEL(gather_rows) {
  Index count = kAny, head_size = kAny, body_size = kAny, width = kAny;
  const auto* numbers = call.input<std::int32_t>(count);
  const float* head = call.input(head_size);
  const float* body = call.input(body_size);
  float* rows = call.output(count, width);
  for (Index i = 0; i < count; ++i) {
    require(numbers[i] >= 0 && (numbers[i] + Index(1)) * width <= head_size + body_size,
            "a row is out of range");
  }
  call.share(count, width * kCostOfMemory, [&](Range own) {
    for (Index i = own.start; i < own.stop; ++i) {
      Index start = numbers[i] * width, in_head = std::clamp<Index>(head_size - start, 0, width);
      if (in_head > 0) std::copy_n(head + start, in_head, rows + i * width);
      if (in_head < width)
        std::copy_n(body + (start + in_head - head_size), width - in_head, rows + i * width + in_head);
    }
  });
}

}  // namespace funnet

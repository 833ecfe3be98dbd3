// Copies of rows: a batch straight from the caller's data, and a block into its stack.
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

// Writes a block over one of a stack's, in place. They have any rank, since XLA would copy to reshape them.
FUNNET_KERNEL(put_block) {
  Array stack = call.array(Role::kInput, 0), block = call.array(Role::kInput, 1);
  Array number = call.array(Role::kInput, 2), result = call.array(Role::kOutput, 0);
  require(stack.type == Type::kFloat32 && block.type == Type::kFloat32, "it takes float32");
  require(number.type == Type::kInt32 && number.rank == 0, "the block's number must be one int32");
  require(stack.rank > 0 && block.rank == stack.rank && block.shape[0] == 1 &&
              std::equal(block.shape + 1, block.shape + block.rank, stack.shape + 1),
          "the block must have the stack's shape, with a first axis of 1");
  require(result.data == stack.data, "it must be called in place");
  Index at = *static_cast<const std::int32_t*>(number.data), size = 1;
  require(at >= 0 && at < stack.shape[0], "the block is out of range");
  for (Index axis = 1; axis < stack.rank; ++axis) size *= stack.shape[axis];
  const float* from = static_cast<const float*>(block.data);
  float* to = static_cast<float*>(stack.data) + at * size;
  call.share(size, kCostOfMemory,
             [&](Range own) { std::copy_n(from + own.start, own.size(), to + own.start); });
}

}  // namespace funnet

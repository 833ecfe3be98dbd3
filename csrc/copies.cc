// Kernels that only move numbers, or hold them where they are.
#include "call.h"
#include "simd.h"

namespace funnet {

// XLA cannot see through a kernel, so one that does nothing can hold a value, or hold it back. The output is
// the first input. The others are never read, but XLA must compute them first.
FUNNET_KERNEL(barrier) { call.output_in_place<void>(); }

// An array that is not written, since all of it will be later.
FUNNET_KERNEL(unset) { call.array(Role::kOutput, 0); }

// A copy of an array, or an array that is full of one number. XLA would write it on small pages.
FUNNET_KERNEL(copy_of) {
  Index given = kAny, count = kAny;
  const float* from = call.input(given);
  float* to = call.output(count);
  require(given == count || given == 1, "it takes one number, or one for each place");
  call.share(count, kCostOfMemory, [&](Range own) {
    given == count ? std::copy_n(from + own.start, own.size(), to + own.start)
                   : std::fill_n(to + own.start, own.size(), *from);
  });
}

// A table of zeros, with each row added at its id. Each task reads all the ids, and keeps those of its own
// part.
FUNNET_KERNEL(add_to_rows) {
  Index count = kAny, width = kAny, length = kAny;
  const auto* ids = call.input<std::int32_t>(count, 1);
  const float* rows = call.input(count, width);
  float* table = call.output(length, width);
  call.share(length, width * kCostOfMemory, [&](Range own) {
    std::fill_n(table + own.start * width, own.size() * width, 0.f);
    for (Index i = 0; i < count; ++i) {
      if (ids[i] < own.start || ids[i] >= own.stop) continue;
      for_vectors(width, [&](Index j, Index n) {
        add_to(table + ids[i] * width + j, load(rows + i * width + j, n), n);
      });
    }
  });
}

// These rows of a matrix that comes in two pieces: its first few numbers, and the rest.
FUNNET_KERNEL(gather_rows) {
  Index count = kAny, head_size = kAny, body_size = kAny, width = kAny;
  const auto* numbers = call.input<std::int32_t>(count);
  const float* head = call.input(head_size);
  const float* body = call.input(body_size);
  float* rows = call.output(count, width);
  for (Index i = 0; i < count; ++i) {
    require(numbers[i] >= 0 && product_of({numbers[i] + Index(1), width}) <= head_size + body_size,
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
  Array number = call.array(Role::kInput, 2);
  require(stack.type == Type::kFloat32 && block.type == Type::kFloat32, "it takes float32");
  require(number.type == Type::kInt32 && number.rank == 0, "the block's number must be one int32");
  require(stack.rank > 0 && block.rank == stack.rank && block.shape[0] == 1 &&
              std::equal(block.shape + 1, block.shape + block.rank, stack.shape + 1),
          "the block must have the stack's shape, with a first axis of 1");
  Index at = *static_cast<const std::int32_t*>(number.data), size = product_of(block.shape, block.rank);
  require(at >= 0 && at < stack.shape[0], "the block is out of range");
  const float* from = static_cast<const float*>(block.data);
  float* to = call.output_in_place<float>() + at * size;
  call.share(size, kCostOfMemory,
             [&](Range own) { std::copy_n(from + own.start, own.size(), to + own.start); });
}

}  // namespace funnet

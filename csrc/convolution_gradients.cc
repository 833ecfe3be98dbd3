// A convolution's two gradients. They are separate kernels, so that XLA can drop the first layer's dx.
#include <optional>

#include "convolution.h"
#include "functions.h"
#include "narrow.h"

namespace funnet {
namespace {

Upstream upstream_of(Call& call, Convolution& c) {
  const float* dy = call.input(c.batch, c.pooled_rows, c.pooled_columns, c.features);
  if (!c.is_fused) return {dy, nullptr};
  return {dy, call.input<std::int8_t>(c.batch, c.pooled_rows, c.pooled_columns, c.features)};
}

// Copies dx out of whole padded images.
void crop(const Convolution& c, Range images, const float* padded, float* dx) {
  Index length = c.width * c.channels;
  const float* corner = padded + c.window.down.before * c.row_step + c.window.across.before * c.channels;
  for (Index n = 0; n < images.size(); ++n) {
    float* image = dx + (images.start + n) * c.height * length;
    copy(c.height, length, {corner + n * c.image_step, c.row_step, 1}, image, length);
  }
}

}  // namespace

const float* unpooled(const Convolution& c, Block block, Upstream upstream, float* room) {
  const Index features = c.features, step = round_up(features, kLanes);
  if (!c.is_fused) {
    const float* dy = upstream.dy + c.y_offset(block.images.start, block.rows.start);
    if (step == features) return dy;
    copy(c.pixels_in(block), features, {dy, features, 1}, room, step);
    return room;
  }
  float* to = room;
  for (Index n = block.images.start; n < block.images.stop; ++n) {
    for (Index row = block.rows.start; row < block.rows.stop; ++row, to += c.columns * step) {
      Index stops = row / c.pool_height < c.pooled_rows ? c.pooled_columns : 0;
      Index from = c.y_offset(n, row / c.pool_height);
      int first_tap = row % c.pool_height * c.pool_width;
      for (Index stop = 0; stop < stops; ++stop, from += features) {
        for_vectors(features, [&](Index at, Index lanes) FUNNET_INLINE {
          Vector dy = load(upstream.dy + from + at, lanes);
          Integers column = load(upstream.winners + from + at, lanes) - first_tap;
          for (int j = 0; j < c.pool_width; ++j) {
            store(to + (stop * c.pool_width + j) * step + at, column == j ? dy : Vector{});
          }
        });
      }
      std::fill(to + stops * c.pool_width * step, to + c.columns * step, 0.f);  // No pool reached these.
    }
  }
  return room;
}

// The gradient of the patches is `dy @ transpose(kernel)`, and each is added to where its patch lies.
// Patches overlap, so one thread does the whole of an image.
FUNNET_KERNEL(convolution_input_gradient) {
  Convolution c(call);
  const float* kernel = call.input(c.window.down.size, c.window.across.size, c.channels, c.features);
  Upstream upstream = upstream_of(call, c);
  float* dx = call.output(c.batch, c.height, c.width, c.channels);
  c.plan();

  // Zero times infinity is NaN, so zeros may be skipped only if the other factor is finite.
  bool is_sparse = suits_winners(c) && all_finite(kernel, c.patch_size() * c.features);
  if (!is_sparse && suits_winograd(c) && input_gradient_by_winograd(call, c, kernel, upstream, dx)) return;
  Index runs = c.runs.size(), run_size = packed_size(c.features, c.run_length);
  Scratch transposed(runs * run_size + kLanes);
  std::vector<Right> packed(runs);
  if (is_sparse) copy(c.features, c.patch_size(), {kernel, 1, c.features}, transposed, c.patch_size());
  for (Index run = 0; run < runs && !is_sparse; ++run) {
    Matrix own{kernel + run * c.run_length * c.features, 1, c.features};
    packed[run] = pack(c.features, c.run_length, own, transposed + run * run_size);
  }

  Index step = round_up(c.features, kLanes);
  Offsets dy_rows = evenly(c.pixels.size(), step), dy_columns = evenly(c.features, 1);
  call.share(c.blocks / c.bands, c.bands * c.cost_of_block(), [&](Range groups) {
    Scratch padded(c.images_a_block * c.image_step), room(c.pixels.size() * step);
    for (Index group = groups.start; group < groups.stop; ++group) {
      padded.clear();
      for (Index at = group * c.bands; at < (group + 1) * c.bands; ++at) {
        Block block = c.block(at);
        float* corner = padded + block.rows.start * c.window.down.stride * c.row_step;
        if (is_sparse) {
          add_input_gradient_of_winners(c, block, upstream, transposed, corner);
          continue;
        }
        Left dy{unpooled(c, block, upstream, room), dy_rows.data(), dy_columns.data()};
        Upcoming upcoming{{c.in_x(at, dx), c.in_y(at + 1, upstream.dy)}};
        for (Index run = 0; run < runs; ++run) {
          multiply(c.pixels_in(block), c.features, c.run_length, dy, packed[run],
                   {corner + c.runs[run], c.pixels.data(), true}, &upcoming);
        }
      }
      crop(c, c.block(group * c.bands).images, padded, dx);
    }
  });
}

// dkernel = transpose(patches) @ dy, and dbias is the sum of dy. The blocks are summed in a few parts, which
// are then added in order. A large kernel has fewer parts, and the threads share its taps instead.
FUNNET_KERNEL(convolution_weight_gradients) {
  Convolution c(call);
  const float* x = call.input(c.batch, c.height, c.width, c.channels);
  Upstream upstream = upstream_of(call, c);
  float* dkernel = call.output(c.window.down.size, c.window.across.size, c.channels, c.features);
  float* dbias = call.output(c.features);
  c.plan();

  bool is_sparse = suits_winners(c) && all_finite(x, c.batch * c.height * c.width * c.channels);
  if (!is_sparse && suits_winograd(c) && weight_gradients_by_winograd(call, c, x, upstream, dkernel, dbias))
    return;
  Index size = c.patch_size() * c.features, part_size = round_up(size + c.features, kLanes);
  Index most_parts = std::clamp<Index>((1 << 18) / (size + 1), is_sparse ? 4 : 1, 16);
  Index parts = std::clamp<Index>(c.blocks / 2, 1, most_parts);
  bool is_narrow = !is_sparse && Narrow::suits(c);
  Index slices = is_sparse || is_narrow ? 1 : divide_up(call.tasks_for(c.blocks * c.cost_of_block()), parts);
  slices = std::clamp<Index>(c.patch_size() / 48, 1, slices);

  Scratch sums(parts * part_size);
  Index step = round_up(c.features, kLanes);
  Offsets result_rows = evenly(c.patch_size(), c.features);
  call.parallel(parts * slices, [&](Index task) {
    Range blocks = part_of(c.blocks, task / slices, parts),
          taps = part_of(c.patch_size(), task % slices, slices);
    float *kernel_sum = sums + task / slices * part_size, *bias_sum = kernel_sum + size;
    std::fill_n(kernel_sum + taps.start * c.features, taps.size() * c.features, 0.f);
    if (taps.start == 0) std::fill_n(bias_sum, c.features, 0.f);
    Scratch padded(c.padded_size()), room(c.pixels.size() * step);
    std::optional<Narrow> narrow;
    if (is_narrow) narrow.emplace(c);
    for (Index at = blocks.start; at < blocks.stop; ++at) {
      Block block = c.block(at);
      c.pad(block, x, padded);
      if (is_sparse) {
        add_weight_gradients_of_winners(c, block, upstream, padded, kernel_sum, bias_sum);
        continue;
      }
      Right dy{unpooled(c, block, upstream, room), step};
      Upcoming upcoming{{c.in_x(at + 1, x), c.in_y(at + 1, upstream.dy)}};
      if (taps.start == 0) add_rows(c.pixels_in(block), c.features, dy, bias_sum);
      if (narrow && narrow->add_kernel_gradient(block, padded, dy, kernel_sum, &upcoming)) continue;
      multiply(taps.size(), c.pixels_in(block), c.features,
               {padded, c.taps.data() + taps.start, c.pixels.data()}, dy,
               {kernel_sum, result_rows.data() + taps.start, true}, &upcoming);
    }
  });

  add_rows(parts - 1, size + c.features, {sums + part_size, part_size}, sums);
  Matrix total = is_sparse ? Matrix{sums, 1, c.patch_size()} : Matrix{sums, c.features, 1};
  copy(c.patch_size(), c.features, total, dkernel, c.features);
  std::copy_n(sums + size, c.features, dbias);
}

// transpose(patches) @ dy for each example, as (batch, patch, features). One thread does the whole of one.
FUNNET_KERNEL(convolution_example_gradients) {
  Convolution c(call);
  const float* x = call.input(c.batch, c.height, c.width, c.channels);
  Upstream upstream = upstream_of(call, c);
  float* each = call.output(c.batch, c.patch_size() * c.features);
  c.plan();

  bool is_sparse = suits_winners(c) && all_finite(x, c.batch * c.height * c.width * c.channels);
  Index size = c.patch_size() * c.features, step = round_up(c.features, kLanes);
  Offsets result_rows = evenly(c.patch_size(), c.features);
  call.share(c.batch, c.bands * c.cost_of_block() / c.images_a_block, [&](Range examples) {
    Scratch padded(c.padded_size()), room(c.pixels.size() * step);
    Scratch transposed(is_sparse ? size + c.features + kLanes : 0);  // The bias's gradient is left unused.
    for (Index n = examples.start; n < examples.stop; ++n) {
      float* own = each + n * size;
      if (is_sparse) transposed.clear();
      for (Index band = 0; band < c.bands; ++band) {
        Block block{{n, n + 1}, c.block(band).rows};
        c.pad(block, x, padded);
        if (is_sparse) {
          add_weight_gradients_of_winners(c, block, upstream, padded, transposed, transposed + size);
          continue;
        }
        multiply(c.patch_size(), c.pixels_in(block), c.features, {padded, c.taps.data(), c.pixels.data()},
                 {unpooled(c, block, upstream, room), step}, {own, result_rows.data(), band > 0});
      }
      if (is_sparse) copy(c.patch_size(), c.features, {transposed, 1, c.patch_size()}, own, c.features);
    }
  });
}

}  // namespace funnet

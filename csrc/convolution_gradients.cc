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

// The rows of the output that see these rows of the padded input, widened to whole pools.
Range rows_that_see(const Convolution& c, Range padded) {
  const Axis& down = c.window.down;
  Index start = divide_up(std::max<Index>(padded.start - down.span(1) + 1, 0), down.stride);
  Index stop = std::min(round_up(divide_up(padded.stop, down.stride), c.pool_height), c.rows);
  return {std::min(start / c.pool_height * c.pool_height, stop), stop};
}

}  // namespace

InputBands::InputBands(const Convolution& c, Index least) {
  Index groups = c.blocks / c.bands;
  each = c.images_a_block > 1 ? 1 : std::max(divide_up(least, groups + !groups), c.image_step >> 17);
  each = std::max<Index>(std::min(each, c.height / 4), 1);
  count = groups * each;
}

Block InputBands::band(const Convolution& c, Index at) const {
  return {c.block(at / each * c.bands).images, part_of(c.height, at % each, each, 2)};
}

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
// Patches overlap, so a task also does those that reach into its band from outside.
FUNNET_KERNEL(convolution_input_gradient) {
  Convolution c(call);
  const float* kernel = c.kernel_of(call);
  Upstream upstream = upstream_of(call, c);
  float* dx = call.output(c.batch, c.height, c.width, c.channels);
  c.plan();

  // Zero times infinity is NaN, so zeros may be skipped only if the other factor is finite.
  bool is_sparse = suits_winners(c) && all_finite(call, kernel, c.patch_size() * c.features);
  if (!is_sparse && suits_winograd(c) && input_gradient_by_winograd(call, c, kernel, upstream, dx)) return;
  c.plan();
  if (c.images_a_block > 1) c.plan(std::min(call.threads(), c.batch));
  Index runs = is_sparse || c.is_depthwise ? 0 : c.runs.size(),
        run_size = packed_size(c.features, c.run_length);
  Scratch transposed(std::max(runs * run_size, c.patch_size() * c.features) + kLanes);
  std::vector<Right> packed(runs);
  if (is_sparse) copy(c.features, c.patch_size(), {kernel, 1, c.features}, transposed, c.patch_size());
  for (Index run = 0; run < runs; ++run) {
    Matrix own{kernel + run * c.run_length * c.features, 1, c.features};
    packed[run] = pack(c.features, c.run_length, own, transposed + run * run_size, &call);
  }

  const Axis& down = c.window.down;
  const InputBands bands(c, call.threads());
  Index step = round_up(c.features, kLanes), length = c.width * c.channels;
  Offsets dy_rows = evenly(c.pixels.size(), step), dy_columns = evenly(c.features, 1);
  call.share(bands.count, c.bands * c.cost_of_block() / bands.each, [&](Range own) {
    Scratch room(c.pixels.size() * step);
    for (Index number = own.start; number < own.stop; ++number) {
      auto [images, band] = bands.band(c, number);
      Range wanted{band.start + down.before, band.stop + down.before};
      Range seeing = bands.each == 1 ? Range{0, c.rows} : rows_that_see(c, wanted);
      Index top = std::min(wanted.start, seeing.start * down.stride),
            bottom = std::max(wanted.stop, down.span(seeing.stop));
      Scratch padded((images.size() - 1) * c.image_step + (bottom - top) * c.row_step);
      padded.clear();
      for (Index at = number / bands.each * c.bands, stop = at + c.bands; at < stop; ++at) {
        Block block = c.block(at);
        block.rows = {std::max(block.rows.start, seeing.start), std::min(block.rows.stop, seeing.stop)};
        if (block.rows.size() <= 0) continue;
        float* corner = padded + (block.rows.start * down.stride - top) * c.row_step;
        if (is_sparse) {
          add_input_gradient_of_winners(c, block, upstream, transposed, corner);
          continue;
        }
        Left dy{unpooled(c, block, upstream, room), dy_rows.data(), dy_columns.data()};
        if (c.is_depthwise) add_depthwise_input_gradient(c, block, dy.data, kernel, corner);
        Upcoming upcoming{{c.in_x(at, dx), c.in_y(at + 1, upstream.dy)}};
        for (Index run = 0; run < runs; ++run) {
          multiply(c.pixels_in(block), c.features, c.run_length, dy, packed[run],
                   {corner + c.runs[run], c.pixels.data(), true}, &upcoming);
        }
      }
      const float* first = padded + (wanted.start - top) * c.row_step + c.window.across.before * c.channels;
      for (Index n = 0; n < images.size(); ++n) {
        float* to = dx + ((images.start + n) * c.height + band.start) * length;
        copy(band.size(), length, {first + n * c.image_step, c.row_step, 1}, to, length);
      }
    }
  });
}

// dkernel = transpose(patches) @ dy, and dbias is the sum of dy. The blocks are summed in a few parts, which
// are then added in order. A large kernel has fewer parts, and the threads share its rows instead.
FUNNET_KERNEL(convolution_weight_gradients) {
  Convolution c(call);
  const float* x = call.input(c.batch, c.height, c.width, c.channels);
  Upstream upstream = upstream_of(call, c);
  float* dkernel = call.output(c.window.down.size, c.window.across.size, c.channels_seen(), c.features);
  float* dbias = call.output(c.features);
  c.plan(c.is_depthwise ? 32 : 1);

  bool is_sparse = suits_winners(c) && all_finite(call, x, c.batch * c.height * c.width * c.channels);
  if (!is_sparse && suits_winograd(c) && weight_gradients_by_winograd(call, c, x, upstream, dkernel, dbias))
    return;
  // Behind a pool, the sums are transposed.
  const Index lines = is_sparse ? c.features : c.patch_size(),
              length = is_sparse ? c.patch_size() : c.features;
  Index size = lines * length, part_size = round_up(size + c.features, kLanes);
  Index most_parts = std::clamp<Index>((1 << 18) / (size + 1), is_sparse ? 4 : 1, 32);
  Index parts = std::clamp<Index>(size < 4096 ? c.blocks : c.blocks / 2, 1, most_parts);
  bool is_narrow = !is_sparse && Narrow::suits(c);
  Index tasks =
      std::min(call.tasks_for(c.blocks * c.cost_of_block()), is_sparse ? call.threads() : kMostElements);
  Index slices = std::clamp<Index>(lines / (is_sparse ? 8 : 24), 1,
                                   is_narrow || c.is_depthwise ? 1 : divide_up(tasks, parts));

  Scratch sums(parts > 1 || is_sparse ? parts * part_size : 0);
  Index step = round_up(c.features, kLanes);
  Offsets result_rows = evenly(c.patch_size(), c.features);
  call.parallel(parts * slices, [&](Index task) {
    Range blocks = part_of(c.blocks, task / slices, parts), own = part_of(lines, task % slices, slices);
    float* kernel_sum = parts > 1 || is_sparse ? sums + task / slices * part_size : dkernel;
    float* bias_sum = kernel_sum == dkernel ? dbias : kernel_sum + size;
    std::fill_n(kernel_sum + own.start * length, own.size() * length, 0.f);
    if (is_sparse) std::fill_n(bias_sum + own.start, own.size(), 0.f);
    if (!is_sparse && own.start == 0) std::fill_n(bias_sum, c.features, 0.f);
    Scratch padded(c.padded_size()), room(c.pixels.size() * step);
    Scratch panels(c.features > 2 * kPanel ? packed_size(c.pixels.size(), c.features) : 0);
    std::optional<Narrow> narrow;
    if (is_narrow) narrow.emplace(c);
    for (Index at = blocks.start; at < blocks.stop; ++at) {
      Block block = c.block(at);
      c.pad(block, x, padded);
      if (is_sparse) {
        add_weight_gradients_of_winners(c, block, upstream, padded, own, kernel_sum, bias_sum);
        continue;
      }
      Right dy{unpooled(c, block, upstream, room), step};
      Upcoming upcoming{{c.in_x(at + 1, x), c.in_y(at + 1, upstream.dy)}};
      if (own.start == 0) add_rows(c.pixels_in(block), c.features, dy, bias_sum);
      if (c.is_depthwise) add_depthwise_kernel_gradient(c, block, padded, dy.data, kernel_sum);
      if (c.is_depthwise || (narrow && narrow->add_kernel_gradient(block, padded, dy, kernel_sum, &upcoming)))
        continue;
      if (c.features > 2 * kPanel) dy = pack(c.pixels_in(block), c.features, {dy.data, step, 1}, panels);
      multiply(own.size(), c.pixels_in(block), c.features,
               {padded, c.taps.data() + own.start, c.pixels.data()}, dy,
               {kernel_sum, result_rows.data() + own.start, true}, &upcoming);
    }
  });

  if (parts == 1 && !is_sparse) return;
  add_parts(call, parts, size, sums, part_size, is_sparse ? sums : dkernel);
  add_parts(call, parts, c.features, sums + size, part_size, dbias);
  if (is_sparse) copy(c.patch_size(), c.features, {sums, 1, c.patch_size()}, dkernel, c.features);
}

// transpose(patches) @ dy for each example, as (batch, patch, features). One thread does the whole of one.
FUNNET_KERNEL(convolution_example_gradients) {
  Convolution c(call);
  const float* x = call.input(c.batch, c.height, c.width, c.channels);
  Upstream upstream = upstream_of(call, c);
  float* each = call.output(c.batch, c.patch_size() * c.features);
  require(!c.is_depthwise, "it has one group");
  c.plan();

  bool is_sparse = suits_winners(c) && all_finite(call, x, c.batch * c.height * c.width * c.channels);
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
          add_weight_gradients_of_winners(c, block, upstream, padded, {0, c.features}, transposed,
                                          transposed + size);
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

// A convolution's blocks, and its forward pass.
#include "convolution.h"

#include <numeric>
#include <optional>

#include "narrow.h"

namespace funnet {
namespace {

Index pool_size(Call& call, Index axis) {
  Index size = call.setting("pool", axis);
  require(size > 0 && size <= 11, "a fused pool must be 1 to 11 pixels a side");
  return size;
}

}  // namespace

Convolution::Convolution(Call& call)
    : window(window_of(call)),
      height(window.down.input),
      width(window.across.input),
      rows(window.down.output()),
      columns(window.across.output()),
      pool_height(pool_size(call, 0)),
      pool_width(pool_size(call, 1)),
      pooled_rows(rows / pool_height),
      pooled_columns(columns / pool_width),
      is_rectified(call.setting("relu")),
      is_fused(is_rectified || pool_height * pool_width > 1),
      is_depthwise(call.setting("depthwise")) {
  require(pooled_rows && pooled_columns, "the pool must fit the convolution's output");
}

const float* Convolution::kernel_of(Call& call) {
  if (is_depthwise) return call.input(window.down.size, window.across.size, 1, features);
  return call.input(window.down.size, window.across.size, channels, features);
}

void Convolution::plan(Index least) {
  const auto& [down, across] = window;
  require(!is_depthwise || channels == features, "a depthwise convolution must keep its channels");
  product_of({down.padded(), across.padded(), std::max(channels, features)});
  // A block should be small enough for the cache, and have enough pixels to repay reading the kernel.
  Index most_pixels = std::max<Index>(16384 / std::max<Index>({channels, features, 16}), 128);
  // One image is cut in two at least, so that a second thread has work.
  if (batch == 1) most_pixels = std::clamp<Index>(rows * columns * 2 / 3, 32, most_pixels);
  most_pixels = std::min(most_pixels, std::max<Index>(batch * rows * columns / least, 16));
  images_a_block = std::max<Index>(std::min({batch / least, 128 / (rows * columns)}), 1);
  Index unit = std::lcm(pool_height, suits_winograd(*this) ? 2 : 1);
  rows_a_block = round_up(divide_up(rows, divide_up(rows * columns, most_pixels)), unit);
  rows_a_block = std::min(rows_a_block, rows);
  bands = divide_up(rows, rows_a_block);
  blocks = divide_up(batch, images_a_block) * bands;

  row_step = across.padded() * channels;
  image_step = down.padded() * row_step;
  row_starts = nested(evenly(images_a_block, image_step), evenly(rows_a_block, down.stride * row_step));
  pixels = nested(row_starts, evenly(columns, across.stride * channels));
  runs = evenly(down.size, down.dilation * row_step);
  run_length = across.size * channels;
  if (across.dilation > 1) {
    runs = nested(runs, evenly(across.size, across.dilation * channels));
    run_length = channels;
  } else if (run_length == row_step && down.dilation == 1) {  // As in a sequence, the whole patch is one run.
    runs = {0};
    run_length = patch_size();
  }
  taps = nested(runs, is_depthwise ? evenly(run_length / std::max<Index>(channels, 1), channels)
                                   : evenly(run_length, 1));
}

Block Convolution::block(Index at) const {
  Index image = at / bands * images_a_block, row = at % bands * rows_a_block;
  return {{image, std::min(image + images_a_block, batch)}, {row, std::min(row + rows_a_block, rows)}};
}

Span Convolution::in_x(Index at, const float* x) const {
  if (at >= blocks) return {};
  auto [images, own] = block(at);
  Index first = window.down.start(own.start), length = width * channels;
  Index start = images.start * height + std::clamp<Index>(first, 0, height);
  Index stop =
      (images.stop - 1) * height + std::clamp<Index>(first + window.down.span(own.size()), 0, height);
  return {x + start * length, (stop - start) * length};
}

Span Convolution::in_y(Index at, const float* y) const {
  if (at >= blocks) return {};
  Range images = block(at).images, own = pooled_rows_in(block(at));
  Index start = y_offset(images.start, own.start);
  return {y + start, y_offset(images.stop - 1, own.stop) - start};
}

void Convolution::pad(Block block, const float* x, float* padded) const {
  Index before = window.across.before * channels, length = width * channels;
  Index first = window.down.start(block.rows.start), count = window.down.span(block.rows.size());
  for (Index n = 0; n < block.images.size(); ++n) {
    const float* image = x + (block.images.start + n) * height * length;
    for (Index i = 0; i < count; ++i) {
      float* row = padded + n * image_step + i * row_step;
      if (first + i < 0 || first + i >= height) {
        std::fill_n(row, row_step, 0.f);
      } else {
        std::fill_n(row, before, 0.f);
        std::copy_n(image + (first + i) * length, length, row + before);
        std::fill(row + before + length, row + row_step, 0.f);
      }
    }
  }
}

void Convolution::pool(Block block, Range own, const float* unpooled, float* y, std::int8_t* winners) const {
  Range pooled = pooled_rows_in(block);
  Window tiles{{block.rows.size(), pool_height, pool_height}, {columns, pool_width, pool_width}};
  for (Index n = 0; n < block.images.size(); ++n) {
    Index offset = y_offset(block.images.start + n, pooled.start) + own.start;
    max_pool_rows(tiles, {0, pooled.size()}, own.size(), features, is_rectified,
                  unpooled + n * rows * columns * own.size(), y + offset, winners + offset);
  }
}

FUNNET_KERNEL(convolution) {
  Convolution c(call);
  const float* x = call.input(c.batch, c.height, c.width, c.channels);
  const float* kernel = c.kernel_of(call);
  const float* bias = call.input(c.features);
  float* y = call.output(c.batch, c.pooled_rows, c.pooled_columns, c.features);
  std::int8_t* winners = nullptr;
  if (c.is_fused) winners = call.output<std::int8_t>(c.batch, c.pooled_rows, c.pooled_columns, c.features);
  if (suits_winograd(c) && convolve_by_winograd(call, c, x, kernel, bias, y, winners)) return;
  c.plan(call.threads());

  Scratch room(packed_size(c.patch_size(), c.features));
  Right packed = pack(c.patch_size(), c.features, {kernel, c.features, 1}, room, &call);
  Offsets result_rows = evenly(c.pixels.size(), c.features);
  call.share(c.blocks, c.cost_of_block(), [&](Range blocks) {
    Scratch padded(c.padded_size()), unpooled(c.is_fused ? c.pixels.size() * c.features : 0);
    std::optional<Narrow> narrow;
    // With few terms, adding the results to their neighbours' would cost more than it saves.
    if (Narrow::suits(c) && c.window.down.size * c.channels >= 16) narrow.emplace(c).take_kernel(kernel);
    for (Index at = blocks.start; at < blocks.stop; ++at) {
      Block block = c.block(at);
      if (!c.pooled_rows_in(block).size()) continue;
      c.pad(block, x, padded);
      float* result = c.is_fused ? unpooled : y + c.y_offset(block.images.start, block.rows.start);
      Upcoming upcoming{{c.in_x(at + 1, x), c.in_y(at + 1, y)}};
      if (c.is_depthwise) {
        convolve_depthwise(c, block, padded, kernel, bias, result);
      } else if (narrow) {
        narrow->convolve(block, padded, bias, result, &upcoming);
      } else {
        multiply(c.pixels_in(block), c.patch_size(), c.features, {padded, c.pixels.data(), c.taps.data()},
                 packed, {result, result_rows.data(), false, bias}, &upcoming);
      }
      if (c.is_fused) c.pool(block, {0, c.features}, unpooled, y, winners);
    }
  });
}

}  // namespace funnet

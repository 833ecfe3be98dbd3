// A 3×3 convolution and its gradients by Winograd's minimal filtering, F(2×2, 3×3), as Lavin and Gray use it.
//
// A tile of 2×2 outputs sees 4×4 pixels, and takes 36 multiplications for each channel and feature. With the
// pixels and the kernel each transformed to 16 numbers, it takes 16. The transforms only add and halve. So
// the convolution is 16 matrix products of (tiles, channels) and (channels, features).
//
// A difference of infinities would be a false NaN. So each function says whether its result is finite, and
// if it is not, the caller does the work in the direct way. So it does for a kernel with zeros, such as a
// masked one. The transforms would turn the exact zeros of its output into noise, which ReLU would let
// through.
#include <array>
#include <atomic>

#include "convolution.h"
#include "functions.h"

namespace funnet {
namespace {

using Two = std::array<Vector, 2>;
using Three = std::array<Vector, 3>;
using Four = std::array<Vector, 4>;

// The transforms along one axis. The last two are the transposes of the two before them.
constexpr auto of_x = [](Four x) { return Four{x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]}; };
constexpr auto of_kernel = [](Three w) {
  return Four{w[0], (w[0] + w[2] + w[1]) / 2, (w[0] + w[2] - w[1]) / 2, w[2]};
};
constexpr auto to_y = [](Four m) { return Two{m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; };
constexpr auto of_dy = [](Two dy) { return Four{dy[0], dy[0] + dy[1], dy[0] - dy[1], -dy[1]}; };
constexpr auto to_dkernel = [](Four m) {
  return Three{m[0] + (m[1] + m[2]) / 2, (m[1] - m[2]) / 2, (m[1] + m[2]) / 2 + m[3]};
};

// Transforms a square along both axes. `get` and `put` number its elements row by row.
template <int kFrom, int kTo, class Transform, class Get, class Put>
FUNNET_INLINE inline void transform_square(Transform transform, Get get, Put put) {
  std::array<Vector, kFrom> line, half_done[kTo];
#pragma GCC unroll 4
  for (int j = 0; j < kFrom; ++j) {
#pragma GCC unroll 4
    for (int i = 0; i < kFrom; ++i) line[i] = get(i * kFrom + j);
#pragma GCC unroll 4
    for (int i = 0; i < kTo; ++i) half_done[i][j] = transform(line)[i];
  }
#pragma GCC unroll 4
  for (int i = 0; i < kTo; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kTo; ++j) put(i * kTo + j, transform(half_done[i])[j]);
  }
}

// Sixteen matrices, one for each transformed number. A right factor is kept in panels.
struct Sixteen {
  const Index columns, row_step, panel_step, step;
  Scratch<float> data;

  Sixteen(Index rows, Index columns, bool is_in_panels)
      : columns(columns),
        row_step(is_in_panels ? kPanel : round_up(columns, kLanes)),
        panel_step(is_in_panels ? rows * kPanel : kPanel),
        step(packed_size(rows, columns) + 16),  // One more cache line keeps the sixteen in different sets.
        data(16 * step) {}

  float* at(Index row, Index column) const {
    return data + row * row_step + column / kPanel * panel_step + column % kPanel;
  }
  Right right(Index number) const { return {data + number * step, row_step, panel_step}; }
};

// A tile, by its first output.
struct Tile {
  Index image, row, column;
};

// Calls `f(tiles, count)` on a block's tiles, at most `most` at a time. Their places are within the block.
template <class F>
void for_tiles(Block block, Index columns, Index most, F f) {
  std::vector<Tile> tiles;
  for (Index image = 0; image < block.images.size(); ++image) {
    for (Index row = 0; row < block.rows.size(); row += 2) {
      for (Index column = 0; column < columns; column += 2) tiles.push_back({image, row, column});
    }
  }
  for (Index at = 0, groups = divide_up(tiles.size(), most); at < groups; ++at) {
    Range own = part_of(tiles.size(), at, groups, 6);
    f(tiles.data() + own.start, own.size());
  }
}

// Images whose pixels are `step` apart, with `top` and `left` pixels of padding before them.
template <class T>
struct Images {
  T* data;
  Index height, width, step, top = 0, left = 0;

  // The pixels of the square at a tile. Those off the image are `outside`.
  template <int kSide>
  FUNNET_INLINE std::array<T*, kSide * kSide> square(Tile tile, T* outside) const {
    std::array<T*, kSide * kSide> pixels;
#pragma GCC unroll 16
    for (int at = 0; at < kSide * kSide; ++at) {
      Index row = tile.row - top + at / kSide, column = tile.column - left + at % kSide;
      bool is_inside = (std::size_t(row) < std::size_t(height)) & (std::size_t(column) < std::size_t(width));
      pixels[at] = is_inside ? data + ((tile.image * height + row) * width + column) * step : outside;
    }
    return pixels;
  }
};

// Transforms the square at each tile into one row of each of the sixteen.
template <int kSide, class Transform>
void transform_tiles(Transform transform, const Images<const float> images, const Tile* tiles, Index count,
                     const Sixteen& to) {
  Scratch zeros(to.columns);
  zeros.clear();
  for (Index t = 0, step = to.step; t < count; ++t) {
    auto pixels = images.square<kSide>(tiles[t], zeros);
    for_vectors(to.columns, [&](Index j, Index lanes) FUNNET_INLINE {
      float* first = to.at(t, j);
      transform_square<kSide, 4>(
          transform, [&](int at) FUNNET_INLINE { return load(pixels[at] + j, lanes); },
          [&](int at, Vector value) FUNNET_INLINE { store(first + at * step, value); });
    });
  }
}

// A transformed kernel, which convolves one block at a time.
class Filter {
 public:
  Filter(Call& call, const float* kernel, Index channels, Index features)
      : channels(channels), features(features), transformed(channels, features, true) {
    call.share(channels, 16 * features * kCostOfMemory, [&](Range own) {
      for (Index i = own.start; i < own.stop; ++i) {
        for_vectors(features, [&](Index j, Index lanes) {
          transform_square<3, 4>(
              of_kernel, [&](int tap) { return load(kernel + (tap * channels + i) * features + j, lanes); },
              [&](int at, Vector value) { store(transformed.at(i, j) + at * transformed.step, value); });
        });
      }
    });
  }

  bool convolve(Block block, Images<const float> x, const float* bias, const Images<float> y,
                Upcoming upcoming) const {
    constexpr Index kMost = 36;
    Sixteen inputs(kMost, channels, false), products(kMost, features, false);
    Offsets input_rows = evenly(kMost, inputs.row_step), in_order = evenly(channels, 1);
    Offsets product_rows = evenly(kMost, products.row_step);
    Scratch unwanted(features);
    for_tiles(block, y.width, kMost, [&](const Tile* tiles, Index count) {
      transform_tiles<4>(of_x, x, tiles, count, inputs);
      for (Index at = 0; at < 16; ++at) {
        multiply(count, channels, products.row_step,
                 {inputs.data + at * inputs.step, input_rows.data(), in_order.data()}, transformed.right(at),
                 {products.data + at * products.step, product_rows.data()}, &upcoming);
      }
      for (Index t = 0, step = products.step; t < count; ++t) {
        auto pixels = y.square<2>(tiles[t], unwanted);
        for_vectors(features, [&](Index j, Index lanes) FUNNET_INLINE {
          const float* first = products.at(t, j);
          Vector biases = bias ? load(bias + j, lanes) : Vector{};
          transform_square<4, 2>(
              to_y, [&](int at) FUNNET_INLINE { return load(first + at * step); },
              [&](int at, Vector value) FUNNET_INLINE { store(pixels[at] + j, value + biases, lanes); });
        });
      }
    });
    return all_finite(y.data, block.images.size() * y.height * y.width * features);
  }

 private:
  const Index channels, features;
  const Sixteen transformed;
};

bool has_a_zero(const Convolution& c, const float* kernel) {
  Index zeros = 0;
  for (Index at = 0, size = c.patch_size() * c.features; at < size; ++at) zeros += kernel[at] == 0;
  return zeros > 0;
}

// The images of x, placed so that a block's first tile sees what it should.
Images<const float> seen_by(const Convolution& c, Block block, const float* x) {
  const float* first = x + block.images.start * c.height * c.width * c.channels;
  return {
      first, c.height, c.width, c.channels, -c.window.down.start(block.rows.start), c.window.across.before};
}

}  // namespace

// With few channels or few tiles, the transforms would cost more than they save.
bool suits_winograd(const Convolution& c) {
  auto fits = [](Axis axis) {
    return axis.size == 3 && axis.stride * axis.dilation == 1 && axis.output() >= 4;
  };
  return fits(c.window.down) && fits(c.window.across) && c.batch * c.rows * c.columns >= 256 &&
         std::min(c.channels, c.features) >= std::max<Index>(16, kLanes + 1);
}

bool convolve_by_winograd(Call& call, const Convolution& c, const float* x, const float* kernel,
                          const float* bias, float* y, std::int8_t* winners) {
  if (has_a_zero(c, kernel)) return false;
  const Filter filter(call, kernel, c.channels, c.features);
  std::atomic<bool> is_finite{true};
  call.share(c.blocks, c.cost_of_block(), [&](Range blocks) {
    Scratch unpooled(c.is_fused ? c.pixels.size() * c.features : 0);
    for (Index at = blocks.start; at < blocks.stop; ++at) {
      Block block = c.block(at);
      float* result = c.is_fused ? unpooled : y + c.y_offset(block.images.start, block.rows.start);
      if (!filter.convolve(block, seen_by(c, block, x), bias,
                           {result, block.rows.size(), c.columns, c.features},
                           {{c.in_x(at + 1, x), c.in_y(at + 1, y)}})) {
        is_finite = false;
      }
      if (c.is_fused) c.pool(block, unpooled, y, winners);
    }
  });
  return is_finite;
}

// dx is the convolution of dy with the kernel turned half a circle, and its channels and features swapped.
bool input_gradient_by_winograd(Call& call, const Convolution& c, const float* kernel, Upstream upstream,
                                float* dx) {
  if (has_a_zero(c, kernel)) return false;
  Index size = c.channels * c.features, step = round_up(c.features, kLanes);
  Scratch turned(9 * size);
  call.share(9, size * kCostOfMemory, [&](Range taps) {
    for (Index tap = taps.start; tap < taps.stop; ++tap) {
      copy(c.features, c.channels, {kernel + (8 - tap) * size, 1, c.features}, turned + tap * size,
           c.channels);
    }
  });
  const Filter filter(call, turned, c.features, c.channels);
  std::atomic<bool> is_finite{true};
  call.share(c.blocks / c.bands, c.bands * c.cost_of_block(), [&](Range groups) {
    Scratch room(c.images_a_block * c.rows * c.columns * step);
    for (Index group = groups.start; group < groups.stop; ++group) {
      Range images = c.block(group * c.bands).images;
      Images<const float> dy{unpooled(c, {images, {0, c.rows}}, upstream, room),
                             c.rows,
                             c.columns,
                             step,
                             2 - c.window.down.before,
                             2 - c.window.across.before};
      Images<float> own{dx + images.start * c.height * c.width * c.channels, c.height, c.width, c.channels};
      Index next = (group + 1) * c.bands;
      if (!filter.convolve({images, {0, c.height}}, dy, nullptr, own,
                           {{c.in_y(next, upstream.dy), c.in_x(next, dx)}})) {
        is_finite = false;
      }
    }
  });
  return is_finite;
}

// The transformed kernel's gradient is `transpose(transformed x) @ transformed dy`, summed in a few parts.
// A large kernel has fewer parts, and the threads share its features instead.
bool weight_gradients_by_winograd(Call& call, const Convolution& c, const float* x, Upstream upstream,
                                  float* dkernel, float* dbias) {
  constexpr Index kMost = 66;
  const Index step = round_up(c.features, kLanes), size = c.channels * step, part_size = 16 * size + step;
  Index parts = std::clamp<Index>(std::min(c.blocks / 4, (1 << 18) / part_size), 1, 16);
  Index slices = std::min(divide_up(call.threads(), parts), divide_up(c.features, kPanel));
  Offsets in_order = evenly(c.channels, 1), sum_rows = evenly(c.channels, step);
  Scratch sums(parts * part_size);
  call.parallel(parts * slices, [&](Index task) {
    Range blocks = part_of(c.blocks, task / slices, parts),
          own = part_of(c.features, task % slices, slices, kPanel);
    float *sum = sums + task / slices * part_size + own.start, *bias_sum = sum + 16 * size;
    Index width = round_up(own.size(), kLanes);
    std::fill_n(bias_sum, width, 0.f);
    Sixteen inputs(kMost, c.channels, false), gradients(kMost, own.size(), true);
    Offsets input_rows = evenly(kMost, inputs.row_step);
    Scratch room(c.pixels.size() * step);
    bool is_begun = false;
    for (Index at = blocks.start; at < blocks.stop; ++at) {
      Block block = c.block(at);
      Images<const float> dy{unpooled(c, block, upstream, room) + own.start, block.rows.size(), c.columns,
                             step};
      add_rows(c.pixels_in(block), own.size(), {dy.data, step}, bias_sum);
      Upcoming upcoming{{c.in_x(at + 1, x), c.in_y(at + 1, upstream.dy)}};
      for_tiles(block, c.columns, kMost, [&](const Tile* tiles, Index count) {
        transform_tiles<4>(of_x, seen_by(c, block, x), tiles, count, inputs);
        transform_tiles<2>(of_dy, dy, tiles, count, gradients);
        for (Index k = 0; k < 16; ++k) {
          multiply(c.channels, count, width,
                   {inputs.data + k * inputs.step, in_order.data(), input_rows.data()}, gradients.right(k),
                   {sum + k * size, sum_rows.data(), is_begun}, &upcoming);
        }
        is_begun = true;
      });
    }
  });

  add_rows(parts - 1, part_size, {sums + part_size, part_size}, sums);
  call.share(c.channels, 16 * step * kCostOfMemory, [&](Range channels) {
    for (Index i = channels.start; i < channels.stop; ++i) {
      for_vectors(c.features, [&](Index j, Index lanes) {
        transform_square<4, 3>(
            to_dkernel, [&](int at) { return load(sums + at * size + i * step + j); },
            [&](int tap, Vector value) {
              store(dkernel + (tap * c.channels + i) * c.features + j, value, lanes);
            });
      });
    }
  });
  std::copy_n(sums + 16 * size, c.features, dbias);
  return all_finite(dkernel, c.patch_size() * c.features);
}

}  // namespace funnet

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
  Right right(Index number, bool is_paired) const {
    return {data + number * step, row_step, panel_step, is_paired};
  }

  // Pairs each element of the first `rows` and `count` columns with the one that is `shift` floats further
  // on.
  void pair(Index rows, Index count, Index shift) const {
    for (Index number = 0; number < 16; ++number) {
      for (Index i = 0; i < rows; ++i) {
        for_vectors(count, [&](Index j, Index lanes) FUNNET_INLINE {
          float* own = at(i, j) + number * step;
          store(own, paired(load(own, lanes), load(own + shift, lanes)), lanes);
        });
      }
    }
  }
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

// A task has this many features at most, so that its part of the transformed kernel stays in the cache.
constexpr Index kSlice = 64;

// A few features of a kernel, transformed, which convolve one block at a time.
class Filter {
 public:
  // A tap's matrix is `channels` rows that are `step` apart.
  Filter(const float* kernel, Index step, Index channels, Index features, bool may_pair)
      : channels(channels),
        features(features),
        is_paired(may_pair && channels % 2 == 0),
        transformed(channels, features, true) {
    float has_zeros[kSlice] = {};
    for (Index i = 0; i < channels; ++i) {
      for_vectors(features, [&](Index j, Index lanes) FUNNET_INLINE {
        Vector zeros = load(has_zeros + j);
        auto get = [&](int tap) FUNNET_INLINE {
          const float* from = kernel + (tap * channels + i) * step + j;
          __builtin_prefetch(from + std::min<Index>(4, channels - 1 - i) * step);
          Vector taps = load(from, lanes);
          zeros = taps == 0 ? splat(1) : zeros;
          return taps;
        };
        float* first = transformed.at(i, j);
        transform_square<3, 4>(of_kernel, get, [&](int at, Vector value) FUNNET_INLINE {
          store(first + at * transformed.step, value);
        });
        store(has_zeros + j, zeros);
      });
    }
    has_a_zero = std::count(has_zeros, has_zeros + features, 1.f);
    if (is_paired) transformed.pair(channels / 2, features, channels / 2 * kPanel);
  }

  // It returns whether the kernel has no zero, and the result is finite.
  bool convolve(Block block, Images<const float> x, const float* bias, const Images<float> y,
                Upcoming upcoming) const {
    if (has_a_zero) return false;
    constexpr Index kMost = 36;
    Sixteen inputs(kMost, channels, false), products(kMost, features, false);
    Offsets input_rows = evenly(kMost, inputs.row_step), in_order = evenly(channels, 1);
    Offsets product_rows = evenly(kMost, products.row_step);
    Scratch unwanted(features);
    Vector spoilers{};
    for_tiles(block, y.width, kMost, [&](const Tile* tiles, Index count) {
      transform_tiles<4>(of_x, x, tiles, count, inputs);
      if (is_paired) inputs.pair(count, channels / 2, channels / 2);
      for (Index at = 0; at < 16; ++at) {
        multiply(count, channels >> is_paired, products.row_step,
                 {inputs.data + at * inputs.step, input_rows.data(), in_order.data()},
                 transformed.right(at, is_paired), {products.data + at * products.step, product_rows.data()},
                 &upcoming);
      }
      for (Index t = 0, step = products.step; t < count; ++t) {
        auto pixels = y.square<2>(tiles[t], unwanted);
        for_vectors(features, [&](Index j, Index lanes) FUNNET_INLINE {
          const float* first = products.at(t, j);
          Vector biases = bias ? load(bias + j, lanes) : Vector{}, total{};
          transform_square<4, 2>(
              to_y, [&](int at) FUNNET_INLINE { return load(first + at * step); },
              [&](int at, Vector value) FUNNET_INLINE {
                store(pixels[at] + j, value + biases, lanes);
                total += value;
              });
          spoilers += total * 0;
        });
      }
    });
    return sum_of_lanes(spoilers) == 0;
  }

 private:
  const Index channels, features;
  const bool is_paired;
  const Sixteen transformed;
  bool has_a_zero;
};

// Runs `task(features, items)` on each slice of the features with each of a few ranges of `count` items, and
// returns whether all tasks returned true.
template <class F>
bool for_slices(Call& call, Index features, Index count, Index cost, F task) {
  Index slices = divide_up(features, kSlice);
  Index ranges = std::min(count, divide_up(call.tasks_for(count * cost), slices));
  std::atomic<bool> is_good{true};
  call.parallel(slices * ranges, [&](Index at) {
    Range own = part_of(features, at % slices, slices, kLanes);
    if (is_good && !task(own, part_of(count, at / slices, ranges))) is_good = false;
  });
  return is_good;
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
  return !c.is_depthwise && fits(c.window.down) && fits(c.window.across) &&
         c.batch * c.rows * c.columns >= 256 &&
         std::min(c.channels, c.features) >= std::max<Index>(16, kLanes + 1);
}

bool convolve_by_winograd(Call& call, Convolution& c, const float* x, const float* kernel, const float* bias,
                          float* y, std::int8_t* winners) {
  c.plan(divide_up(call.threads(), divide_up(c.features, kSlice)));
  return for_slices(call, c.features, c.blocks, c.cost_of_block(), [&](Range own, Range blocks) {
    const Filter filter(kernel + own.start, c.features, c.channels, own.size(), takes_pairs(call));
    Scratch unpooled(c.is_fused ? c.pixels.size() * own.size() : 0);
    for (Index at = blocks.start; at < blocks.stop; ++at) {
      Block block = c.block(at);
      Images<float> result{unpooled, block.rows.size(), c.columns, c.is_fused ? own.size() : c.features};
      if (!c.is_fused) result.data = y + c.y_offset(block.images.start, block.rows.start) + own.start;
      Upcoming upcoming{{c.in_x(at + 1, x), own.size() == c.features ? c.in_y(at + 1, y) : Span{}}};
      if (!filter.convolve(block, seen_by(c, block, x), bias + own.start, result, upcoming)) return false;
      if (c.is_fused) c.pool(block, own, unpooled, y, winners);
    }
    return true;
  });
}

// dx is the convolution of dy with the kernel turned half a circle, and its channels and features swapped.
bool input_gradient_by_winograd(Call& call, Convolution& c, const float* kernel, Upstream upstream,
                                float* dx) {
  const Index step = round_up(c.features, kLanes),
              least = divide_up(call.threads(), divide_up(c.channels, kSlice));
  c.plan(least);
  const InputBands bands(c, least);
  return for_slices(
      call, c.channels, bands.count, c.bands * c.cost_of_block() / bands.each, [&](Range own, Range numbers) {
        Scratch turned(9 * c.features * own.size()), room(c.images_a_block * c.rows * c.columns * step);
        for (Index tap = 0; tap < 9; ++tap) {
          Matrix given{kernel + ((8 - tap) * c.channels + own.start) * c.features, 1, c.features};
          copy(c.features, own.size(), given, turned + tap * c.features * own.size(), own.size());
        }
        const Filter filter(turned, own.size(), c.features, own.size(), takes_pairs(call));
        for (Index at = numbers.start; at < numbers.stop; ++at) {
          Block band = bands.band(c, at);
          Index top =
              2 - c.window.down.before - band.rows.start;  // The padding above dy, as the band sees it.
          Range rows{std::clamp<Index>(-top, 0, c.rows),
                     std::clamp<Index>(band.rows.size() + 3 - top, 0, c.rows)};
          if (band.images.size() > 1) rows = {0, c.rows};
          Images<const float> dy{unpooled(c, {band.images, rows}, upstream, room),
                                 rows.size(),
                                 c.columns,
                                 step,
                                 top + rows.start,
                                 2 - c.window.across.before};
          float* first =
              dx + (band.images.start * c.height + band.rows.start) * c.width * c.channels + own.start;
          Index next = (at / bands.each + 1) * c.bands;
          Upcoming upcoming{
              {c.in_y(next, upstream.dy), own.size() == c.channels ? c.in_x(next, dx) : Span{}}};
          if (!filter.convolve(band, dy, nullptr, {first, band.rows.size(), c.width, c.channels}, upcoming))
            return false;
        }
        return true;
      });
}

// The transformed kernel's gradient is `transpose(transformed x) @ transformed dy`, summed in a few parts. A
// task has some channels and some features of one part, and transforms their sums back. A large kernel has
// one part.
bool weight_gradients_by_winograd(Call& call, const Convolution& c, const float* x, Upstream upstream,
                                  float* dkernel, float* dbias) {
  constexpr Index kMost = 66;
  const Index step = round_up(c.features, kLanes), size = c.patch_size() * c.features,
              part_size = size + step;
  Index parts = 16;  // A power of two divides evenly among most pools.
  while (parts > 1 && (parts > c.blocks / 4 || parts * size > 1 << 19)) parts /= 2;
  const Index across = divide_up(c.features, kSlice);
  const Index down = std::clamp(divide_up(call.threads(), parts * across), divide_up(c.channels, 2 * kSlice),
                                divide_up(c.channels, 16));
  const bool may_pair = takes_pairs(call);
  Scratch results(parts > 1 ? parts * part_size : 0);
  call.parallel(parts * across * down, [&](Index task) {
    const Index part = task / (across * down);
    const Range blocks = part_of(c.blocks, part, parts),
                features = part_of(c.features, task % across, across, kLanes);
    const Range channels = part_of(c.channels, task / across % down, down, 16);
    float* result = (parts > 1 ? results + part * part_size : dkernel) + features.start;
    float* bias_sum = parts > 1 ? result + size : dbias + features.start;
    if (channels.start == 0) std::fill_n(bias_sum, features.size(), 0.f);
    Sixteen inputs(kMost, channels.size(), false), gradients(kMost, features.size(), true);
    Sixteen sums(channels.size(), features.size(), false);
    Offsets input_rows = evenly(kMost, inputs.row_step), in_order = evenly(channels.size(), 1);
    Offsets sum_rows = evenly(channels.size(), sums.row_step);
    Scratch room(c.pixels.size() * step);
    bool is_begun = false;
    for (Index at = blocks.start; at < blocks.stop; ++at) {
      Block block = c.block(at);
      Images<const float> dy{unpooled(c, block, upstream, room) + features.start, block.rows.size(),
                             c.columns, step};
      Images<const float> seen = seen_by(c, block, x + channels.start);
      if (channels.start == 0) add_rows(c.pixels_in(block), features.size(), {dy.data, step}, bias_sum);
      Upcoming upcoming{{c.in_x(at + 1, x), c.in_y(at + 1, upstream.dy)}};
      for_tiles(block, c.columns, kMost, [&](const Tile* tiles, Index count) {
        transform_tiles<4>(of_x, seen, tiles, count, inputs);
        transform_tiles<2>(of_dy, dy, tiles, count, gradients);
        const bool is_paired = may_pair && count % 2 == 0;
        if (is_paired) inputs.pair(count / 2, channels.size(), count / 2 * inputs.row_step);
        if (is_paired) gradients.pair(count / 2, features.size(), count / 2 * kPanel);
        for (Index k = 0; k < 16; ++k) {
          multiply(channels.size(), count >> is_paired, sums.row_step,
                   {inputs.data + k * inputs.step, in_order.data(), input_rows.data()},
                   gradients.right(k, is_paired), {sums.data + k * sums.step, sum_rows.data(), is_begun},
                   &upcoming);
        }
        is_begun = true;
      });
    }
    for (Index i = 0; i < channels.size(); ++i) {
      for_vectors(features.size(), [&](Index j, Index lanes) FUNNET_INLINE {
        const float* first = sums.at(i, j);
        transform_square<4, 3>(
            to_dkernel, [&](int at) FUNNET_INLINE { return load(first + at * sums.step); },
            [&](int tap, Vector value) FUNNET_INLINE {
              store(result + (tap * c.channels + channels.start + i) * c.features + j, value, lanes);
            });
      });
    }
  });
  if (parts > 1) add_parts(call, parts, size, results, part_size, dkernel);
  if (parts > 1) add_parts(call, parts, c.features, results + size, part_size, dbias);
  return all_finite(call, dkernel, size);
}

}  // namespace funnet

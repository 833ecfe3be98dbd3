// Max and sum pools, with vectors across the channels. An average is a sum that XLA divides.
#include <cmath>

#include "functions.h"
#include "window.h"

namespace funnet {
namespace {

// Calls `f(tap, pixel)` for each tap of one stop that lies on the image.
template <class F>
FUNNET_INLINE inline void for_taps(const Window& window, Index row, Index column, F f) {
  const auto& [down, across] = window;
  Range rows = down.taps(row), columns = across.taps(column);
  for (Index i = rows.start; i < rows.stop; ++i) {
    for (Index j = columns.start; j < columns.stop; ++j) {
      f(int(i * across.size + j), (down.start(row) + i) * across.input + across.start(column) + j);
    }
  }
}

// Calls `f(row, column, channel, lanes, at)` for each vector of these rows of an output, which is at `at`.
// One pixel is `step` after another.
template <class F>
FUNNET_INLINE inline void for_outputs(const Window& window, Range rows, Index channels, Index step, F f) {
  Index width = window.across.output();
  for (Index row = rows.start; row < rows.stop; ++row) {
    for (Index column = 0; column < width; ++column) {
      for_vectors(channels, [&](Index channel, Index lanes) FUNNET_INLINE {
        f(row, column, channel, lanes, (row * width + column) * step + channel);
      });
    }
  }
}

struct Pool {
  const Window window;
  const Index height = window.down.input, width = window.across.input;
  const Index rows = window.down.output(), columns = window.across.output();
  Index batch = kAny, channels = kAny;

  explicit Pool(Call& call) : window(window_of(call)) {
    require(window.down.dilation == 1 && window.across.dilation == 1, "a pool has no dilation");
  }

  // Calls `f(input, output, own)` with the offsets of each image, and a part of `count` things to do there.
  template <class F>
  void for_images(Call& call, Index count, F f) const {
    Index parts =
        std::clamp<Index>(divide_up(call.threads(), std::max<Index>(batch, 1)), 1, std::max<Index>(count, 1));
    Index cost = (rows * columns + height * width) * channels * 2 * kCostOfMemory;
    call.share(batch * parts, cost / parts, [&](Range own) {
      for (Index at = own.start; at < own.stop; ++at) {
        Index n = at / parts;
        f(n * height * width * channels, n * rows * columns * channels, part_of(count, at % parts, parts));
      }
    });
  }
};

// Adds each element of dy to its window's winner or, with no winners, to the whole window.
void send_back(Call& call, Pool& pool, const std::int8_t* winners) {
  const float* dy = call.input(pool.batch, pool.rows, pool.columns, pool.channels);
  float* dx = call.output(pool.batch, pool.height, pool.width, pool.channels);
  // Windows overlap, so threads that share an image share its channels.
  pool.for_images(call, divide_up(pool.channels, 16), [&](Index input, Index output, Range own) {
    const Window window = pool.window;
    const Index channels = pool.channels, count = std::min(16 * own.stop, channels) - 16 * own.start;
    input += 16 * own.start, output += 16 * own.start;
    for (Index pixel = 0; pixel < pool.height * pool.width; ++pixel) {
      for_vectors(count,
                  [&](Index j, Index lanes) { store(dx + input + pixel * channels + j, Vector{}, lanes); });
    }
    auto send = [&](Index row, Index column, Index channel, Index lanes, Index at) FUNNET_INLINE {
      Vector given = load(dy + output + at, lanes);
      Integers winner = winners ? load(winners + output + at, lanes) : Integers{};
      for_taps(window, row, column, [&](int tap, Index pixel) FUNNET_INLINE {
        Vector share = !winners ? given : winner == tap ? given : Vector{};
        add_to(dx + input + pixel * channels + channel, share, lanes);
      });
    };
    for_outputs(window, {0, pool.rows}, count, channels, send);
  });
}

}  // namespace

void max_pool_rows(const Window& given, Range rows, Index channels, Index step, bool is_rectified,
                   const float* image, float* y, std::int8_t* winners) {
  const Window window = given;  // The compiler must assume that a store of bytes changes the original.
  auto pool = [&](Index row, Index column, Index channel, Index lanes, Index at) FUNNET_INLINE {
    Vector best = splat(-INFINITY);
    Integers winner{};
    for_taps(window, row, column, [&](int tap, Index pixel) FUNNET_INLINE {
      Vector value = load(image + pixel * channels + channel, lanes);
      winner = best >= value || best != best ? winner : tap + Integers{};
      best = best >= value || best != best ? best : value;
    });
    store(y + at, is_rectified ? relu(best) : best, lanes);
    store(winners + at, !is_rectified ? winner : best > 0 ? winner : Integers{} - 1, lanes);
  };
  for_outputs(window, rows, channels, step, pool);
}

FUNNET_KERNEL(max_pool) {
  Pool pool(call);
  require(pool.window.area() <= 127, "a max pool's window must have at most 127 taps");
  const float* x = call.input(pool.batch, pool.height, pool.width, pool.channels);
  float* y = call.output(pool.batch, pool.rows, pool.columns, pool.channels);
  auto* winners = call.output<std::int8_t>(pool.batch, pool.rows, pool.columns, pool.channels);
  pool.for_images(call, pool.rows, [&](Index input, Index output, Range rows) {
    max_pool_rows(pool.window, rows, pool.channels, pool.channels, false, x + input, y + output,
                  winners + output);
  });
}

FUNNET_KERNEL(max_pool_gradient) {
  Pool pool(call);
  send_back(call, pool, call.input<std::int8_t>(pool.batch, pool.rows, pool.columns, pool.channels));
}

FUNNET_KERNEL(sum_pool) {
  Pool pool(call);
  const float* x = call.input(pool.batch, pool.height, pool.width, pool.channels);
  float* y = call.output(pool.batch, pool.rows, pool.columns, pool.channels);
  pool.for_images(call, pool.rows, [&](Index input, Index output, Range rows) {
    auto add_up = [&](Index row, Index column, Index channel, Index lanes, Index at) FUNNET_INLINE {
      Vector sum{};
      for_taps(pool.window, row, column, [&](int, Index pixel) FUNNET_INLINE {
        sum += load(x + input + pixel * pool.channels + channel, lanes);
      });
      store(y + output + at, sum, lanes);
    };
    for_outputs(pool.window, rows, pool.channels, pool.channels, add_up);
  });
}

FUNNET_KERNEL(sum_pool_gradient) {
  Pool pool(call);
  send_back(call, pool, nullptr);
}

}  // namespace funnet

// A window that slides over images of shape (height, width, channels). A sequence is an image of width 1.
#pragma once

#include "call.h"
#include "simd.h"

namespace funnet {

// The window along one axis.
struct Axis {
  Index input, size, stride, dilation = 1, before = 0, after = 0;

  Index padded() const { return before + input + after; }
  // How much of the padded input this many stops cover.
  Index span(Index stops) const { return (stops - 1) * stride + (size - 1) * dilation + 1; }
  Index output() const { return (padded() - span(1)) / stride + 1; }
  // Where in the input a stop's first tap lies.
  Index start(Index stop) const { return stop * stride - before; }
  // With no dilation, the taps of a stop that lie on the input, and not on its padding.
  Range taps(Index stop) const {
    return {std::max<Index>(0, -start(stop)), std::min(size, input - start(stop))};
  }
};

struct Window {
  Axis down, across;

  Index area() const { return down.size * across.size; }
};

// The window that a call's settings describe.
inline Window window_of(Call& call) {
  auto axis = [&](Index at) {
    Axis own{call.setting("space", at),       call.setting("size", at),
             call.setting("stride", at),      call.setting("dilation", at),
             call.setting("padding", 2 * at), call.setting("padding", 2 * at + 1)};
    require(own.size && own.stride && own.dilation, "a window's size, stride and dilation must be positive");
    require(own.span(1) <= own.padded(), "the window must fit the padded input");
    return own;
  };
  Window window{axis(0), axis(1)};
  product_of({window.down.padded(), window.across.padded()});
  return window;
}

// Writes these rows of one image's max pool, with the number of the tap that won each element. The first of
// equal values wins, and NaN beats any number. With `is_rectified`, ReLU follows, and what it cuts off has
// the winner -1. In y and the winners, one pixel is `step` after another.
void max_pool_rows(const Window& window, Range rows, Index channels, Index step, bool is_rectified,
                   const float* image, float* y, std::int8_t* winners);

}  // namespace funnet

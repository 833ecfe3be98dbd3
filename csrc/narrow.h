// A convolution with so few features that they fit one vector.
//
// Its tiles would load a number of x for every multiplication, and loading is the slower of the two. So the
// taps across the window go side by side, as more columns of the product: each pixel of a padded row is
// multiplied by all of them at once, and the results belong to neighbouring pixels of y.
//
// For that, y and dy are kept with a `gap` before each row, which makes a row as long as a padded one.
// Pixel q of the padded rows then meets pixels q to q + gap, through the taps across in reverse order.
#pragma once

#include "convolution.h"
#include "functions.h"

namespace funnet {

class Narrow {
 public:
  // The gaps are wasted work, so they must be a small part of a row.
  static bool suits(const Convolution& c) {
    const Axis& across = c.window.across;
    return !c.is_depthwise && c.features <= kLanes && across.stride == 1 && across.dilation == 1 &&
           across.size > 1 && c.columns >= 3 * (across.size - 1);
  }

  explicit Narrow(const Convolution& c)
      : c(c),
        gap(c.window.across.size - 1),
        length(c.columns + gap),
        width((gap + 1) * c.features),
        pixels(nested(c.row_starts, evenly(length, c.channels))),
        terms(nested(evenly(c.window.down.size, c.window.down.dilation * c.row_step), evenly(c.channels, 1))),
        y_pixels(evenly(pixels.size(), c.features)),
        kernel_rows(evenly(terms.size(), width)),
        gapped((pixels.size() + gap) * c.features + kLanes),
        wide(terms.size() * width + kLanes) {
    gapped.clear();
    wide.clear();
  }

  void take_kernel(const float* kernel) {
    for_taps(
        [&](Index usual, Index own) { store(wide + own, load(kernel + usual, c.features), c.features); });
  }

  void convolve(Block block, const float* padded, const float* bias, float* y, Upcoming* upcoming) {
    multiply(rows_in(block) * length, terms.size(), width, {padded, pixels.data(), terms.data()},
             {wide, width}, {gapped, y_pixels.data(), true}, upcoming);
    Vector biases = load(bias, c.features);
    for_pixels(block, [&](Index pixel, float* own) {
      store(y + pixel * c.features, load(own) + biases, c.features);
    });
    gapped.clear();
  }

  // An infinite x times a gap's zero would be a false NaN. So unless all is finite, this adds nothing.
  bool add_kernel_gradient(Block block, const float* padded, Right dy, float* dkernel, Upcoming* upcoming) {
    for_pixels(block,
               [&](Index pixel, float* own) { store(own, load(dy.data + pixel * dy.row_step), c.features); });
    multiply(terms.size(), rows_in(block) * length, width, {padded, terms.data(), pixels.data()},
             {gapped, c.features}, {wide, kernel_rows.data()}, upcoming);
    if (!all_finite(wide, terms.size() * width)) return false;
    for_taps([&](Index usual, Index own) { add_to(dkernel + usual, load(wide + own), c.features); });
    return true;
  }

 private:
  static Index rows_in(Block block) { return block.images.size() * block.rows.size(); }

  // Calls `f(usual, own)` with where each tap's features start in a kernel, and in `wide`.
  template <class F>
  void for_taps(F f) const {
    Index usual = 0;
    for (Index down = 0; down < c.window.down.size; ++down) {
      for (Index across = gap; across >= 0; --across) {
        for (Index channel = 0; channel < c.channels; ++channel, usual += c.features) {
          f(usual, (down * c.channels + channel) * width + across * c.features);
        }
      }
    }
  }

  // Calls `f(pixel, own)` with the number of each pixel of a block's output, and its place in `gapped`.
  template <class F>
  void for_pixels(Block block, F f) const {
    for (Index row = 0; row < rows_in(block); ++row) {
      for (Index at = 0; at < c.columns; ++at) {
        f(row * c.columns + at, gapped + (row * length + gap + at) * c.features);
      }
    }
  }

  const Convolution& c;
  const Index gap, length;  // In pixels. The length is a row's, with its gap.
  const Index width;        // The features of all the taps across.
  const Offsets pixels, terms, y_pixels, kernel_rows;
  Scratch<float> gapped, wide;  // y or dy, and the kernel or its gradient as (terms, width).
};

}  // namespace funnet

// What a convolution and its gradients share.
//
// A convolution is `patches @ kernel`, but the patches are never built. Element (pixel, tap) of them is at
// the pixel's offset plus the tap's in a padded image, which is just how `multiply` reads its left factor.
// Images are padded a block at a time, in scratch that stays in the cache.
//
// ReLU and a max pool whose windows tile the output may be fused with it. Then `y` and `dy` have the pool's
// shape, and come with the winners. ReLU alone is a pool of one pixel.
#pragma once

#include "multiply.h"
#include "scratch.h"
#include "window.h"

namespace funnet {

// Several whole images, or some rows of one image's output.
struct Block {
  Range images, rows;
};

struct Convolution {
  const Window window;
  const Index height, width;                // Of the input.
  const Index rows, columns;                // Of the output, before any pool.
  const Index pool_height, pool_width;      // Both are 1 with no pool.
  const Index pooled_rows, pooled_columns;  // Of y.
  const bool is_rectified, is_fused;
  const bool is_depthwise;  // Whether each feature sees the channel with its number, and no other.
  Index batch = kAny, channels = kAny, features = kAny;

  // The rest is set by `plan`, once the arrays have given those three sizes.
  Index images_a_block = 0, rows_a_block = 0, bands = 0, blocks = 0;
  Index row_step = 0, image_step = 0;  // In the padded images.
  Offsets row_starts;                  // Where the first patch of each row of a block lies in them.
  Offsets pixels, taps;  // A "tap" is one channel of one place in the window, or all if depthwise.
  Offsets runs;          // Taps that are next to each other in memory form a run.
  Index run_length = 0;

  explicit Convolution(Call& call);
  // The blocks are made smaller if there would be fewer than `least`. For a sum over blocks, that is a
  // constant.
  void plan(Index least = 1);

  // The kernel's size along its axis of channels, and the number of its rows as a matrix.
  Index channels_seen() const { return is_depthwise ? 1 : channels; }
  Index patch_size() const { return window.area() * channels_seen(); }
  const float* kernel_of(Call& call);
  Index cost_of_block() const { return pixels.size() * (patch_size() + kCostOfMemory) * features; }
  Block block(Index at) const;
  Index pixels_in(Block block) const { return block.images.size() * block.rows.size() * columns; }
  Range pooled_rows_in(Block block) const {
    return {block.rows.start / pool_height, block.rows.stop / pool_height};
  }
  // Where a row of y starts.
  Index y_offset(Index image, Index row) const {
    return (image * pooled_rows + row) * pooled_columns * features;
  }

  // What the block with this number has of x, and of y. There is nothing after the last block.
  Span in_x(Index at, const float* x) const;
  Span in_y(Index at, const float* y) const;

  // Copies what a block sees of x, with its padding. There is room for one more vector to be read.
  Index padded_size() const {
    return (images_a_block - 1) * image_step + window.down.span(rows_a_block) * row_step + kLanes;
  }
  void pad(Block block, const float* x, float* padded) const;

  // Applies whatever is fused to some features of a block's own output, and writes y and the winners there.
  void pool(Block block, Range own, const float* unpooled, float* y, std::int8_t* winners) const;
};

// Parts of dx: several whole images, or some rows of one. A task adds up all that lands on its own, in an
// order that does not depend on how large that is.
struct InputBands {
  Index each, count;  // For each block of images, and in all.

  // There are at least `least`, if the rows allow that.
  InputBands(const Convolution& conv, Index least);
  Block band(const Convolution& conv, Index at) const;
};

// The gradient of y, with the winners if anything was fused.
struct Upstream {
  const float* dy;
  const std::int8_t* winners;
};

// The gradient of a block's own output, before any pool. Each pixel's row is a whole number of vectors.
const float* unpooled(const Convolution& conv, Block block, Upstream upstream, float* room);

// The three products of a depthwise convolution on one block, with vectors across the channels.
void convolve_depthwise(const Convolution& conv, Block block, const float* padded, const float* kernel,
                        const float* bias, float* y);
void add_depthwise_input_gradient(const Convolution& conv, Block block, const float* dy, const float* kernel,
                                  float* padded_dx);
void add_depthwise_kernel_gradient(const Convolution& conv, Block block, const float* padded, const float* dy,
                                   float* dkernel);

// A 3×3 convolution with fewer multiplications. Each is false if the direct way must do the work.
bool suits_winograd(const Convolution& conv);
bool convolve_by_winograd(Call& call, Convolution& conv, const float* x, const float* kernel,
                          const float* bias, float* y, std::int8_t* winners);
bool input_gradient_by_winograd(Call& call, Convolution& conv, const float* kernel, Upstream upstream,
                                float* dx);
bool weight_gradients_by_winograd(Call& call, const Convolution& conv, const float* x, Upstream upstream,
                                  float* dkernel, float* dbias);

// Behind a pool, most of the convolution's own dy is zero, and these two visit the winners only. In both,
// the kernel or its gradient is transposed, to (features, patch).
bool suits_winners(const Convolution& conv);
void add_input_gradient_of_winners(const Convolution& conv, Block block, Upstream upstream,
                                   const float* kernel, float* padded_dx);
void add_weight_gradients_of_winners(const Convolution& conv, Block block, Upstream upstream,
                                     const float* padded_x, Range features, float* dkernel, float* dbias);

}  // namespace funnet

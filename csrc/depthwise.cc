// A depthwise convolution has no sum over channels, so each tap only scales what it sees. A block's pixels go
// a few at a time, which share the tap's weights and do not wait for each other's sums.
#include "convolution.h"

namespace funnet {
namespace {

constexpr Index kPixels = 4;

// Calls `f(first, count, channel, lanes)` for each vector of channels of each few pixels.
template <class F>
FUNNET_INLINE inline void for_pixels(const Convolution& c, Block block, F f) {
  Index first = 0, stop = c.pixels_in(block);
  auto some = [&](auto count) FUNNET_INLINE {
    for_vectors(c.channels, [&](Index j, Index lanes) FUNNET_INLINE { f(first, count, j, lanes); });
  };
  for (; first + kPixels <= stop; first += kPixels) some(std::integral_constant<Index, kPixels>());
  for (; first < stop; ++first) some(std::integral_constant<Index, 1>());
}

}  // namespace

void convolve_depthwise(const Convolution& c, Block block, const float* padded, const float* kernel,
                        const float* bias, float* y) {
  for_pixels(c, block, [&](Index first, auto count, Index j, Index lanes) FUNNET_INLINE {
    Vector sums[kPixels] = {};
    const float* weights = kernel + j;
    for (Index tap : c.taps) {
      Vector weight = load(std::exchange(weights, weights + c.channels), lanes);
      for (Index i = 0; i < count; ++i) sums[i] += weight * load(padded + c.pixels[first + i] + tap + j);
    }
    for (Index i = 0; i < count; ++i)
      store(y + (first + i) * c.channels + j, sums[i] + load(bias + j, lanes), lanes);
  });
}

// One pixel follows another here, so that the order of a sum does not depend on where the block starts.
void add_depthwise_input_gradient(const Convolution& c, Block block, const float* dy, const float* kernel,
                                  float* padded_dx) {
  const Index channels = c.channels, step = round_up(channels, kLanes);
  for (Index i = 0; i < c.pixels_in(block); ++i) {
    const float* weights = kernel;
    for (Index tap : c.taps) {
      float* to = padded_dx + c.pixels[i] + tap;
      for_vectors(channels, [&](Index j, Index n) {
        add_to(to + j, load(dy + i * step + j) * load(weights + j, n), n);
      });
      weights += channels;
    }
  }
}

void add_depthwise_kernel_gradient(const Convolution& c, Block block, const float* padded, const float* dy,
                                   float* dkernel) {
  const Index step = round_up(c.channels, kLanes);
  for_pixels(c, block, [&](Index first, auto count, Index j, Index lanes) FUNNET_INLINE {
    Vector given[kPixels];
    for (Index i = 0; i < count; ++i) given[i] = load(dy + (first + i) * step + j);
    float* sums = dkernel + j;
    for (Index tap : c.taps) {
      Vector sum{};
      for (Index i = 0; i < count; ++i) sum += given[i] * load(padded + c.pixels[first + i] + tap + j);
      add_to(std::exchange(sums, sums + c.channels), sum, lanes);
    }
  });
}

}  // namespace funnet

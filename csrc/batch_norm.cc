// Batch norm on (rows, channels), with ReLU if that follows it.
#include <numeric>

#include "call.h"
#include "functions.h"
#include "scratch.h"

namespace funnet {
namespace {

// A few channels would not fill a vector, so several rows are taken as one line. Whatever belongs to the
// channels is repeated along a line. Lines are summed in chunks, which the shapes alone decide.
struct Lines {
  Index rows, channels, rows_a_line, length, chunks;

  Lines(Index rows, Index channels) : rows(rows), channels(channels) {
    rows_a_line = channels >= 256 ? 1 : 64 / std::gcd(channels, Index(64));
    length = rows_a_line * channels;
    chunks = std::clamp<Index>(std::min(rows * channels / 16384, rows / rows_a_line / 16), 1, 256);
  }

  Range rows_of(Index chunk) const { return part_of(rows, chunk, chunks, rows_a_line); }

  // Calls `f(chunk)` for each chunk, in parallel.
  template <class F>
  void for_chunks(Call& call, F f) const {
    call.share(chunks, rows * channels / chunks * kCostOfMemory, [&](Range own) {
      for (Index chunk = own.start; chunk < own.stop; ++chunk) f(chunk);
    });
  }

  // Calls `f(at, in_line, lanes)` for each vector of a chunk.
  template <class F>
  FUNNET_INLINE void for_chunk(Index chunk, F f) const {
    Range own = rows_of(chunk);
    for (Index line = own.start * channels, stop = own.stop * channels; line < stop; line += length) {
      for_vectors(std::min(length, stop - line), [&](Index j, Index n) FUNNET_INLINE { f(line + j, j, n); });
    }
  }
};

// A number for each place in a line.
struct Line : Scratch<float> {
  explicit Line(const Lines& lines) : Scratch(round_up(lines.length, kLanes)) { clear(); }

  Line(const Lines& lines, const float* by_channel) : Line(lines) {
    for (Index at = 0; at < lines.length; at += lines.channels) {
      std::copy_n(by_channel, lines.channels, *this + at);
    }
  }

  Vector at(Index place) const { return load(*this + place); }

  void sum_by_channel(const Lines& lines, float* sums) const {
    std::fill_n(sums, lines.channels, 0.f);
    for (Index at = 0; at < lines.length; at += lines.channels) {
      for (Index c = 0; c < lines.channels; ++c) sums[c] += (*this)[at + c];
    }
  }
};

// Each channel's total of `term(chunk, channel)`, over `divisor`.
template <class F>
void total(const Lines& lines, double divisor, float* result, F term) {
  std::vector<double> sums(lines.channels);
  for (Index chunk = 0; chunk < lines.chunks; ++chunk) {
    double count = lines.rows_of(chunk).size();
    for (Index c = 0; c < lines.channels; ++c) sums[c] += term(chunk * lines.channels + c, c, count);
  }
  for (Index c = 0; c < lines.channels; ++c) result[c] = sums[c] / divisor;
}

// The statistics and weights, in the order in which both kernels take them. `inverse` is 1 / deviation.
struct Norm {
  Line mean, inverse, scale, bias;
  bool is_rectified;

  Norm(Call& call, const Lines& lines)
      : mean(lines, call.input(lines.channels)),
        inverse(lines, call.input(lines.channels)),
        scale(lines, call.input(lines.channels)),
        bias(lines, call.input(lines.channels)),
        is_rectified(call.setting("relu")) {}

  Vector x_hat(Vector x, Index j) const { return (x - mean.at(j)) * inverse.at(j); }
  Vector y(Vector x_hat, Index j) const { return x_hat * scale.at(j) + bias.at(j); }
  Vector before_relu(Vector dy, Vector x_hat, Index j) const {
    return !is_rectified ? dy : y(x_hat, j) > 0 ? dy : Vector{};
  }
};

}  // namespace

// Each channel's mean and variance. A chunk's squares are taken about its own mean while it is in the cache,
// so x is read from memory once, and values far from zero lose no digits.
FUNNET_KERNEL(moments) {
  Index rows = kAny, channels = kAny;
  const float* x = call.input(rows, channels);
  float* mean = call.output(channels);
  float* variance = call.output(channels);
  const Lines lines(rows, channels);
  Scratch means(lines.chunks * channels), squares(lines.chunks * channels);
  lines.for_chunks(call, [&](Index chunk) {
    float* own_mean = means + chunk * channels;
    Line sums(lines);
    lines.for_chunk(chunk, [&](Index at, Index j, Index n) { add_to(sums + j, load(x + at, n), n); });
    sums.sum_by_channel(lines, own_mean);
    float count = lines.rows_of(chunk).size();
    for (Index c = 0; c < channels; ++c) own_mean[c] /= count;
    Line center(lines, own_mean);
    sums.clear();
    lines.for_chunk(chunk, [&](Index at, Index j, Index n) {
      Vector deviation = load(x + at, n) - center.at(j);
      add_to(sums + j, deviation * deviation, n);
    });
    sums.sum_by_channel(lines, squares + chunk * channels);
  });
  total(lines, rows, mean, [&](Index at, Index, double count) { return count * means[at]; });
  total(lines, rows, variance, [&](Index at, Index c, double count) {
    double shift = means[at] - mean[c];
    return squares[at] + count * shift * shift;
  });
}

FUNNET_KERNEL(batch_norm) {
  Index rows = kAny, channels = kAny;
  const float* x = call.input(rows, channels);
  const Lines lines(rows, channels);
  const Norm norm(call, lines);
  float* y = call.output(rows, channels);
  lines.for_chunks(call, [&](Index chunk) {
    lines.for_chunk(chunk, [&](Index at, Index j, Index n) {
      Vector value = norm.y(norm.x_hat(load(x + at, n), j), j);
      store(y + at, norm.is_rectified ? relu(value) : value, n);
    });
  });
}

// dx = scale * (dy - dbias / rows - x_hat * dscale / rows) * inverse. Unless the statistics were measured
// on this batch, they are constants, and the two means drop out.
FUNNET_KERNEL(batch_norm_gradients) {
  Index rows = kAny, channels = kAny;
  const float* x = call.input(rows, channels);
  const Lines lines(rows, channels);
  const Norm norm(call, lines);
  const Line scale(lines, call.input(channels));  // A rule may give backward other weights than forward had.
  const float* dy = call.input(rows, channels);
  const bool is_measured = call.setting("measured");
  const float share = is_measured ? *call.input() : 0;  // It is 1 / n, where n leaves out any padding.
  float* dx = call.output(rows, channels);
  float* dscale = call.output(channels);
  float* dbias = call.output(channels);

  Scratch dscales(lines.chunks * channels), dbiases(lines.chunks * channels);
  lines.for_chunks(call, [&](Index chunk) {
    Line scale_sums(lines), bias_sums(lines);
    lines.for_chunk(chunk, [&](Index at, Index j, Index n) FUNNET_INLINE {
      Vector x_hat = norm.x_hat(load(x + at, n), j), g = norm.before_relu(load(dy + at, n), x_hat, j);
      add_to(scale_sums + j, g * x_hat, n);
      add_to(bias_sums + j, g, n);
    });
    scale_sums.sum_by_channel(lines, dscales + chunk * channels);
    bias_sums.sum_by_channel(lines, dbiases + chunk * channels);
  });
  total(lines, 1, dscale, [&](Index at, Index, double) { return dscales[at]; });
  total(lines, 1, dbias, [&](Index at, Index, double) { return dbiases[at]; });

  const Line scale_total(lines, dscale), bias_total(lines, dbias);
  lines.for_chunks(call, [&](Index chunk) {
    lines.for_chunk(chunk, [&](Index at, Index j, Index n) FUNNET_INLINE {
      Vector x_hat = norm.x_hat(load(x + at, n), j), g = norm.before_relu(load(dy + at, n), x_hat, j);
      if (is_measured) g -= share * (bias_total.at(j) + x_hat * scale_total.at(j));
      store(dx + at, g * (scale.at(j) * norm.inverse.at(j)), n);
    });
  });
}

}  // namespace funnet

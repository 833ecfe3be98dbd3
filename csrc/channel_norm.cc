// Batch norm and group norm on (rows, channels), with the ReLU or SiLU that follows, as in
// layers/channels.py.
//
// The rows come in equal sets, and each set has its own statistics for each channel. Batch norm has one set.
// Group norm has one for each example, and its caller combines the channels of a group.
#include <numeric>
#include <optional>

#include "call.h"
#include "functions.h"
#include "scratch.h"

namespace funnet {
namespace {

// A few channels would not fill a vector, so several rows are taken as one line. Whatever belongs to the
// channels is repeated along a line. A set's lines are summed in chunks, which the shapes alone decide.
struct Lines {
  Index sets, rows, channels, rows_a_line, length, chunks;

  Lines(Index sets, Index all_rows, Index channels)
      : sets(sets), rows(sets ? all_rows / sets : 0), channels(channels) {
    require(sets * rows == all_rows, "the sets of statistics must divide the rows");
    rows_a_line = channels >= 256 ? 1 : std::clamp<Index>(rows, 1, 64 / std::gcd(channels, Index(64)));
    length = rows_a_line * channels;
    chunks = std::clamp<Index>(std::min(rows * channels / 12288, rows / rows_a_line / 16), 1, 256);
  }

  // Chunks are numbered through all the sets.
  Range rows_of(Index chunk) const { return part_of(rows, chunk % chunks, chunks, rows_a_line); }

  // Calls `f(set, chunks)` for some chunks of one set at a time, in parallel.
  template <class F>
  void for_sets(Call& call, F f) const {
    call.share(sets * chunks, rows * channels / chunks * kCostOfMemory, [&](Range own) {
      for (Index at = own.start, stop; at < own.stop; at = stop) {
        stop = std::min(own.stop, (at / chunks + 1) * chunks);
        f(at / chunks, Range{at, stop});
      }
    });
  }

  // Calls `f(at, in_line, lanes)` for each vector of a chunk.
  template <class F>
  FUNNET_INLINE void for_chunk(Index chunk, F f) const {
    Range own = rows_of(chunk);
    Index line = (chunk / chunks * rows + own.start) * channels, stop = line + own.size() * channels;
    for (; line < stop; line += length) {
      for_vectors(std::min(length, stop - line), [&](Index j, Index n) FUNNET_INLINE { f(line + j, j, n); });
    }
  }

  // For each set and channel, the total of `term(in_chunks, in_sets, count)` over the chunks, over `divisor`.
  template <class F>
  void total(double divisor, float* result, F term) const {
    Scratch<double> sums(channels);
    for (Index set = 0, own = 0; set < sets; ++set, own += channels) {
      sums.clear();
      for (Index chunk = set * chunks; chunk < (set + 1) * chunks; ++chunk) {
        double count = rows_of(chunk).size();
        for (Index c = 0; c < channels; ++c) sums[c] += term(chunk * channels + c, own + c, count);
      }
      for (Index c = 0; c < channels; ++c) result[own + c] = sums[c] / divisor;
    }
  }
};

// A number for each place in a line.
struct Line : Scratch<float> {
  explicit Line(const Lines& lines) : Scratch(round_up(lines.length, kLanes)) { clear(); }

  Line(const Lines& lines, const float* by_channel, Index set = 0) : Line(lines) {
    for (Index at = 0; at < lines.length; at += lines.channels) {
      std::copy_n(by_channel + set * lines.channels, lines.channels, *this + at);
    }
  }

  Vector at(Index place) const { return load(*this + place); }

  // Writes each channel's sum, and starts again from zero.
  void take_sums(const Lines& lines, float* sums) {
    std::fill_n(sums, lines.channels, 0.f);
    for (Index at = 0; at < lines.length; at += lines.channels) {
      for (Index c = 0; c < lines.channels; ++c) sums[c] += (*this)[at + c];
    }
    clear();
  }
};

enum Activation { kNone, kRelu, kSilu };

// The first inputs of each kernel but `moments`. `inverse` is 1 / deviation.
struct Norm {
  Index rows = kAny, channels = kAny, sets = kAny;
  const float *x, *mean, *inverse, *scale, *bias;
  const Index activation;
  const Lines lines;

  explicit Norm(Call& call)
      : x(call.input(rows, channels)),
        mean(call.input(sets, channels)),
        inverse(call.input(sets, channels)),
        scale(call.input(channels)),
        bias(call.input(channels)),
        activation(call.setting("activation")),
        lines(sets, rows, channels) {}
};

// One set's statistics and the weights, along a line.
struct Normalizer {
  const Line mean, inverse, scale, bias;
  const Index activation;

  Normalizer(const Norm& norm, Index set)
      : mean(norm.lines, norm.mean, set),
        inverse(norm.lines, norm.inverse, set),
        scale(norm.lines, norm.scale),
        bias(norm.lines, norm.bias),
        activation(norm.activation) {}

  FUNNET_INLINE Vector x_hat(Vector x, Index j) const { return (x - mean.at(j)) * inverse.at(j); }

  FUNNET_INLINE Vector output(Vector x_hat, Index j) const {
    Vector y = x_hat * scale.at(j) + bias.at(j);
    return activation == kRelu ? relu(y) : activation == kSilu ? y * over_one_plus(exp(-y)) : y;
  }

  FUNNET_INLINE Vector before_activation(Vector dy, Vector x_hat, Index j) const {
    if (activation == kNone) return dy;
    Vector y = x_hat * scale.at(j) + bias.at(j);
    if (activation == kRelu) return y > 0 ? dy : Vector{};
    Vector gate = over_one_plus(exp(-y));
    return dy * gate * (1 + clip(y, -100, 100) * (1 - gate));
  }
};

}  // namespace

// Each channel's mean and variance. A chunk's squares are taken about its own mean while it is in the cache,
// so x is read from memory once, and values far from zero lose no digits.
FUNNET_KERNEL(moments) {
  Index rows = kAny, channels = kAny, sets = kAny;
  const float* x = call.input(rows, channels);
  float* mean = call.output(sets, channels);
  float* variance = call.output(sets, channels);
  const Lines lines(sets, rows, channels);
  Scratch means(sets * lines.chunks * channels), squares(sets * lines.chunks * channels);
  lines.for_sets(call, [&](Index, Range chunks) {
    Line sums(lines);
    for (Index chunk = chunks.start; chunk < chunks.stop; ++chunk) {
      lines.for_chunk(chunk, [&](Index at, Index j, Index n) { add_to(sums + j, load(x + at, n), n); });
      sums.take_sums(lines, means + chunk * channels);
      float count = lines.rows_of(chunk).size();
      for (Index c = 0; c < channels; ++c) means[chunk * channels + c] /= count;
      Line center(lines, means, chunk);
      lines.for_chunk(chunk, [&](Index at, Index j, Index n) {
        Vector deviation = load(x + at, n) - center.at(j);
        add_to(sums + j, deviation * deviation, n);
      });
      sums.take_sums(lines, squares + chunk * channels);
    }
  });
  lines.total(lines.rows, mean, [&](Index at, Index, double count) { return count * means[at]; });
  lines.total(lines.rows, variance, [&](Index at, Index own, double count) {
    double shift = means[at] - mean[own];
    return squares[at] + count * shift * shift;
  });
}

FUNNET_KERNEL(channel_norm) {
  const Norm norm(call);
  float* y = call.output(norm.rows, norm.channels);
  norm.lines.for_sets(call, [&](Index set, Range chunks) {
    const Normalizer own(norm, set);
    for (Index chunk = chunks.start; chunk < chunks.stop; ++chunk) {
      norm.lines.for_chunk(chunk, [&](Index at, Index j, Index n) FUNNET_INLINE {
        store(y + at, own.output(own.x_hat(load(norm.x + at, n), j), j), n);
      });
    }
  });
}

// Each set's sums of g * x_hat and of g, where g is the gradient before the activation.
FUNNET_KERNEL(channel_norm_sums) {
  const Norm norm(call);
  const Lines& lines = norm.lines;
  const float* dy = call.input(norm.rows, norm.channels);
  float* dscale = call.output(norm.sets, norm.channels);
  float* dbias = call.output(norm.sets, norm.channels);
  Scratch dscales(norm.sets * lines.chunks * norm.channels),
      dbiases(norm.sets * lines.chunks * norm.channels);
  lines.for_sets(call, [&](Index set, Range chunks) {
    const Normalizer own(norm, set);
    Line scale_sums(lines), bias_sums(lines);
    for (Index chunk = chunks.start; chunk < chunks.stop; ++chunk) {
      lines.for_chunk(chunk, [&](Index at, Index j, Index n) FUNNET_INLINE {
        Vector x_hat = own.x_hat(load(norm.x + at, n), j),
               g = own.before_activation(load(dy + at, n), x_hat, j);
        add_to(scale_sums + j, g * x_hat, n);
        add_to(bias_sums + j, g, n);
      });
      scale_sums.take_sums(lines, dscales + chunk * norm.channels);
      bias_sums.take_sums(lines, dbiases + chunk * norm.channels);
    }
  });
  lines.total(1, dscale, [&](Index at, Index, double) { return dscales[at]; });
  lines.total(1, dbias, [&](Index at, Index, double) { return dbiases[at]; });
}

// dx = (g * scale - shift - x_hat * slope) * inverse. Unless the statistics were "measured" on x, they are
// constants, and there is no shift or slope.
FUNNET_KERNEL(channel_norm_input_gradient) {
  const Norm norm(call);
  const float* dy = call.input(norm.rows, norm.channels);
  const float* scales =
      call.input(norm.channels);  // A rule may give backward other weights than forward had.
  const bool is_measured = call.setting("measured");
  const float* shifts = is_measured ? call.input(norm.sets, norm.channels) : norm.mean;
  const float* slopes = is_measured ? call.input(norm.sets, norm.channels) : norm.mean;
  float* dx = call.output(norm.rows, norm.channels);
  norm.lines.for_sets(call, [&](Index set, Range chunks) {
    const Normalizer own(norm, set);
    const Line scale(norm.lines, scales), shift(norm.lines, shifts, set), slope(norm.lines, slopes, set);
    for (Index chunk = chunks.start; chunk < chunks.stop; ++chunk) {
      norm.lines.for_chunk(chunk, [&](Index at, Index j, Index n) FUNNET_INLINE {
        Vector x_hat = own.x_hat(load(norm.x + at, n), j);
        Vector g = own.before_activation(load(dy + at, n), x_hat, j) * scale.at(j);
        store(dx + at, (is_measured ? g - (shift.at(j) + x_hat * slope.at(j)) : g) * own.inverse.at(j), n);
      });
    }
  });
}

}  // namespace funnet

// A convolution's gradients behind a max pool, from the winners alone.
//
// Of the four outputs in a 2 x 2 window at most one has a gradient, and after ReLU often none. Autodiff
// multiplies by all those zeros, because it cannot know of them. Here each winner is one term, a number
// times a row, and vectors run along the patch.
#include <array>

#include "convolution.h"

namespace funnet {
namespace {

struct Term {
  std::int32_t offset;
  float factor;
};

// Adds `factor * rows[offset...]` of every term to `to`.
template <Index kVectors>
void add_terms(const Term* terms, Index count, const float* rows, float* to, Index last_lanes) {
  Vector sums[kVectors] = {};
  for (const Term* term = terms; term != terms + count; ++term) {
    const float* row = rows + term->offset;
#pragma GCC unroll 12
    for (Index j = 0; j < kVectors; ++j) sums[j] += term->factor * load(row + j * kLanes);
  }
#pragma GCC unroll 12
  for (Index j = 0; j < kVectors; ++j)
    add_to(to + j * kLanes, sums[j], j + 1 < kVectors ? kLanes : last_lanes);
}

template <Index... kAt>
constexpr auto every_width(std::integer_sequence<Index, kAt...>) {
  return std::array{&add_terms<kAt + 1>...};
}
constexpr auto kAddTerms = every_width(std::make_integer_sequence<Index, 12>());

// Cuts the patch into pieces that fit the registers. It calls `f(add, in_patch, in_image)` for each, with the
// function that adds terms of that width, and where the piece starts in a patch and in a padded image.
template <class F>
void for_pieces(const Convolution& c, F f) {
  Index pieces = divide_up(c.run_length, kAddTerms.size() * kLanes);
  for (Index run = 0; run < Index(c.runs.size()); ++run) {
    for (Index at = 0; at < pieces; ++at) {
      Range piece = part_of(c.run_length, at, pieces, kLanes);
      Index whole = (piece.size() - 1) / kLanes, last_lanes = piece.size() - whole * kLanes;
      auto add = [=](const Term* terms, Index count, const float* rows, float* to) {
        if (count) kAddTerms[whole](terms, count, rows, to, last_lanes);
      };
      f(add, run * c.run_length + piece.start, c.runs[run] + piece.start);
    }
  }
}

// Where a block's pools start in its padded images, and how far from there each tap's patch lies.
struct Places {
  Offsets pools, taps;

  Places(const Convolution& c, Block block) {
    Index down = c.window.down.stride * c.row_step, across = c.window.across.stride * c.channels;
    Offsets rows = evenly(c.pooled_rows_in(block).size(), c.pool_height * down);
    pools = nested(nested(evenly(block.images.size(), c.image_step), rows),
                   evenly(c.pooled_columns, c.pool_width * across));
    taps = nested(evenly(c.pool_height, down), evenly(c.pool_width, across));
  }
};

Upstream within(const Convolution& c, Block block, Upstream all) {
  Index offset = c.y_offset(block.images.start, c.pooled_rows_in(block).start);
  return {all.dy + offset, all.winners + offset};
}

// The winning tap, or `area` if there is none.
Index tap_of(std::int8_t winner, Index area) { return std::min<Index>(std::uint8_t(winner), area); }

}  // namespace

bool suits_winners(const Convolution& c) {
  bool offsets_fit = std::max(c.padded_size(), c.patch_size() * c.features) <= INT32_MAX;
  return !c.is_depthwise && c.pool_height * c.pool_width >= 4 && c.run_length >= 24 && offsets_fit;
}

// Each output pixel has a list of the features that it won. Their rows of the kernel go to its patch.
void add_input_gradient_of_winners(const Convolution& c, Block block, Upstream all, const float* kernel,
                                   float* padded_dx) {
  const Places places(c, block);
  const auto [dy, winners] = within(c, block, all);
  const Index pools = places.pools.size(), area = places.taps.size(), features = c.features;
  const Index patch_size = c.patch_size();
  Scratch<Term> terms(pools * (area + 1) * features);
  Scratch<Index> counts(pools * (area + 1));
  counts.clear();
  for (Index feature = 0; feature < features; ++feature) {
    for (Index pool = 0; pool < pools; ++pool) {
      Index at = pool * features + feature, list = pool * (area + 1) + tap_of(winners[at], area);
      terms[list * features + counts[list]++] = {std::int32_t(feature * patch_size), dy[at]};
    }
  }
  for_pieces(c, [&](auto add, Index in_patch, Index in_image) {
    for (Index pool = 0; pool < pools; ++pool) {
      for (Index tap = 0; tap < area; ++tap) {
        Index list = pool * (area + 1) + tap;
        float* patch = padded_dx + places.pools[pool] + places.taps[tap];
        add(terms + list * features, counts[list], kernel + in_patch, patch + in_image);
      }
    }
  });
}

// Each feature has a list of its winners. Their patches go to its row of the kernel's gradient.
void add_weight_gradients_of_winners(const Convolution& c, Block block, Upstream all, const float* padded_x,
                                     Range own_features, float* dkernel, float* dbias) {
  Places places(c, block);
  const Upstream own = within(c, block, all);  // Clang's lambdas cannot capture a structured binding.
  const float* dy = own.dy;
  const std::int8_t* winners = own.winners;
  const Index pools = places.pools.size(), area = places.taps.size(), features = c.features;
  places.taps.push_back(0);
  Scratch<Term> terms(features * pools);
  Scratch<Index> counts(features);
  for (Index feature = own_features.start; feature < own_features.stop; ++feature) {
    Index count = 0;
    for (Index pool = 0; pool < pools; ++pool) {
      // A term is always written, and kept only if it has a winner. A branch here could not be predicted.
      Index at = pool * features + feature, tap = tap_of(winners[at], area);
      terms[feature * pools + count] = {std::int32_t(places.pools[pool] + places.taps[tap]), dy[at]};
      count += tap < area;
    }
    counts[feature] = count;
  }
  for_pieces(c, [&](auto add, Index in_patch, Index in_image) {
    for (Index feature = own_features.start; feature < own_features.stop; ++feature) {
      float* row = dkernel + feature * c.patch_size();
      add(terms + feature * pools, counts[feature], padded_x + in_image, row + in_patch);
    }
  });
  for_vectors(own_features.size(), [&](Index first, Index lanes) {
    Index feature = own_features.start + first;
    Vector sum{};
    for (Index at = feature; at < pools * features; at += features) {
      sum += load(winners + at, lanes) >= 0 ? load(dy + at, lanes) : Vector{};
    }
    add_to(dbias + feature, sum, lanes);
  });
}

}  // namespace funnet

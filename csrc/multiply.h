// The matrix product on one thread, on which the other products are built.
//
// The left factor is read one number at a time, through two tables of offsets. So it can be a matrix, its
// transpose, or the patches of an image, and it is never copied. The right factor is read in vectors.
#pragma once

#include <array>
#include <vector>

#include "call.h"
#include "simd.h"

namespace funnet {

using Offsets = std::vector<Index>;

// 0, step, 2 * step and so on.
Offsets evenly(Index count, Index step);

// Every sum of an outer and an inner offset, with the inner ones changing fastest.
Offsets nested(const Offsets& outer, const Offsets& inner);

// The most vectors across a tile of the result, which is held in registers.
constexpr Index kTileVectors = kRegisters / 8;
constexpr Index kPanel = kTileVectors * kLanes;

// The most terms that are summed in registers, before their sum is added to the result.
constexpr Index kDepth = 256;

// Element (i, k) is `data[rows[i] + columns[k]]`.
struct Left {
  const float* data;
  const Index* rows;
  const Index* columns;
};

// Columns come in panels of `kPanel`. Each row must be readable to the end of its last vector.
struct Right {
  const float* data;
  Index row_step;
  Index panel_step = kPanel;
  bool is_paired = false;  // Whether both factors hold pairs of bfloat16.
};

// Row i starts at `data + rows[i]`. The product is added to it, or else replaces it, with any bias.
struct Result {
  float* data;
  const Index* rows;
  bool is_added_to = false;
  const float* bias = nullptr;
};

// Some floats in a row, or in each of several rows that are `step` apart.
struct Span {
  const float* data = nullptr;
  Index count = 0, rows = 1, step = 0;
};

// Memory that a kernel will read or write next. `multiply` fetches it into the cache as it works, so the
// time for memory is hidden behind the time for arithmetic. It never changes a result.
struct Upcoming {
  std::array<Span, 2> spans;
  Index pace = kLanes / 2;  // Floats for each term of a tile's sums. Memory is not much faster than that.
  Index at = 0, taken = 0;

  // Up to `most` of the next floats to fetch, in one row.
  FUNNET_INLINE Span take(Index most) {
    for (; at < 2; ++at, taken = 0) {
      Span& span = spans[at];
      if (taken == span.count && --span.rows > 0) span.data += span.step, taken = 0;
      Index count = span.rows > 0 ? std::min(most, span.count - taken) : 0;
      if (count > 0) return {span.data + std::exchange(taken, taken + count), count};
    }
    return {};
  }
};

// Whether a call allows products in bfloat16, and they are faster here.
inline bool takes_pairs(Call& call) { return gains_by_pairs() && call.setting("bfloat16"); }

void multiply(Index rows, Index depth, Index columns, Left left, Right right, Result result,
              Upcoming* upcoming = nullptr);

// A matrix in memory, or the transpose of one.
struct Matrix {
  const float* data;
  Index row_step, column_step;

  Matrix from(Index row, Index column) const {
    return {data + row * row_step + column * column_step, row_step, column_step};
  }
  Matrix transposed() const { return {data, column_step, row_step}; }
};

constexpr Index packed_size(Index rows, Index columns) { return rows * round_up(columns, kPanel); }

// Copies a matrix into panels, each of which is then one run of memory. One that is a whole panel stays put.
// If it is given a call, its threads share the work.
Right pack(Index rows, Index columns, Matrix matrix, float* room, Call* call = nullptr);

// Copies a matrix to rows that are `step` apart.
void copy(Index rows, Index columns, Matrix matrix, float* to, Index step);

// Adds every row of `right` to `sums`.
void add_rows(Index rows, Index columns, Right right, float* sums);

// Adds up, in order, `parts` arrays of `size` numbers that are `step` apart. The sum may replace the first.
void add_parts(Call& call, Index parts, Index size, const float* first, Index step, float* sum);

}  // namespace funnet

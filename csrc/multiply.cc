#include "multiply.h"

#include <algorithm>

namespace funnet {
namespace {

// A tile's sums, one row of the right factor and one number of the left must all fit in the registers.
// More than eight rows would not leave a register for each row's address.
constexpr Index tile_rows(Index vectors) { return std::min<Index>(8, (kRegisters - 1) / vectors - 1); }

// The micro-kernel. The last vector of each row has `last_lanes` columns.
template <Index kRows, Index kVectors, bool kIsPaired>
void multiply_tile(Index depth, Index last_lanes, const Left& left, const Right& right, const Result& result,
                   Upcoming* upcoming) {
  const float* rows[kRows];
  Vector sums[kRows][kVectors] = {};
#pragma GCC unroll 8
  for (Index i = 0; i < kRows; ++i) rows[i] = left.data + left.rows[i];

  const Index *column = left.columns, *end = column + depth;
  const float* right_row = right.data;
  auto add_term = [&]() FUNNET_INLINE {
    Vector factors[kVectors];
#pragma GCC unroll 4
    for (Index j = 0; j < kVectors; ++j) factors[j] = load(right_row + j * kLanes);
#pragma GCC unroll 8
    for (Index i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (Index j = 0; j < kVectors; ++j) {
        sums[i][j] = kIsPaired ? plus_pairs(sums[i][j], splat(rows[i][*column]), factors[j])
                               : sums[i][j] + rows[i][*column] * factors[j];
      }
    }
    ++column;
    right_row += right.row_step;
  };
  // The tile's place in the result is fetched first. All at once, that would hold up the terms of a long sum.
  const Index terms = kVectors == kTileVectors && depth >= 96 ? 8 : 0;
#pragma GCC unroll 1
  for (Index i = 0; i < kRows; ++i) {
    for (Index j = 0; j < kVectors; ++j) __builtin_prefetch(result.data + result.rows[i] + j * kLanes, 1);
    const Index* stop = column + terms;
    while (column != stop) add_term();
  }
  while (upcoming && column != end) {
    const Index pace = upcoming->pace;
    const Span fetched = upcoming->take((end - column) * pace);
    if (fetched.count == 0) break;
    for (const float* next = fetched.data; next < fetched.data + fetched.count; next += pace) {
      add_term();
      __builtin_prefetch(next, 0, 2);
    }
  }
  while (column != end) add_term();

#pragma GCC unroll 8
  for (Index i = 0; i < kRows; ++i) {
    float* row = result.data + result.rows[i];
    const float* addend = result.is_added_to ? row : result.bias;
#pragma GCC unroll 4
    for (Index j = 0; j < kVectors; ++j) {
      Index lanes = j + 1 < kVectors ? kLanes : last_lanes;
      store(row + j * kLanes, addend ? sums[i][j] + load(addend + j * kLanes, lanes) : sums[i][j], lanes);
    }
  }
}

// The micro-kernel for each size of tile, at `8 * (vectors - 1) + rows - 1`.
template <bool kIsPaired, Index... kAt>
constexpr auto every_tile(std::integer_sequence<Index, kAt...>) {
  return std::array{&multiply_tile<std::min(kAt % 8 + 1, tile_rows(kAt / 8 + 1)), kAt / 8 + 1, kIsPaired>...};
}
constexpr std::make_integer_sequence<Index, 8 * kTileVectors> kTileSizes;
constexpr std::array kTiles{every_tile<false>(kTileSizes), every_tile<kMayHavePairs>(kTileSizes)};

void multiply_panel(Index rows, Index depth, Index columns, Left left, Right right, Result result,
                    Upcoming* upcoming) {
  Index vectors = divide_up(columns, kLanes), most = tile_rows(vectors);
  while (rows > 0) {
    // The last two tiles share their rows, since a tile of one or two rows is slow.
    Index count = rows <= most ? rows : std::min(most, (rows + 1) / 2);
    kTiles[right.is_paired][8 * (vectors - 1) + count - 1](depth, columns - (vectors - 1) * kLanes, left,
                                                           right, result, upcoming);
    left.rows += count;
    result.rows += count;
    rows -= count;
  }
}

// Transposes a square of up to `kLanes` a side. Interleaving its halves log2(kLanes) times does that.
FUNNET_INLINE inline void transpose_square(Index rows, Index columns, const float* from, Index from_step,
                                           float* to, Index to_step) {
  Vector square[kLanes], zipped[kLanes];
#pragma GCC unroll 16
  for (Index j = 0; j < kLanes; ++j) square[j] = j < columns ? load(from + j * from_step, rows) : Vector{};
#pragma GCC unroll 4
  for (Index round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
    for (Index j = 0; j < kLanes / 2; ++j) {
      zipped[2 * j] = zip<0>(square[j], square[j + kLanes / 2]);
      zipped[2 * j + 1] = zip<1>(square[j], square[j + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (Index j = 0; j < kLanes; ++j) square[j] = zipped[j];
  }
#pragma GCC unroll 16
  for (Index i = 0; i < kLanes; ++i) {
    if (i < rows) store(to + i * to_step, square[i], columns);
  }
}

}  // namespace

Offsets evenly(Index count, Index step) {
  Offsets offsets(count);
  for (Index at = 0; at < count; ++at) offsets[at] = at * step;
  return offsets;
}

Offsets nested(const Offsets& outer, const Offsets& inner) {
  Offsets offsets(outer.size() * inner.size());
  Index* next = offsets.data();
  for (Index first : outer) {
    for (Index second : inner) *next++ = first + second;
  }
  return offsets;
}

void multiply(Index rows, Index depth, Index columns, Left left, Right right, Result result,
              Upcoming* upcoming) {
  Index blocks = std::max<Index>(divide_up(depth, kDepth), 1);
  for (Index block = 0; block < blocks; ++block) {
    Index start = depth * block / blocks, stop = depth * (block + 1) / blocks;
    for (Index column = 0; column < columns; column += kPanel) {
      const float* panel = right.data + column / kPanel * right.panel_step + start * right.row_step;
      const float* bias = result.bias ? result.bias + column : nullptr;
      multiply_panel(rows, stop - start, std::min(kPanel, columns - column),
                     {left.data, left.rows, left.columns + start},
                     {panel, right.row_step, kPanel, right.is_paired},
                     {result.data + column, result.rows, result.is_added_to || block > 0, bias}, upcoming);
    }
  }
}

void copy(Index rows, Index columns, Matrix matrix, float* to, Index step) {
  if (matrix.column_step == 1) {
    for (Index i = 0; i < rows; ++i) {
      const float* from = matrix.from(i, 0).data;
      for_vectors(columns, [&](Index j, Index n) { store(to + i * step + j, load(from + j, n), n); });
    }
    return;
  }
  for (Index j = 0; j < columns; j += kLanes) {
    for (Index i = 0; i < rows; i += kLanes) {
      const float* from = matrix.from(i, j).data;
      if (i + kLanes <= rows && j + kLanes <= columns) {
        transpose_square(kLanes, kLanes, from, matrix.column_step, to + i * step + j, step);
      } else {
        transpose_square(std::min(kLanes, rows - i), std::min(kLanes, columns - j), from, matrix.column_step,
                         to + i * step + j, step);
      }
    }
  }
}

Right pack(Index rows, Index columns, Matrix matrix, float* room, Call* call) {
  Index width = std::min(kPanel, round_up(columns, kLanes)), panel_step = rows * width;
  if (matrix.column_step == 1 && matrix.row_step == width && columns == width) return {matrix.data, width};
  auto place = [&](Index i, Index j) { return room + j / kPanel * panel_step + i * width + j % kPanel; };
  auto pack_rows = [&](Range own) {
    for (Index i = own.start; i < own.stop && matrix.column_step == 1; ++i) {
      const float* from = matrix.from(i, 0).data;
      const float* ahead = matrix.from(std::min(i + 8, rows - 1), 0).data;
      for_vectors(columns, [&](Index j, Index lanes) {
        __builtin_prefetch(ahead + j);  // The processor does not foresee so long a stride.
        store(place(i, j), load(from + j, lanes));
      });
    }
    for (Index j = 0; j < columns && matrix.column_step != 1; j += kPanel) {
      copy(own.size(), std::min(kPanel, columns - j), matrix.from(own.start, j), place(own.start, j), width);
    }
  };
  Index tasks = call ? call->tasks_for(rows * columns * kCostOfMemory / 2) : 1;
  if (tasks == 1) pack_rows({0, rows});
  if (call && tasks > 1)
    call->parallel(tasks, [&](Index at) { pack_rows(part_of(rows, at, tasks, kLanes)); });
  return {room, width, panel_step};
}

void add_rows(Index rows, Index columns, Right right, float* sums) {
  for_vectors(columns, [&](Index j, Index lanes) {
    const float* column = right.data + j / kPanel * right.panel_step + j % kPanel;
    Vector sum{};
    for (Index i = 0; i < rows; ++i) sum += load(column + i * right.row_step);
    add_to(sums + j, sum, lanes);
  });
}

void add_parts(Call& call, Index parts, Index size, const float* first, Index step, float* sum) {
  call.share(divide_up(size, kLanes), parts * kLanes * kCostOfMemory / 2, [&](Range own) {
    Index start = own.start * kLanes, count = std::min(own.stop * kLanes, size) - start;
    if (sum != first) std::copy_n(first + start, count, sum + start);
    for (Index part = 1; part < parts; ++part) {
      const float* from = first + part * step + start;
      for_vectors(count, [&, to = sum + start](Index j, Index n) { add_to(to + j, load(from + j, n), n); });
    }
  });
}

}  // namespace funnet

// A dense layer's three products. Each sum is taken in the same blocks of terms, whichever thread takes it.
#include "call.h"
#include "multiply.h"
#include "scratch.h"

namespace funnet {
namespace {

struct Product {
  Index rows, depth, columns;
  Matrix left, right;
  float* result;
  const float* bias = nullptr;
  float* right_sums = nullptr;  // If given, it gets the sum of the right factor's rows.
  bool is_added_to = false;     // Only `multiply_in_blocks` can add to the result.
  bool is_paired = false;       // Only it can take pairs of bfloat16, too.
};

// A panel of a large right factor stays in the first-level cache, and a block of it in the second.
Index most_terms(const Product& p) {
  bool is_large = p.depth >= kDepth && p.columns > 128 && p.right.column_step == 1;
  return is_large ? std::min(kDepth, 8192 / kPanel) : kDepth;
}
Index most_columns(const Product& p) { return p.rows > 128 ? 384 * kDepth / most_terms(p) : 256; }

// The memory of a block of a matrix, or one of several parts of it.
Span span_of(Matrix matrix, Range rows, Range columns, Index part = 0, Index parts = 1) {
  if (matrix.column_step != 1) return span_of(matrix.transposed(), columns, rows, part, parts);
  Range own = part_of(rows.size(), part, parts);
  const float* first = matrix.from(rows.start + own.start, columns.start).data;
  if (columns.size() == matrix.row_step) return {first, own.size() * columns.size()};
  return {first, columns.size(), own.size(), matrix.row_step};
}

// The right factor is packed a block of terms at a time, and stays in the cache. The left factor and the
// result go past it in strips of rows. Meanwhile the next strips are fetched, and a share of the next block.
void multiply_block(const Product& p, Range rows, Range columns) {
  constexpr Index kStrip = 48, kStep = kDepth + 16;
  Index most = std::min(p.depth, most_terms(p)), width = columns.size(),
        strips = divide_up(rows.size(), kStrip);
  // A transposed strip has each term in another line of the cache. If it will be read often, it is copied.
  bool is_copied = p.left.column_step != 1 && width > kPanel && most > 32;
  Scratch copied(is_copied ? kStrip * kStep : 0);
  Offsets left_rows = evenly(kStrip, is_copied ? kStep : p.left.row_step);
  Offsets left_columns = evenly(most, is_copied ? 1 : p.left.column_step);
  auto strip = [&](Index at) {
    return Range{rows.start + at * kStrip, std::min(rows.start + (at + 1) * kStrip, rows.stop)};
  };
  Offsets result_rows = evenly(kStrip, p.columns);
  float* sums = p.right_sums && rows.start == 0 ? p.right_sums + columns.start : nullptr;
  if (sums) std::fill_n(sums, width, 0.f);

  // With few rows, packing the right factor would cost more than it saves.
  bool is_packed = rows.size() > 8 || p.right.column_step != 1 || width % kLanes;
  Scratch room(is_packed ? packed_size(most, width) : 0);
  Index blocks = std::max<Index>(divide_up(p.depth, most_terms(p)), 1);
  for (Index block = 0; block < blocks; ++block) {
    Range terms = part_of(p.depth, block, blocks), later = part_of(p.depth, block + 1, blocks);
    Matrix given = p.right.from(terms.start, columns.start);
    Right right = is_packed ? pack(terms.size(), width, given, room) : Right{given.data, given.row_step};
    right.is_paired = p.is_paired;
    for (Index at = 0; at < strips; ++at) {
      Range own = strip(at), next = strip((at + 1) % strips);
      Matrix left = p.left.from(own.start, terms.start);
      if (is_copied) copy(own.size(), terms.size(), left, copied, kStep);
      Result result{p.result + own.start * p.columns + columns.start, result_rows.data(),
                    p.is_added_to || block > 0};
      result.bias = p.bias ? p.bias + columns.start : nullptr;
      Upcoming upcoming{{span_of(p.left, next, at + 1 < strips ? terms : later)}};
      // A short sum leaves little time to fetch its own place in the result.
      upcoming.spans[1] = p.depth <= 128 ? span_of({p.result, p.columns, 1}, next, columns)
                                         : span_of(p.right, later, columns, at, strips);
      upcoming.pace = std::min(p.depth, width) <= 128 ? kLanes / 2 : kLanes / 4;
      multiply(own.size(), terms.size(), width,
               {is_copied ? copied : left.data, left_rows.data(), left_columns.data()}, right, result,
               rows.size() >= 32 && (strips > 1 || blocks > 1) ? &upcoming : nullptr);
    }
    if (sums) add_rows(terms.size(), width, right, sums);
  }
}

// Each block packs its own columns of the right factor, and reads its own rows of the left, which costs as
// much as some more rows and columns would. This cuts the result in the way that would end soonest.
void multiply_in_blocks(Call& call, const Product& p) {
  if (p.columns == 0) return;
  Index panels = divide_up(p.columns, kPanel), fewest = divide_up(p.columns, most_columns(p));
  Index threads = std::min(call.threads(),
                           call.tasks_for((p.rows + kCostOfMemory) * p.depth * round_up(p.columns, kLanes)));
  Index more_rows = p.right.column_step == 1 ? 24 : 48, more_columns = p.left.column_step == 1 ? 12 : 48;
  Index across = 0, down = 0, soonest = INT64_MAX;
  for (Index cuts = fewest; cuts <= std::min(panels, fewest + 2 * threads); ++cuts) {
    for (Index turns = 1; turns <= 4; ++turns) {
      Index bands = std::max<Index>(std::min(turns * threads / cuts, p.rows / 8), 1);
      Index time = divide_up(bands * cuts, threads) * (divide_up(p.rows, bands) + more_rows) *
                   (divide_up(panels, cuts) * kPanel + more_columns);
      if (time < soonest) soonest = time, across = cuts, down = bands;
    }
  }
  // A kernel's gradient over a small batch has little to pack. So each thread takes a band of its rows, as in
  // XLA's update of that kernel, and less of it has to pass from one core's cache to another's.
  if (p.right_sums && p.depth <= 128 && p.rows >= 48 * call.threads()) across = fewest, down = threads;
  call.parallel(down * across, [&](Index at) {
    multiply_block(p, part_of(p.rows, at / across, down), part_of(p.columns, at % across, across, kPanel));
  });
}

// For the gradient of a kernel that fits the cache, over many rows of x and dy. They are summed in a few
// parts, so that each is read once, and in order. Any further threads share the rows of the result.
void multiply_many_terms(Call& call, const Product& p) {
  constexpr Index kStrip = 64;
  Index parts = std::min<Index>(p.depth / 512, 16), size = p.rows * p.columns;
  Index slices = std::min(divide_up(call.threads(), parts), divide_up(p.rows, 24));
  Offsets in_order = evenly(p.rows, 1), left_columns = evenly(kStrip, p.rows);
  Offsets result_rows = evenly(p.rows, p.columns);
  Scratch products(parts * size + kLanes), sums(parts * p.columns + kLanes);
  sums.clear();
  call.parallel(parts * slices, [&](Index task) {
    Index part = task / slices;
    Range terms = part_of(p.depth, part, parts), rows = part_of(p.rows, task % slices, slices);
    Result result{products + part * size, &result_rows[rows.start]};
    Scratch room(packed_size(kStrip, p.columns));
    for (Index k = terms.start; k < terms.stop; k += kStrip, result.is_added_to = true) {
      Index count = std::min(kStrip, terms.stop - k);
      Range next{k + count, std::min(k + count + kStrip, p.depth)};
      Upcoming upcoming{{span_of(p.right, next, {0, p.columns}), span_of(p.left, {0, p.rows}, next)}};
      Right right = pack(count, p.columns, p.right.from(k, 0), room);
      multiply(rows.size(), count, p.columns,
               {p.left.from(rows.start, k).data, in_order.data(), left_columns.data()}, right, result,
               &upcoming);
      if (rows.start == 0) add_rows(count, p.columns, right, sums + part * p.columns);
    }
  });
  add_parts(call, parts, size, products, size, p.result);
  add_parts(call, parts, p.columns, sums, p.columns, p.right_sums);
}

// Adds `kTerms` terms to each sum of a product, with no tiles.
template <Index kTerms>
void add_strip(const Product& p, Index first, Range own, float* sums) {
  const Index columns = p.columns;
  const float* right = p.right.from(first, own.start).data;
  for (Index i = 0; i < p.rows; ++i, sums += columns) {
    Vector factors[kTerms];
    for (Index k = 0; k < kTerms; ++k) factors[k] = splat(*p.left.from(i, first + k).data);
    for (Index j = 0; j < own.size(); j += kLanes) {
      Vector sum = load(sums + j);
      for (Index k = 0; k < kTerms; ++k) sum += factors[k] * load(right + k * columns + j);
      store(sums + j, sum);
    }
  }
}

// With few rows, the time goes to reading the right factor, which is fastest in the order that it lies in
// memory. So it is read a strip of whole rows at a time, and the threads share the sum in a few parts.
// Any further threads share the columns.
void multiply_few_rows(Call& call, const Product& p) {
  constexpr Index kStrip = 48;
  Index parts = std::min<Index>(p.depth / 96, 8), size = p.rows * p.columns;
  Scratch sums(parts * size);
  Offsets left_rows = evenly(p.rows, p.depth), in_order = evenly(kStrip, 1);
  Offsets result_rows = evenly(p.rows, p.columns);
  Index slices = std::min(divide_up(call.threads(), parts), divide_up(p.columns, kPanel));
  call.parallel(parts * slices, [&](Index task) {
    Index part = task / slices;
    auto [k, stop] = part_of(p.depth, part, parts);
    Range columns = part_of(p.columns, task % slices, slices, kPanel);
    float* own = sums + part * size + columns.start;
    for (Index row : result_rows) {
      part ? std::fill_n(own + row, columns.size(), 0.f)
           : std::copy_n(p.bias + columns.start, columns.size(), own + row);
    }
    if (p.rows <= 4) {  // So few rows would not repay the start and the end of a tile.
      for (; k + 4 <= stop; k += 4) add_strip<4>(p, k, columns, own);
    }
    for (; k < stop; k += kStrip) {
      multiply(p.rows, std::min(kStrip, stop - k), columns.size(),
               {p.left.data + k, left_rows.data(), in_order.data()},
               {p.right.from(k, columns.start).data, p.columns}, {own, result_rows.data(), true});
    }
  });
  add_parts(call, parts, size, sums, size, p.result);
}

// Pairs each of the first `count` lines of a matrix, or of its transpose, with the one `count` further on.
Matrix pair_terms(Call& call, Index count, Index others, Matrix matrix, float* room) {
  bool are_rows = matrix.column_step == 1;  // Whether a term's numbers lie side by side.
  Index lines = are_rows ? count : others, length = are_rows ? others : count,
        step = round_up(length, 32) + 16;
  call.share(lines, 2 * length * kCostOfMemory, [&](Range own) {
    for (Index i = own.start; i < own.stop; ++i) {
      const float* low = matrix.data + i * (are_rows ? matrix.row_step : matrix.column_step);
      const float* high = low + count * matrix.row_step;
      for_vectors(length, [&](Index j, Index n) {
        store(room + i * step + j, paired(load(low + j, n), load(high + j, n)));
      });
    }
  });
  return are_rows ? Matrix{room, step, 1} : Matrix{room, 1, step};
}

// If the call allows it and that is faster, multiplies the factors as bfloat16, and sums in float32.
bool multiply_in_bfloat16(Call& call, Product p) {
  bool is_large = std::min({p.rows, p.depth, p.columns}) >= 128;
  if (!is_large || p.depth % 2 || !takes_pairs(call)) return false;
  if (p.right_sums) add_parts(call, p.depth, p.columns, p.right.data, p.right.row_step, p.right_sums);
  p.right_sums = nullptr;
  p.depth /= 2;
  Scratch left((p.depth + 48) * (p.rows + 48)), right((p.depth + 48) * (p.columns + 48));
  p.left = pair_terms(call, p.depth, p.rows, p.left.transposed(), left).transposed();
  p.right = pair_terms(call, p.depth, p.columns, p.right, right);
  p.is_paired = true;
  multiply_in_blocks(call, p);
  return true;
}

// For a few rows times a transposed factor, which is then read once and in order, as dot products.
void multiply_by_dot_products(Call& call, const Product& p) {
  constexpr Index kAtOnce = 4;
  call.share(divide_up(p.columns, kAtOnce), kAtOnce * p.depth * kCostOfMemory, [&](Range own) {
    for (Index j = own.start * kAtOnce; j < own.stop * kAtOnce; j += kAtOnce) {
      const float* right[kAtOnce];
      for (Index n = 0; n < kAtOnce; ++n) right[n] = p.right.from(0, std::min(j + n, p.columns - 1)).data;
      for (Index i = 0; i < p.rows; ++i) {
        Vector sums[kAtOnce] = {};
        for_vectors(p.depth, [&](Index k, Index lanes) {
          Vector left = load(p.left.from(i, k).data, lanes);
          for (Index n = 0; n < kAtOnce; ++n) sums[n] += left * load(right[n] + k, lanes);
        });
        for (Index n = 0; n < std::min(kAtOnce, p.columns - j); ++n)
          p.result[i * p.columns + j + n] = sum_of_lanes(sums[n]);
      }
    }
  });
}

// Either product with the kernel. If that comes `in_parts`, an adapter's `left @ right` is added.
void multiply_by_kernel(Call& call, bool is_back, bool in_parts) {
  Index rows = kAny, depth = kAny, columns = kAny, rank = kAny;
  Index &inputs = is_back ? columns : depth, &outputs = is_back ? depth : columns;
  const float* given = call.input(rows, depth);
  const Matrix kernel{call.input(inputs, outputs), outputs, 1};
  const float* bias = is_back ? nullptr : call.input(columns);
  const float* left = in_parts ? call.input(rows, rank) : nullptr;
  const float* right = in_parts ? call.input(rank, columns) : nullptr;
  float* result = call.output(rows, columns);

  bool are_few =
      depth >= 256 && (is_back ? rows <= 4 : rows <= 32 && columns >= 128 && columns % kLanes == 0);
  Product p{rows, depth, columns, {given, depth, 1}, is_back ? kernel.transposed() : kernel, result, bias};
  if (are_few) (is_back ? multiply_by_dot_products : multiply_few_rows)(call, p);
  if (!are_few && !multiply_in_bfloat16(call, p)) multiply_in_blocks(call, p);
  if (rank <= 0) return;
  multiply_in_blocks(
      call, {rows, rank, columns, {left, rank, 1}, {right, columns, 1}, result, nullptr, nullptr, true});
}

// dkernel = transpose(x) @ dy, and dbias is the sum of the rows of dy. If dkernel `is_added_to`, it comes
// first.
void multiply_by_x(Call& call, bool is_added_to) {
  Index rows = kAny, inputs = kAny, outputs = kAny;
  if (is_added_to) call.input(inputs, outputs);
  const float* x = call.input(rows, inputs);
  const float* dy = call.input(rows, outputs);
  float* dkernel = is_added_to ? call.output_in_place<float>() : call.output(inputs, outputs);
  float* dbias = call.output(outputs);
  Product product{inputs,  rows,    outputs, {x, 1, inputs}, {dy, outputs, 1},
                  dkernel, nullptr, dbias,   is_added_to};
  if (multiply_in_bfloat16(call, product)) return;
  bool are_many = !is_added_to && rows >= 1024 && inputs > 0 && inputs * outputs <= 256 * 256;
  (are_many ? multiply_many_terms : multiply_in_blocks)(call, product);
}

}  // namespace

// y = x @ kernel + bias, and dx = dy @ transpose(kernel).
FUNNET_KERNEL(dense) { multiply_by_kernel(call, false, false); }
FUNNET_KERNEL(dense_of_parts) { multiply_by_kernel(call, false, true); }
FUNNET_KERNEL(dense_input_gradient) { multiply_by_kernel(call, true, false); }
FUNNET_KERNEL(dense_input_gradient_of_parts) { multiply_by_kernel(call, true, true); }
FUNNET_KERNEL(dense_weight_gradients) { multiply_by_x(call, false); }
FUNNET_KERNEL(dense_add_weight_gradients) { multiply_by_x(call, true); }

// transpose(x) @ dy for each example, whose rows are its positions.
FUNNET_KERNEL(dense_example_gradients) {
  Index batch = kAny, rows = kAny, inputs = kAny, outputs = kAny;
  const float* x = call.input(batch, rows, inputs);
  const float* dy = call.input(batch, rows, outputs);
  float* each = call.output(batch, inputs, outputs);
  Index down = divide_up(inputs, 512), across = divide_up(outputs, 256);
  Index blocks = down * across;
  if (blocks == 0) return;
  call.share(batch * blocks, (rows + kCostOfMemory) * inputs * outputs / blocks, [&](Range own) {
    for (Index at = own.start; at < own.stop; ++at) {
      Index n = at / blocks, block = at % blocks;
      Matrix left{x + n * rows * inputs, 1, inputs}, right{dy + n * rows * outputs, outputs, 1};
      multiply_block({inputs, rows, outputs, left, right, each + n * inputs * outputs},
                     part_of(inputs, block / across, down), part_of(outputs, block % across, across, kPanel));
    }
  });
}

}  // namespace funnet

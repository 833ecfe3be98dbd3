// A dense layer's three products. Each sum is taken in the same blocks of terms, whichever thread takes it.
#include "call.h"
#include "multiply.h"
#include "scratch.h"

namespace funnet {
namespace {

// A block's share of both factors stays in the second-level cache.
constexpr Index kBlockRows = 512, kBlockColumns = 256;
constexpr Index kCachedFloats = kBlockRows * kBlockColumns;

struct Product {
  Index rows, depth, columns;
  Matrix left, right;
  float* result;
  const float* bias = nullptr;
  float* right_sums = nullptr;  // If given, it gets the sum of the right factor's rows.
  bool is_added_to = false;     // Only `multiply_in_blocks` can add to the result.
  bool is_paired = false;       // Only it can take pairs of bfloat16, too.
};

Span rows_of(const float* array, Range rows, Index width) {
  return {array + rows.start * width, rows.size() * width};
}

// Lines that are a multiple of 4 kB apart evict each other from the cache.
bool is_aliased(Matrix matrix) { return std::max(matrix.row_step, matrix.column_step) % 1024 == 0; }

void multiply_block(const Product& p, Range rows, Range columns) {
  Index most = std::min(p.depth, kDepth), width = columns.size();
  // An aliased left factor that will be read many times is copied, with other steps between its lines.
  bool is_copied = is_aliased(p.left) && width >= 128 && rows.size() >= 64;
  bool is_transposed = p.left.column_step != 1;
  Index step = round_up(is_transposed ? rows.size() : most, 32) + 16;
  Scratch copied(is_copied ? step * (is_transposed ? most : rows.size()) : 0);
  Matrix own = !is_copied ? p.left : is_transposed ? Matrix{copied, 1, step} : Matrix{copied, step, 1};
  Offsets left_rows = evenly(rows.size(), own.row_step), left_columns = evenly(most, own.column_step);
  Offsets result_rows = evenly(rows.size(), p.columns);
  Result result{p.result + rows.start * p.columns + columns.start, result_rows.data(), p.is_added_to};
  result.bias = p.bias ? p.bias + columns.start : nullptr;
  float* sums = p.right_sums && rows.start == 0 ? p.right_sums + columns.start : nullptr;
  if (sums) std::fill_n(sums, width, 0.f);

  // With few rows, packing the right factor would cost more than it saves.
  bool is_packed = rows.size() > 8 || p.right.column_step != 1 || width % kLanes;
  Scratch room(is_packed ? packed_size(most, width) : 0);
  Index blocks = std::max<Index>(divide_up(p.depth, kDepth), 1);
  for (Index block = 0; block < blocks; ++block) {
    Range terms = part_of(p.depth, block, blocks);
    Matrix given = p.right.from(terms.start, columns.start);
    Right right = is_packed ? pack(terms.size(), width, given, room) : Right{given.data, given.row_step};
    right.is_paired = p.is_paired;
    const float* left = p.left.from(rows.start, terms.start).data;
    if (is_copied && is_transposed)
      copy(terms.size(), rows.size(), {left, p.left.column_step, 1}, copied, step);
    if (is_copied && !is_transposed)
      copy(rows.size(), terms.size(), {left, p.left.row_step, 1}, copied, step);
    multiply(rows.size(), terms.size(), width,
             {is_copied ? copied : left, left_rows.data(), left_columns.data()}, right, result);
    if (sums) add_rows(terms.size(), width, right, sums);
    result.is_added_to = true;
  }
}

void multiply_in_blocks(Call& call, const Product& p) {
  if (p.columns == 0) return;
  // Columns are cut first, since blocks that share their columns each pack the same panels.
  Index tasks = call.tasks_for((p.rows + kCostOfMemory) * p.depth * round_up(p.columns, kLanes));
  Index across = std::clamp(tasks, divide_up(p.columns, kBlockColumns), divide_up(p.columns, kPanel));
  // If there are enough of the widest blocks for every thread, they read the left factor less often.
  Index widest = round_up(divide_up(p.columns, kBlockColumns), call.threads());
  if (p.rows >= 256 && p.columns >= 2 * call.threads() * kBlockColumns) tasks = across = widest;
  Index down = std::min(divide_up(tasks, across), p.rows / (across < 2 * call.threads() ? 32 : 128));
  // A kernel's gradient over a small batch has little to pack. So each thread takes a band of its rows, as in
  // XLA's update of that kernel, and less of it has to pass from one core's cache to another's.
  if (p.right_sums && p.depth <= 128 && p.rows >= 48 * call.threads()) {
    across = divide_up(p.columns, kBlockColumns);
    down = divide_up(std::min(tasks, call.threads()), across);
  }
  down = std::max({down, divide_up(p.rows, is_aliased(p.left) ? kBlockRows / 2 : kBlockRows), Index(1)});
  call.parallel(down * across, [&](Index at) {
    multiply_block(p, part_of(p.rows, at / across, down), part_of(p.columns, at % across, across, kPanel));
  });
}

// For many rows, and a right factor that fits the cache. Each task packs it once, and then goes through its
// rows a strip at a time, while the next strip is fetched. The bits are those of `multiply_in_blocks`.
void multiply_many_rows(Call& call, const Product& p) {
  constexpr Index kStrip = 24;
  Offsets left_rows = evenly(kStrip, p.depth), in_order = evenly(p.depth, 1);
  Offsets result_rows = evenly(kStrip, p.columns);
  Index tasks = std::min(call.tasks_for(p.rows * p.depth * p.columns), p.rows / 256);
  call.parallel(tasks, [&](Index task) {
    Scratch room(packed_size(p.depth, p.columns));
    Right right = pack(p.depth, p.columns, p.right, room);
    Range rows = part_of(p.rows, task, tasks, kStrip);
    for (Index row = rows.start; row < rows.stop; row += kStrip) {
      Index count = std::min(kStrip, rows.stop - row);
      Range next{row + count, std::min(row + count + kStrip, p.rows)};
      Upcoming upcoming{{rows_of(p.left.data, next, p.depth), rows_of(p.result, next, p.columns)}};
      multiply(count, p.depth, p.columns, {p.left.from(row, 0).data, left_rows.data(), in_order.data()},
               right, {p.result + row * p.columns, result_rows.data(), false, p.bias}, &upcoming);
    }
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
      Upcoming upcoming{{rows_of(p.right.data, next, p.columns), rows_of(p.left.data, next, p.rows)}};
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

// The best way for a left factor whose rows lie in order in memory.
void multiply_rows(Call& call, const Product& p) {
  if (multiply_in_bfloat16(call, p)) return;
  bool are_many = p.rows >= 512 * call.threads() && p.depth * p.columns <= kCachedFloats;
  (are_many ? multiply_many_rows : multiply_in_blocks)(call, p);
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

// Either product with the kernel. If that comes `in_parts`, it is one block of a stack, and the narrow
// product `left @ right` of an adapter is added to the result.
void multiply_by_kernel(Call& call, bool is_back, bool in_parts) {
  Index rows = kAny, depth = kAny, columns = kAny, blocks = kAny, rank = kAny;
  Index &inputs = is_back ? columns : depth, &outputs = is_back ? depth : columns;
  const float* given = call.input(rows, depth);
  const float* kernels = in_parts ? call.input(blocks, inputs, outputs) : call.input(inputs, outputs);
  const Index block = in_parts ? *call.input<std::int32_t>() : 0;
  require(!in_parts || (block >= 0 && block < blocks), "the block is out of range");
  const Matrix kernel{kernels + block * inputs * outputs, outputs, 1};
  const float* bias = is_back ? nullptr : call.input(columns);
  const float* left = in_parts ? call.input(rows, rank) : nullptr;
  const float* right = in_parts ? call.input(rank, columns) : nullptr;
  float* result = call.output(rows, columns);

  bool are_few =
      depth >= 256 && (is_back ? rows <= 4 : rows <= 32 && columns >= 128 && columns % kLanes == 0);
  auto way = !are_few ? multiply_rows : is_back ? multiply_by_dot_products : multiply_few_rows;
  way(call, {rows, depth, columns, {given, depth, 1}, is_back ? kernel.transposed() : kernel, result, bias});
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
  bool are_many = !is_added_to && rows >= 1024 && inputs > 0 && inputs * outputs <= kCachedFloats / 2;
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
  Index down = divide_up(inputs, kBlockRows), across = divide_up(outputs, kBlockColumns);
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

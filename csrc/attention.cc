// softmax(q @ transpose(k) / sqrt(width) + bias) @ v and its gradients, one head at a time, in blocks that
// stay in the cache. Arrays are (batch, time, heads * width), as the projections leave them.
//
// A block's scores are (keys, queries), so that vectors run across the queries, and the softmax needs no sum
// across lanes. Query i sees key j if `numbers[j] <= limits[i]`, and by less than the span unless that is 0.
// Keys at either end of a block that no query sees are skipped, which for causal attention is half of them.
// Dropout only zeroes probabilities, by the hash of ops/hashing.py. The caller has already scaled the
// values.
#include <cfloat>
#include <cmath>

#include "call.h"
#include "functions.h"
#include "multiply.h"
#include "scratch.h"

namespace funnet {
namespace {

constexpr Index kQueries = 64, kKeys = 96;    // In a block.
constexpr float kMostAboveTheTop = 1.f / 16;  // As in ops/xla_attention.py.

struct Attention {
  Index batch = kAny, queries = kAny, keys = kAny, features = kAny;
  const float *q, *k, *v;
  const std::int32_t *limits, *numbers, *seeds = nullptr;
  const Index heads, threshold, span;
  // The bias is (batch, heads, keys, queries), like the scores. Any size of it but the keys may be 1.
  const float* bias = nullptr;
  Index bias_batch = kAny, bias_heads = kAny, bias_queries = kAny;
  Index width = 0, step = 0;  // A head's features, and that rounded up to whole vectors.
  float scale = 0;
  Offsets in_order, by_step, by_queries;

  explicit Attention(Call& call)
      : q(call.input(batch, queries, features)),
        k(call.input(batch, keys, features)),
        v(call.input(batch, keys, features)),
        limits(call.input<std::int32_t>(batch, queries)),
        numbers(call.input<std::int32_t>(batch, keys)),
        heads(call.setting("heads")),
        threshold(call.setting("threshold")),
        span(call.setting("span")) {
    require(heads > 0 && features > 0 && features % heads == 0, "the heads must divide the features");
    seeds = call.input<std::int32_t>(batch, heads, queries);
    if (call.setting("biased")) {
      bias = call.input(bias_batch, bias_heads, keys, bias_queries);
      require((bias_batch == 1 || bias_batch == batch) && (bias_heads == 1 || bias_heads == heads) &&
                  (bias_queries == 1 || bias_queries == queries),
              "the bias must broadcast to the scores");
    }
    width = features / heads;
    step = round_up(width, kLanes);
    scale = 1 / std::sqrt(float(width));
    in_order = evenly(std::max(kQueries, width), 1);
    by_step = evenly(kKeys, step);
    by_queries = evenly(std::max(kKeys, width), kQueries);
  }

  // Where a head's columns of this row start, in an array with `time` rows for each example.
  Index offset(Index head, Index time, Index row = 0) const {
    return (head / heads * time + row) * features + head % heads * width;
  }

  // Where a key's row starts in the bias or, if `count` is the number of heads, in its gradient.
  Index bias_offset(Index head, Index key, Index count) const {
    return ((head / heads % bias_batch * count + head % count) * keys + key) * bias_queries;
  }

  // Calls `task(head, part)` for each of a head's parts. With `turns`, which is 1 or the batch, one thread
  // takes that many examples in order, so they may add to one array.
  void for_heads(Call& call, Index parts, Index turns, const std::function<void(Index, Index)>& task) const {
    Index cost = product_of({turns, queries, keys}) * (width + kCostOfMemory) / parts;
    call.share(batch / turns * heads * parts, cost, [&](Range own) {
      for (Index at = own.start; at < own.stop; ++at) {
        for (Index turn = 0; turn < turns; ++turn) task(turn * heads + at / parts, at % parts);
      }
    });
  }

  // In how many parts each head must be done, for every thread to have work. Part p has every so many blocks
  // from the p-th on, which evens out causal attention.
  Index parts_for(Call& call, Index blocks, Index turns) const {
    Index tasks = std::max<Index>(batch / turns * heads, 1);
    if (tasks >= call.threads()) return 1;
    return std::max<Index>(std::min(divide_up(2 * call.threads(), tasks), blocks), 1);
  }

  void add_bias(Index head, Range own, Range block, float* scores) const {
    for (Index j = 0; j < block.size(); ++j) {
      const float* row = bias + bias_offset(head, block.start + j, bias_heads);
      for_vectors(own.size(), [&](Index i, Index lanes) {
        add_to(scores + j * kQueries + i, bias_queries == 1 ? splat(*row) : load(row + own.start + i, lanes));
      });
    }
  }

  void add_to_bias_gradient(Index head, Range own, Range block, const float* dscores, float* dbias) const {
    for (Index j = 0; j < block.size(); ++j) {
      float* row = dbias + bias_offset(head, block.start + j, heads);
      for_vectors(own.size(), [&](Index i, Index lanes) {
        Vector terms = load(dscores + j * kQueries + i, lanes);
        bias_queries == 1 ? void(*row += sum_of_lanes(terms)) : add_to(row + own.start + i, terms, lanes);
      });
    }
  }

  // Zeroes the entries of a block of (keys, queries) that dropout drops.
  void drop(Index head, Range own, Range block, float* entries) const {
    if (threshold >= 1 << 24) return;
    for_vectors(own.size(), [&](Index i, Index lanes) {
      Unsigned seed = load_as<Unsigned>(seeds + head * queries + own.start + i, lanes);
      for (Index j = 0; j < block.size(); ++j) {
        Integers bits = hashed(seed, Unsigned{} + std::uint32_t(block.start + j));
        float* entry = entries + j * kQueries + i;
        store(entry, bits < std::int32_t(threshold) ? load(entry) : Vector{});
      }
    });
  }

  // (keys, queries) = rows @ columns, for rows that are (keys, step) and columns that are (width, queries).
  void key_by_query(const float* rows, Range block, const float* columns, Index count, float* result) const {
    multiply(block.size(), width, round_up(count, kLanes),
             {rows + block.start * step, by_step.data(), in_order.data()}, {columns, kQueries},
             {result, by_queries.data()});
  }

  // (width, queries) += transpose(rows) @ weights, for weights that are (keys, queries).
  void add_over_keys(const float* rows, Range block, const float* weights, Index count, float* result) const {
    multiply(width, block.size(), round_up(count, kLanes),
             {rows + block.start * step, in_order.data(), by_step.data()}, {weights, kQueries},
             {result, by_queries.data(), true});
  }

  // (keys, step) += weights @ rows, for rows that are (queries, step).
  void add_over_queries(const float* weights, Range block, const float* rows, Index count,
                        float* result) const {
    multiply(block.size(), count, step, {weights, by_queries.data(), in_order.data()}, {rows, step},
             {result + block.start * step, by_step.data(), true});
  }
};

// One head's rows of an array, side by side.
struct Rows : Scratch<float> {
  bool is_finite;

  Rows(const Attention& a, const float* from, Index count, float factor = 1) : Scratch(count * a.step) {
    for (Index i = 0; i < count; ++i) {
      for_vectors(a.width, [&](Index j, Index lanes) {
        store(*this + i * a.step + j, factor * load(from + i * a.features + j, lanes));
      });
    }
    is_finite = all_finite(*this, count * a.step);
  }
};

// A block of queries' rows, transposed to (width, queries).
struct Columns : Scratch<float> {
  explicit Columns(const Attention& a) : Scratch(a.width * kQueries) { clear(); }
  Columns(const Attention& a, const float* rows, Index step, Index count) : Columns(a) {
    copy(a.width, count, {rows, 1, step}, *this, kQueries);
  }
};

// Calls `f(block, scores)` for each block of keys in a part, with minus infinity for a score that is hidden.
// Zero times infinity is NaN, so a hidden key `may_be_skipped` only if what it would multiply is finite.
template <class F>
void for_scores(const Attention& a, Index head, Range queries, const float* q_columns, const float* k,
                bool may_be_skipped, Index part, Index parts, F f) {
  const std::int32_t* limits = a.limits + head / a.heads * a.queries + queries.start;
  const std::int32_t* numbers = a.numbers + head / a.heads * a.keys;
  auto [lowest_limit, highest_limit] = std::minmax_element(limits, limits + queries.size());
  auto is_past = [&](Index number, Index limit) { return a.span && limit - number >= a.span; };
  alignas(64) float scores[kKeys * kQueries];
  for (Index start = part * kKeys; start < a.keys; start += parts * kKeys) {
    Range block{start, std::min(start + kKeys, a.keys)};
    while (may_be_skipped && block.size() && numbers[block.stop - 1] > *highest_limit) --block.stop;
    while (may_be_skipped && block.size() && is_past(numbers[block.start], *lowest_limit)) ++block.start;
    if (!block.size()) continue;
    a.key_by_query(k, block, q_columns, queries.size(), scores);
    if (a.bias) a.add_bias(head, queries, block, scores);
    auto [lowest, highest] = std::minmax_element(numbers + block.start, numbers + block.stop);
    if (*highest > *lowest_limit || is_past(*lowest, *highest_limit)) {
      // Unsigned, the gap to a key beyond the limit is larger than any span.
      const std::uint32_t span = a.span ? a.span : 1u << 31;
      for_vectors(queries.size(), [&](Index i, Index lanes) {
        Unsigned limit = load_as<Unsigned>(limits + i, lanes);
        for (Index j = 0; j < block.size(); ++j) {
          float* score = scores + j * kQueries + i;
          store(score,
                limit - std::uint32_t(numbers[block.start + j]) < span ? load(score) : splat(-INFINITY));
        }
      });
    }
    f(block, scores);
  }
}

}  // namespace

// It also returns each query's top score, and the total of exp(score - top). Both are updated from block to
// block, and what has been summed so far shrinks whenever the top rises.
FUNNET_KERNEL(attention) {
  const Attention a(call);
  float* out = call.output(a.batch, a.queries, a.features);
  float* tops = call.output(a.batch, a.heads, a.queries);
  float* totals = call.output(a.batch, a.heads, a.queries);
  Index parts = a.parts_for(call, divide_up(a.queries, kQueries), 1);
  a.for_heads(call, parts, 1, [&](Index head, Index part) {
    Rows k(a, a.k + a.offset(head, a.keys), a.keys), v(a, a.v + a.offset(head, a.keys), a.keys);
    for (Index start = part * kQueries; start < a.queries; start += parts * kQueries) {
      Index count = std::min(kQueries, a.queries - start);
      Rows q(a, a.q + a.offset(head, a.queries, start), count, a.scale);
      Columns q_columns(a, q, a.step, count), sums(a);
      Vector top[kQueries / kLanes], total[kQueries / kLanes] = {};
      std::fill_n(top, kQueries / kLanes, splat(-FLT_MAX));
      for_scores(a, head, {start, start + count}, q_columns, k, v.is_finite, 0, 1,
                 [&](Range block, float* scores) {
                   for (Index i = 0; i < count; i += kLanes) {
                     Vector highest = top[i / kLanes], sum{};
                     for (Index j = 0; j < block.size(); ++j) {
                       Vector score = load(scores + j * kQueries + i);
                       highest = score > highest ? score : highest;
                     }
                     for (Index j = 0; j < block.size(); ++j) {
                       Vector power = exp(load(scores + j * kQueries + i) - highest);
                       store(scores + j * kQueries + i, power);
                       sum += power;
                     }
                     Vector shrink = exp(top[i / kLanes] - highest);
                     top[i / kLanes] = highest;
                     total[i / kLanes] = total[i / kLanes] * shrink + sum;
                     for (Index w = 0; w < a.width; ++w)
                       store(sums + w * kQueries + i, load(sums + w * kQueries + i) * shrink);
                   }
                   a.drop(head, {start, start + count}, block, scores);
                   a.add_over_keys(v, block, scores, count, sums);
                 });
      for_vectors(count, [&](Index i, Index lanes) {
        Vector divisor = total[i / kLanes] == 0 ? splat(1) : total[i / kLanes];  // It saw no key.
        store(tops + head * a.queries + start + i, top[i / kLanes], lanes);
        store(totals + head * a.queries + start + i, divisor, lanes);
        for (Index w = 0; w < a.width; ++w)
          store(sums + w * kQueries + i, load(sums + w * kQueries + i) / divisor);
      });
      copy(count, a.width, {sums, 1, kQueries}, out + a.offset(head, a.queries, start), a.features);
    }
  });
}

// With p computed again: dp = dout @ transpose(v), and dscores = p * (dp - sum(p * dp)). That sum is also
// the product of a query's dout with its out, which is known before any block.
//
// If threads must share a head, some find dq for their queries, and others dk and dv for their keys. Both
// kinds compute the scores, but each sum keeps its order.
FUNNET_KERNEL(attention_gradients) {
  const Attention a(call);
  const float* out = call.input(a.batch, a.queries, a.features);
  const float* tops = call.input(a.batch, a.heads, a.queries);
  const float* totals = call.input(a.batch, a.heads, a.queries);
  const float* all_dout = call.input(a.batch, a.queries, a.features);
  float* all_dq = call.output(a.batch, a.queries, a.features);
  float* all_dk = call.output(a.batch, a.keys, a.features);
  float* all_dv = call.output(a.batch, a.keys, a.features);
  float* dbias = a.bias ? call.output(a.bias_batch, a.heads, a.keys, a.bias_queries) : nullptr;
  if (dbias) std::fill_n(dbias, a.bias_batch * a.heads * a.keys * a.bias_queries, 0.f);
  Index turns = a.bias_batch == 1 ? std::max<Index>(a.batch, 1) : 1;
  Index parts = a.parts_for(call, std::min(divide_up(a.queries, kQueries), divide_up(a.keys, kKeys)), turns);
  a.for_heads(call, parts > 1 ? 2 * parts : 1, turns, [&](Index head, Index task) {
    const bool has_queries = task < parts, has_keys = parts == 1 || !has_queries;
    const Index query_parts = has_queries ? parts : 1, key_parts = has_keys ? parts : 1;
    Index of_queries = a.offset(head, a.queries), of_keys = a.offset(head, a.keys);
    Rows q(a, a.q + of_queries, a.queries, a.scale), dout(a, all_dout + of_queries, a.queries);
    Rows k(a, a.k + of_keys, a.keys), v(a, a.v + of_keys, a.keys);
    bool is_finite = q.is_finite && k.is_finite && v.is_finite && dout.is_finite;
    Scratch dk(a.keys * a.step), dv(a.keys * a.step), dscores(kKeys * kQueries);
    dk.clear();
    dv.clear();
    for (Index start = task % query_parts * kQueries; start < a.queries; start += query_parts * kQueries) {
      Index count = std::min(kQueries, a.queries - start), row = a.offset(head, a.queries, start);
      Columns q_columns(a, q + start * a.step, a.step, count), dq(a);
      Columns dout_columns(a, dout + start * a.step, a.step, count),
          out_columns(a, out + row, a.features, count);
      Vector top[kQueries / kLanes], share[kQueries / kLanes], mean_dp[kQueries / kLanes] = {};
      for_vectors(count, [&](Index i, Index lanes) {
        top[i / kLanes] = load(tops + head * a.queries + start + i, lanes);
        share[i / kLanes] = 1 / load(totals + head * a.queries + start + i, lanes);
        for (Index at = i; at < a.width * kQueries; at += kQueries) {
          mean_dp[i / kLanes] += load(dout_columns + at) * load(out_columns + at);
        }
      });
      for_scores(a, head, {start, start + count}, q_columns, k, is_finite, task % key_parts, key_parts,
                 [&](Range block, float* scores) {
                   a.key_by_query(v, block, dout_columns, count, dscores);
                   a.drop(head, {start, start + count}, block, dscores);
                   for (Index i = 0; i < count; i += kLanes) {
                     for (Index at = i; at < block.size() * kQueries; at += kQueries) {
                       Vector gap = load(scores + at) - top[i / kLanes];
                       Vector p =
                           exp(gap > kMostAboveTheTop ? splat(kMostAboveTheTop) : gap) * share[i / kLanes];
                       store(scores + at, p);
                       store(dscores + at, p * (load(dscores + at) - mean_dp[i / kLanes]));
                     }
                   }
                   if (has_queries) a.add_over_keys(k, block, dscores, count, dq);
                   if (!has_keys) return;
                   if (dbias) a.add_to_bias_gradient(head, {start, start + count}, block, dscores, dbias);
                   a.drop(head, {start, start + count}, block, scores);
                   a.add_over_queries(scores, block, dout + start * a.step, count, dv);
                   a.add_over_queries(dscores, block, q + start * a.step, count, dk);
                 });
      if (!has_queries) continue;
      for (Index at = 0; at < a.width * kQueries; ++at) dq[at] *= a.scale;
      copy(count, a.width, {dq, 1, kQueries}, all_dq + row, a.features);
    }
    for (Index start = task % key_parts * kKeys; has_keys && start < a.keys; start += key_parts * kKeys) {
      Index count = std::min(kKeys, a.keys - start), row = a.offset(head, a.keys, start);
      copy(count, a.width, {dk + start * a.step, a.step, 1}, all_dk + row, a.features);
      copy(count, a.width, {dv + start * a.step, a.step, 1}, all_dv + row, a.features);
    }
  });
}

}  // namespace funnet

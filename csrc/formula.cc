// An optimiser's update of one weight and its state, in one pass over memory. It comes as an elementwise
// formula from trainer/formulas.py, which is run on one strip of the arrays at a time.
//
// Values are numbered: the arrays, the scalars, and then the result of each step. The "results" are written
// over the first arrays, of which the very first is the weight.
#include <atomic>
#include <mutex>
#include <vector>

#include "call.h"
#include "functions.h"
#include "scratch.h"

namespace funnet {
namespace {

enum Operation { kAdd, kSubtract, kMultiply, kDivide, kMaximum, kMinimum, kRoot, kSign, kOnlyIf };

// Calls `f` with the operation, as a function of two vectors.
template <class F>
FUNNET_INLINE inline void with_operation(Index operation, F f) {
  switch (operation) {
    case kAdd:
      return f([](Vector a, Vector b) { return a + b; });
    case kSubtract:
      return f([](Vector a, Vector b) { return a - b; });
    case kMultiply:
      return f([](Vector a, Vector b) { return a * b; });
    case kDivide:
      return f([](Vector a, Vector b) { return a / b; });
    case kMaximum:
      return f([](Vector a, Vector b) { return a != a ? a : a > b ? a : b; });
    case kMinimum:
      return f([](Vector a, Vector b) { return a != a ? a : a < b ? a : b; });
    case kRoot:
      return f([](Vector a, Vector) { return square_root(a); });
    case kSign:
      return f([](Vector a, Vector) { return a > 0 ? splat(1) : a < 0 ? splat(-1) : a; });
    default:
      return f([](Vector a, Vector b) { return b != 0 ? a : Vector{}; });
  }
}

// The least and the greatest of some numbers. Both are NaN unless there are some, and all are finite.
struct Bounds {
  Vector lows = splat(INFINITY), highs = splat(-INFINITY), spoilers{};

  FUNNET_INLINE void take(Vector values) {
    lows = values < lows ? values : lows;
    highs = values > highs ? values : highs;
    spoilers += values * 0;
  }

  void write(float* pair) const {
    pair[0] = pair[1] = sum_of_lanes(spoilers) + highs[0] * 0 + lows[0];
    for (Index at = 0; at < kLanes; ++at)
      pair[0] = std::min(pair[0], lows[at]), pair[1] = std::max(pair[1], highs[at]);
  }
};

// A strip fills half the registers. It stays there if the next step takes it, since a store is slow.
constexpr Index kStripVectors = kRegisters / 2, kStripLength = kStripVectors * kLanes;

struct Formula {
  // A step's `held` operand is in registers. The step before left it there, if this one `follows`.
  struct Step {
    Index operation, a, b, held = a, other = b;
    bool follows = false;
  };
  Index size = 0, scalar_count = kAny;
  std::vector<const float*> arrays;
  const float* scalars;
  std::vector<Step> steps;
  std::vector<Index> results;

  explicit Formula(Call& call) {
    for (Index at = 0; at < call.setting("counts", 0); ++at)
      arrays.push_back(call.input_like_the_first(size));
    scalars = call.input(scalar_count);
    for (Index at = 0; at < call.setting("counts", 1); ++at) {
      Step step{call.setting("steps", 3 * at), call.setting("steps", 3 * at + 1),
                call.setting("steps", 3 * at + 2)};
      require(step.operation <= kOnlyIf && std::max(step.a, step.b) < values(), "a step is out of range");
      Index last = at ? values() - 1 : -1;
      if (step.operation == kRoot) step.other = 0;  // It is ignored, so nothing need be stored for it.
      if (step.other == last) std::swap(step.held, step.other);
      step.follows = step.held == last;
      steps.push_back(step);
    }
    for (Index at = 0; at < call.setting("counts", 2); ++at) results.push_back(call.setting("results", at));
    require(!results.empty() && results.size() <= arrays.size(), "each result must have an array");
    for (Index at : results)
      require(at < values() && at >= values() - Index(steps.size()), "a result must be a step's");
  }

  Index values() const { return arrays.size() + scalar_count + steps.size(); }

  // Calls `f(start, count, values)` for each strip of a range. `values[v]` is where that strip of v lies.
  template <class F>
  void for_strips(Range own, F f) const {
    const Index inputs = arrays.size(), given = inputs + scalar_count;
    std::vector<char> is_stored(values());
    for (Index at : results) is_stored[at] = true;
    for (Step step : steps) is_stored[step.other] = true, is_stored[step.held] |= !step.follows;
    std::vector<const float*> lines;
    for (Index j = 0; j < kStripLength; j += 16) {
      for (const float* array : arrays) lines.push_back(array + j);
    }
    const Index lines_a_step = divide_up(lines.size(), steps.size());
    lines.resize(lines_a_step * steps.size(), lines[0]);
    Scratch room(values() * kStripLength);
    std::vector<const float*> strips(values());
    for (Index at = 0; at < values(); ++at) strips[at] = room + at * kStripLength;
    for (Index at = inputs; at < given; ++at)
      std::fill_n(room + at * kStripLength, kStripLength, scalars[at - inputs]);
    for (Index start = own.start; start < own.stop; start += kStripLength) {
      Index count = std::min(kStripLength, own.stop - start);
      for (Index at = 0; at < inputs; ++at) {
        strips[at] = count == kStripLength ? arrays[at] + start : room + at * kStripLength;
        for (Index j = 0; count < kStripLength && j < kStripLength; ++j)
          room[at * kStripLength + j] = arrays[at][start + j % count];
      }
      // Each step fetches a few cache lines of a later strip, so that memory and arithmetic overlap.
      Index later = std::max<Index>(std::min(start + 512, size - kStripLength), 0), number = given;
      const float* const* line = lines.data();
      Vector held[kStripVectors] = {};
      auto for_strip = [&](auto action) FUNNET_INLINE {
#pragma GCC unroll 16
        for (Index j = 0; j < kStripVectors; ++j) action(held[j], j * kLanes);
      };
      for (const Step& step : steps) {
        for (Index n = 0; n < lines_a_step; ++n) __builtin_prefetch(*line++ + later);
        const float *first = strips[step.held], *other = strips[step.other];
        if (!step.follows) for_strip([&](Vector& v, Index j) { v = load(first + j); });
        with_operation(step.operation, [&](auto operation) FUNNET_INLINE {
          if (step.held != step.a)
            return for_strip([&](Vector& v, Index j) { v = operation(load(other + j), v); });
          for_strip([&](Vector& v, Index j) { v = operation(v, load(other + j)); });
        });
        if (is_stored[number])
          for_strip([to = room + number * kStripLength](Vector v, Index j) { store(to + j, v); });
        ++number;
      }
      f(start, count, strips.data());
    }
  }

  // Whether the new weight must be finite, given bounds on each array. Between zeros of a divisor, an
  // operation only rises or only falls with each operand, rounding included. So its own bounds are among four
  // corners.
  bool is_surely_finite(std::vector<float> bounds) const {
    for (Index at = 0; at < scalar_count; ++at) bounds.insert(bounds.end(), 2, scalars[at]);
    for (auto [operation, a, b, held, other, follows] : steps) {
      Vector left, right;
      for (Index at = 0; at < kLanes; ++at)
        left[at] = bounds[2 * a + at % 2], right[at] = bounds[2 * b + at / 2 % 2];
      Bounds corners;
      with_operation(operation, [&](auto f) { corners.take(f(left, right)); });
      if (operation == kDivide && !(bounds[2 * b] > 0 || bounds[2 * b + 1] < 0)) corners.take(splat(NAN));
      bounds.resize(bounds.size() + 2);
      corners.write(&bounds.back() - 1);
      if (float& low = *(&bounds.back() - 1); operation == kMultiply && a == b && low < 0) low = 0;
    }
    return std::isfinite(bounds[2 * results[0]]);
  }
};

// Runs `task(range, found)` on parts of `size` numbers, and writes the bounds of all that the tasks have
// found.
template <class F>
void find_bounds(Call& call, Index size, Index count, float* pairs, F task) {
  std::vector<Bounds> all(count);
  std::mutex lock;
  call.share(divide_up(size, kStripLength), count * kStripLength * kCostOfMemory, [&](Range strips) {
    std::vector<Bounds> found(count);
    task(Range{strips.start * kStripLength, std::min(strips.stop * kStripLength, size)}, found.data());
    std::lock_guard<std::mutex> held(lock);
    for (Index at = 0; at < count; ++at) {
      for (Vector each : {found[at].lows, found[at].highs, found[at].lows + found[at].spoilers})
        all[at].take(each);
    }
  });
  for (Index at = 0; at < count; ++at) all[at].write(pairs + 2 * at);
}

}  // namespace

// Whether the formula would make a value of the weight NaN or infinite. It takes the bounds of each array, or
// NaN for those that it must find. Only if they prove nothing is the formula tried.
FUNNET_KERNEL(formula_spoils) {
  const Formula formula(call);
  const float* known = call.input(Index(formula.arrays.size()), 2);
  bool* spoils = call.output<bool>();
  std::vector<float> bounds(known, known + 2 * formula.arrays.size());
  for (std::size_t at = 0; at < formula.arrays.size(); ++at) {
    if (!std::isnan(bounds[2 * at])) continue;
    find_bounds(call, formula.size, 1, &bounds[2 * at],
                [array = formula.arrays[at]](Range own, Bounds* found) {
                  Bounds seen;
                  for (; own.size() >= kLanes; own.start += kLanes) seen.take(load(array + own.start));
                  for (; own.size() > 0; ++own.start) seen.take(splat(array[own.start]));
                  *found = seen;
                });
  }
  std::atomic<bool> is_spoiled{false};
  Index to_try = formula.is_surely_finite(bounds) ? 0 : formula.size;
  call.share(to_try, formula.arrays.size() * kCostOfMemory, [&](Range own) {
    formula.for_strips(own, [&](Index, Index count, const float* const* values) {
      const float *old = values[0], *weight = values[formula.results[0]];
      if (all_finite(weight, count)) return;
      for (Index j = 0; j < count; ++j) {
        if (!std::isfinite(weight[j]) && weight[j] != old[j]) is_spoiled = true;
      }
    });
  });
  *spoils = is_spoiled;
}

// Writes the results in place, and gives their bounds. Unless it `is_wanted`, it leaves all as it is.
FUNNET_KERNEL(formula) {
  const Formula formula(call);
  const bool is_wanted = *call.input<bool>();
  const Index results = formula.results.size();
  std::vector<float*> outputs;
  for (Index at = 0; at < results; ++at) outputs.push_back(call.output_in_place<float>());
  float* bounds = call.output(results, 2);
  find_bounds(call, is_wanted ? formula.size : 0, results, bounds, [&](Range own, Bounds* found) {
    formula.for_strips(own, [&](Index start, Index count, const float* const* values) {
      for (Index at = 0; at < results; ++at) {
        const float* from = values[formula.results[at]];
        Bounds seen = found[at];
        for_vectors(count, [&, to = outputs[at] + start](Index j, Index lanes) {
          seen.take(load(from + j));
          store(to + j, load(from + j), lanes);
        });
        found[at] = seen;
      }
    });
  });
}

}  // namespace funnet

// The whole time loop of a recurrent layer in one call. Arrays are (time, batch, features).
//
// Sequences never meet, so each thread takes a few of them from the first step to the last, and waits for
// no other. The hidden kernel is packed once. A step that is not `real` leaves the state as it is.
#include "call.h"
#include "cells.h"
#include "multiply.h"
#include "scratch.h"

namespace funnet {
namespace {

template <class Cell>
struct Loop {
  Index time = kAny, batch = kAny, features = kAny, width = kAny;
  const float* hidden_kernel;
  const bool* real;

  explicit Loop(Call& call)
      : hidden_kernel(call.input(features, width)), real(call.input<bool>(time, batch)) {
    require(width == Cell::kGates * features, "the hidden kernel must have a block of columns for each gate");
  }

  // Every task reads the whole kernel at each step, so there are no more tasks than threads.
  void for_sequences(Call& call, const std::function<void(Range)>& task) const {
    Index tasks = std::min({batch, call.threads(), call.tasks_for(time * batch * features * width)});
    call.parallel(tasks, [&](Index at) { task(part_of(batch, at, tasks)); });
  }
};

// The kernel may only just fit the cache. Each step takes its panels in the opposite order from the step
// before, so it starts with those that are surely still there.
void multiply_to_and_fro(Index step, Index rows, Index depth, Index columns, Left left, Right kernel,
                         Result result) {
  Index panels = divide_up(columns, kPanel);
  for (Index turn = 0; turn < panels; ++turn) {
    Index panel = step % 2 ? panels - 1 - turn : turn, column = panel * kPanel;
    multiply(rows, depth, std::min(kPanel, columns - column), left,
             {kernel.data + panel * kernel.panel_step, kernel.row_step},
             {result.data + column, result.rows, result.is_added_to,
              result.bias ? result.bias + column : nullptr});
  }
}

template <class Cell>
void forward_in_time(Call& call) {
  const Loop<Cell> loop(call);
  const Index time = loop.time, batch = loop.batch, features = loop.features, width = loop.width;
  const float* hidden_bias = call.input(width);
  const float* a = call.input(time, batch, width);
  const float* first[Cell::kStates];
  float *last[Cell::kStates], *states[Cell::kStates], *caches[Cell::kCached];
  for (auto& array : first) array = call.input(batch, features);
  for (auto& array : last) array = call.output(batch, features);
  for (auto& array : states) array = call.output(time, batch, features);
  for (auto& array : caches) array = call.output(time, batch, features);

  for (Index s = 0; s < Cell::kStates; ++s) std::copy_n(first[s], batch * features, last[s]);
  Scratch room(packed_size(features, width));
  Right kernel = pack(features, width, {loop.hidden_kernel, width, 1}, room);
  Offsets h_rows = evenly(batch, features), h_columns = evenly(features, 1), b_rows = evenly(batch, width);
  loop.for_sequences(call, [&](Range own) {
    Scratch b(own.size() * width);
    for (Index t = 0; t < time; ++t) {
      multiply_to_and_fro(t, own.size(), features, width, {last[0], &h_rows[own.start], h_columns.data()},
                          kernel, {b, b_rows.data(), false, hidden_bias});
      for (Index n = own.start; n < own.stop; ++n) {
        Index now = t * batch + n;
        for_vectors(features, [&](Index j, Index lanes) FUNNET_INLINE {
          Vector own_a[Cell::kGates], own_b[Cell::kGates], state[Cell::kStates], cache[Cell::kCached];
          for (Index gate = 0; gate < Cell::kGates; ++gate) {
            own_a[gate] = load(a + now * width + gate * features + j, lanes);
            own_b[gate] = load(b + (n - own.start) * width + gate * features + j, lanes);
          }
          for (Index s = 0; s < Cell::kStates; ++s) {
            state[s] = load(last[s] + n * features + j, lanes);
            store(states[s] + now * features + j, state[s], lanes);
          }
          Cell::step(own_a, own_b, state, cache);
          for (Index c = 0; c < Cell::kCached; ++c) store(caches[c] + now * features + j, cache[c], lanes);
          if (!loop.real[now]) return;
          for (Index s = 0; s < Cell::kStates; ++s) store(last[s] + n * features + j, state[s], lanes);
        });
      }
    }
  });
}

template <class Cell>
void back_in_time(Call& call) {
  const Loop<Cell> loop(call);
  const Index time = loop.time, batch = loop.batch, features = loop.features, width = loop.width;
  const float *states[Cell::kStates], *caches[Cell::kCached], *dlast[Cell::kStates];
  float* dfirst[Cell::kStates];
  for (auto& array : states) array = call.input(time, batch, features);
  for (auto& array : caches) array = call.input(time, batch, features);
  const float* dy = call.input(time, batch, features);
  for (auto& array : dlast) array = call.input(batch, features);
  for (auto& array : dfirst) array = call.output(batch, features);
  float* da = call.output(time, batch, width);
  float* db = Cell::kHasOwnDb ? call.output(time, batch, width) : da;

  for (Index s = 0; s < Cell::kStates; ++s) std::copy_n(dlast[s], batch * features, dfirst[s]);
  Scratch room(packed_size(width, features));
  Right kernel = pack(width, features, {loop.hidden_kernel, 1, width}, room);
  Offsets db_columns = evenly(width, 1);
  loop.for_sequences(call, [&](Range own) {
    Offsets db_rows, dh_rows;  // Those of the sequences whose step is real.
    for (Index t = time - 1; t >= 0; --t) {
      db_rows.clear();
      dh_rows.clear();
      for (Index n = own.start; n < own.stop; ++n) {
        Index now = t * batch + n;
        bool is_real = loop.real[now];
        for_vectors(features, [&](Index j, Index lanes) FUNNET_INLINE {
          Vector state[Cell::kStates], dstate[Cell::kStates], cache[Cell::kCached];
          Vector own_da[Cell::kGates] = {}, own_db[Cell::kGates] = {};
          for (Index s = 0; s < Cell::kStates; ++s) {
            state[s] = load(states[s] + now * features + j, lanes);
            dstate[s] = load(dfirst[s] + n * features + j, lanes);
          }
          for (Index c = 0; c < Cell::kCached; ++c) cache[c] = load(caches[c] + now * features + j, lanes);
          dstate[0] += load(dy + now * features + j, lanes);
          if (is_real) Cell::step_back(state, cache, dstate, own_da, own_db);
          for (Index s = 0; s < Cell::kStates; ++s) store(dfirst[s] + n * features + j, dstate[s], lanes);
          for (Index gate = 0; gate < Cell::kGates; ++gate) {
            store(da + now * width + gate * features + j, own_da[gate], lanes);
            if (Cell::kHasOwnDb) store(db + now * width + gate * features + j, own_db[gate], lanes);
          }
        });
        if (!is_real) continue;
        db_rows.push_back(now * width);
        dh_rows.push_back(n * features);
      }
      multiply_to_and_fro(t, db_rows.size(), width, features, {db, db_rows.data(), db_columns.data()}, kernel,
                          {dfirst[0], dh_rows.data(), true});
    }
  });
}

// The number of gates tells the cells apart.
template <class F>
void with_cell(Call& call, F f) {
  Index gates = call.setting("gates");
  if (gates == Rnn::kGates) return f(Rnn());
  if (gates == Gru::kGates) return f(Gru());
  require(gates == Lstm::kGates, "a cell has 1, 3 or 4 gates");
  f(Lstm());
}

}  // namespace

FUNNET_KERNEL(time_loop) {
  with_cell(call, [&](auto cell) { forward_in_time<decltype(cell)>(call); });
}

FUNNET_KERNEL(time_loop_gradients) {
  with_cell(call, [&](auto cell) { back_in_time<decltype(cell)>(call); });
}

}  // namespace funnet

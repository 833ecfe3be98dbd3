// One step of each recurrent cell on one vector of features, forward and back, as in layers/recurrent.py.
//
// `a` and `b` are the two products with their biases, a vector for each gate. `step` moves the state on and
// fills the cache. `step_back` turns the gradient of the new state into that of the old, leaving out the way
// through `b`, and gives `da`, and `db` if the cell has one of its own.
#pragma once

#include "functions.h"

namespace funnet {

struct Rnn {
  static constexpr Index kGates = 1, kStates = 1, kCached = 1;
  static constexpr bool kHasOwnDb = false;

  FUNNET_INLINE static void step(const Vector* a, const Vector* b, Vector* state, Vector* cache) {
    state[0] = cache[0] = tanh(a[0] + b[0]);
  }

  FUNNET_INLINE static void step_back(const Vector*, const Vector* cache, Vector* dstate, Vector* da,
                                      Vector*) {
    da[0] = dstate[0] * (1 - cache[0] * cache[0]);
    dstate[0] = Vector{};
  }
};

struct Lstm {
  static constexpr Index kGates = 4, kStates = 2, kCached = 5;
  static constexpr bool kHasOwnDb = false;

  FUNNET_INLINE static void step(const Vector* a, const Vector* b, Vector* state, Vector* cache) {
    Vector i = cache[0] = sigmoid(a[0] + b[0]);
    Vector f = cache[1] = sigmoid(a[1] + b[1]);
    Vector g = cache[2] = tanh(a[2] + b[2]);
    Vector o = cache[3] = sigmoid(a[3] + b[3]);
    state[1] = f * state[1] + i * g;
    Vector tanh_c = cache[4] = tanh(state[1]);
    state[0] = o * tanh_c;
  }

  FUNNET_INLINE static void step_back(const Vector* state, const Vector* cache, Vector* dstate, Vector* da,
                                      Vector*) {
    Vector i = cache[0], f = cache[1], g = cache[2], o = cache[3], tanh_c = cache[4];
    Vector dh = dstate[0], dc = dstate[1] + dh * o * (1 - tanh_c * tanh_c);
    da[0] = dc * g * i * (1 - i);
    da[1] = dc * state[1] * f * (1 - f);
    da[2] = dc * i * (1 - g * g);
    da[3] = dh * tanh_c * o * (1 - o);
    dstate[0] = Vector{};
    dstate[1] = dc * f;
  }
};

struct Gru {
  static constexpr Index kGates = 3, kStates = 1, kCached = 4;
  static constexpr bool kHasOwnDb = true;

  FUNNET_INLINE static void step(const Vector* a, const Vector* b, Vector* state, Vector* cache) {
    Vector r = cache[0] = sigmoid(a[0] + b[0]);
    Vector z = cache[1] = sigmoid(a[1] + b[1]);
    Vector n = cache[2] = tanh(a[2] + r * b[2]);
    cache[3] = b[2];
    state[0] = (1 - z) * n + z * state[0];
  }

  FUNNET_INLINE static void step_back(const Vector* state, const Vector* cache, Vector* dstate, Vector* da,
                                      Vector* db) {
    Vector r = cache[0], z = cache[1], n = cache[2], b_n = cache[3], dh = dstate[0];
    da[2] = dh * (1 - z) * (1 - n * n);
    db[2] = da[2] * r;
    da[0] = db[0] = da[2] * b_n * r * (1 - r);
    da[1] = db[1] = dh * (state[0] - n) * z * (1 - z);
    dstate[0] = dh * z;
  }
};

}  // namespace funnet

// Working memory. Each thread keeps what it has used, since fresh pages cost more than a small kernel.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#include "simd.h"

namespace funnet {

struct Allocation {
  struct Free {
    void operator()(void* data) const { ::operator delete(data, std::align_val_t(64)); }
  };
  std::unique_ptr<void, Free> data;
  Index bytes = 0;
};

// Scratch is given back in the reverse of the order in which it was taken, so a stack serves.
inline thread_local std::vector<Allocation> spare_allocations;

// Room for `count` values, aligned and not cleared, until the end of the scope.
template <class T = float>
class Scratch {
 public:
  explicit Scratch(Index count) : count_(count) {
    if (!spare_allocations.empty()) {
      own_ = std::move(spare_allocations.back());
      spare_allocations.pop_back();
    }
    if (Index bytes = count * sizeof(T); !own_.data || own_.bytes < bytes) {
      own_.data.reset(::operator new(bytes, std::align_val_t(64)));
      own_.bytes = bytes;
    }
  }

  ~Scratch() {
    if (own_.bytes <= kMostKept) spare_allocations.push_back(std::move(own_));
  }

  operator T*() const { return static_cast<T*>(own_.data.get()); }
  void clear() { std::fill_n(static_cast<T*>(*this), count_, T{}); }

 private:
#if defined(FUNNET_SANITIZE)
  static constexpr Index kMostKept = -1;  // Each allocation then has its exact size.
#else
  static constexpr Index kMostKept = 16 << 20;
#endif
  Allocation own_;
  Index count_;
};

}  // namespace funnet

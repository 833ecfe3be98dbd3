// Working memory. Each thread keeps what it has used, since fresh pages cost more than a small kernel.
#pragma once

#include <array>
#include <memory>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "call.h"

namespace funnet {

// XLA gets its large arrays anew from the system for every call. Linux then fills in a page at a time, as it
// is first written, and is ten times as quick with pages of 2 MB. NumPy asks for those in the same way.
inline void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kPage = 2 << 20;
  if (bytes < kPage / 2) return;
  std::uintptr_t start = std::uintptr_t(data) / kPage * kPage, stop = std::uintptr_t(data) + bytes;
  madvise(reinterpret_cast<void*>(start), (stop - start + kPage - 1) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

struct Allocation {
  struct Free {
    void operator()(void* data) const { ::operator delete(data, std::align_val_t(64)); }
  };
  std::unique_ptr<void, Free> data;
  Index bytes = 0;
};

// Scratch is given back in the reverse of the order in which it was taken, so a stack serves. Its size is
// fixed, so that giving back cannot fail.
inline thread_local std::array<Allocation, 24> spare_allocations;
inline thread_local std::size_t spare_count = 0;

// Room for `count` values, aligned and not cleared, until the end of the scope.
template <class T = float>
class Scratch {
 public:
  explicit Scratch(Index count) : count_(count) {
    require(count >= 0 && count <= kMostElements, "it would need too much memory");
    if (spare_count > 0) own_ = std::move(spare_allocations[--spare_count]);
    if (Index bytes = count * sizeof(T); !own_.data || own_.bytes < bytes) {
      own_.data.reset(::operator new(bytes, std::align_val_t(64)));
      own_.bytes = bytes;
      if (bytes > 4 << 20) ask_for_huge_pages(own_.data.get(), bytes);
    }
  }

  ~Scratch() {
    if (own_.bytes <= kMostKept && spare_count < spare_allocations.size()) {
      spare_allocations[spare_count++] = std::move(own_);
    }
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

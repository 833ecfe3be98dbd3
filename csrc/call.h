// What a kernel is given: its arrays, its settings and the threads. Only xla.cc knows where they come from.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace funnet {

using Index = std::int64_t;

// A size that is not known yet. The first array that has it decides it.
constexpr Index kAny = -1;

inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

// No array may have more elements, so that sums of sizes and their small multiples cannot overflow.
constexpr Index kMostElements = Index(1) << 40;

// The product of some sizes. It is refused if it would be too large without its zeros.
inline Index product_of(const Index* sizes, Index count) {
  Index product = 1;
  for (const Index* size = sizes; size != sizes + count; ++size) {
    require(*size <= kMostElements / product, "its sizes are too large");
    product *= std::max<Index>(*size, 1);
  }
  return std::count(sizes, sizes + count, 0) ? 0 : product;
}

inline Index product_of(std::initializer_list<Index> sizes) {
  return product_of(sizes.begin(), sizes.size());
}

enum class Type { kFloat32, kInt32, kInt8, kBool, kOther };

template <class T>
constexpr Type kTypeOf = std::is_same_v<T, float>          ? Type::kFloat32
                         : std::is_same_v<T, std::int32_t> ? Type::kInt32
                         : std::is_same_v<T, std::int8_t>  ? Type::kInt8
                                                           : Type::kBool;

enum class Role { kInput, kOutput };

struct Array {
  void* data;
  Type type;
  const Index* shape;
  Index rank;
};

// The indices from `start` up to `stop`.
struct Range {
  Index start, stop;
  Index size() const { return stop - start; }
};

// One of `parts` nearly equal parts of `count` indices, cut at multiples of `unit`.
inline Range part_of(Index count, Index part, Index parts, Index unit = 1) {
  Index units = (count + unit - 1) / unit;
  return {std::min(count, units * part / parts * unit), std::min(count, units * (part + 1) / parts * unit)};
}

class Call {
 public:
  // Runs the kernel that has this name.
  void run(std::string_view name);

  // The next input or output. It is refused unless it has this type and these sizes.
  template <class T = float, class... Sizes>
  const T* input(Sizes&&... sizes) {
    return checked<T>(Role::kInput, inputs_, sizes...);
  }

  template <class T = float, class... Sizes>
  T* output(Sizes&&... sizes) {
    return checked<T>(Role::kOutput, outputs_, sizes...);
  }

  // The next input, which has the shape of the first, of any rank. XLA would copy an array to reshape it and
  // write over it. `size` is set to the number of its elements.
  const float* input_like_the_first(Index& size) {
    Array first = array(Role::kInput, 0), own = array(Role::kInput, inputs_++);
    require(own.type == Type::kFloat32 &&
                std::equal(own.shape, own.shape + own.rank, first.shape, first.shape + first.rank),
            "its arrays must be float32, and of one shape");
    size = product_of(own.shape, own.rank);
    return static_cast<const float*>(own.data);
  }

  // The next output, which is the input with the same number.
  template <class T>
  T* output_in_place() {
    Array input = array(Role::kInput, outputs_), own = array(Role::kOutput, outputs_++);
    require(own.data == input.data, "it must be called in place");
    return static_cast<T*>(own.data);
  }

  // An array, with no check. An input may come in a stack, if "in_stacks" names another that has its number.
  Array array(Role role, Index number);

  // Every setting is a list of whole numbers, none of them negative.
  virtual Index setting(const char* name, Index at = 0) = 0;

  // Runs `task(0)` to `task(count - 1)` in any order, on any threads. Whatever is summed must therefore be
  // summed in parts that the shapes alone decide, or the bits would depend on the number of threads.
  virtual void parallel(Index count, const std::function<void(Index)>& task);
  virtual Index threads() = 0;

  // How many tasks are worth making of work that costs about this many multiplications.
  Index tasks_for(Index cost) {
    return threads() == 1 ? 1 : std::clamp<Index>(cost / 150'000, 1, 4 * threads());
  }

  // Shares `count` items that cost this much each among the threads, a range at a time.
  void share(Index count, Index cost, const std::function<void(Range)>& task) {
    Index tasks = std::min(count, tasks_for(count * cost));
    parallel(tasks, [&](Index at) { task(part_of(count, at, tasks)); });
  }

 protected:
  ~Call() = default;

  virtual Array buffer(Role role, Index number) = 0;

  // Has another thread run `work`, sooner or later.
  virtual void schedule(std::function<void()> work) = 0;

 private:
  static bool fits(const Index& size, Index given) { return size == given; }
  static bool fits(Index& size, Index given) { return (size = size == kAny ? given : size) == given; }

  template <class T, class... Sizes>
  T* checked(Role role, Index& number, Sizes&... sizes) {
    Array given = array(role, number);
    const Index* shape = given.shape;
    if (given.type != kTypeOf<T> || given.rank != sizeof...(sizes) || !(fits(sizes, *shape++) && ...)) {
      refuse(given, role, number, {sizes...});
    }
    product_of(given.shape, given.rank);
    ++number;
    return static_cast<T*>(given.data);
  }

  [[noreturn]] static void refuse(Array given, Role role, Index number, std::initializer_list<Index> needed);

  Index inputs_ = 0, outputs_ = 0;
};

// Reading or writing one float in memory takes about as long as this many multiplications.
constexpr Index kCostOfMemory = 16;

// A kernel makes itself known by name with `FUNNET_KERNEL(name) { ... }`.
bool add_kernel(const char* name, void (*kernel)(Call&));

#define FUNNET_KERNEL(name)                                \
  void name(Call& call);                                   \
  const bool name##_is_added = add_kernel(#name, &(name)); \
  void name(Call& call)

}  // namespace funnet

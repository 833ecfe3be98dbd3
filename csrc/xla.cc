// The one handler that XLA calls. It finds a kernel by name, and lends it XLA's arrays and threads.
#include <atomic>
#include <map>
#include <memory>
#include <string_view>
#include <thread>
#include <vector>

#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace funnet {
namespace {

namespace ffi = xla::ffi;

std::map<std::string_view, void (*)(Call&)>& kernels() {
  static std::map<std::string_view, void (*)(Call&)> by_name;
  return by_name;
}

// Tasks that threads take one at a time. The caller takes them too, so it never waits for a busy pool.
// A helper may arrive after the call has returned. It then finds no task, and never touches `task`.
//
// Each thread starts on a stretch of its own, the caller on the first, and only then helps with the others.
// So from one operation to the next, it tends to meet the part of an array that is already in its cache.
struct Job {
  struct alignas(64) Stretch {
    std::atomic<Index> taken{0};
  };

  const std::function<void(Index)>& task;
  const Index count, threads;
  std::vector<Stretch> stretches;
  std::atomic<Index> finished{0};
  std::atomic<bool> is_out_of_memory{false};

  Job(const std::function<void(Index)>& task, Index count, Index threads)
      : task(task), count(count), threads(threads), stretches(threads) {}

  void work(Index own_number) {
    for (Index turn = 0; turn < threads; ++turn) {
      Index number = (own_number + turn) % threads;
      Range stretch = part_of(count, number, threads);
      for (Index at; (at = stretch.start + stretches[number].taken++) < stretch.stop; ++finished) {
        try {
          task(at);
        } catch (const std::bad_alloc&) {
          is_out_of_memory = true;
        }
      }
    }
  }
};

class XlaCall final : public Call {
 public:
  XlaCall(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
          ffi::Dictionary settings)
      : pool_(pool), inputs_(inputs), outputs_(outputs), settings_(settings) {}

  Index setting(const char* name, Index at) override {
    auto values = settings_.get<ffi::Span<const Index>>(name);
    if (!values || at >= Index(values->size()) || (*values)[at] < 0 || (*values)[at] > INT32_MAX) {
      throw std::invalid_argument(std::string("the setting ") + name + " is missing or out of range");
    }
    return (*values)[at];
  }

  Index threads() override { return std::max<Index>(pool_.num_threads(), 1); }

  void parallel(Index count, const std::function<void(Index)>& task) override {
    if (count == 1) return task(0);
    auto job = std::make_shared<Job>(task, count, std::min(count, threads()));
    for (Index helper = 1; helper < job->threads; ++helper)
      pool_.Schedule([job, helper] { job->work(helper); });
    job->work(0);
    while (job->finished < count) std::this_thread::yield();
    if (job->is_out_of_memory) throw std::bad_alloc();
  }

  Array array(Role role, Index at) override {
    bool is_output = role == Role::kOutput;
    require(at < Index(is_output ? outputs_.size() : inputs_.size()), "an array is missing");
    ffi::AnyBuffer buffer =
        is_output ? *outputs_.get<ffi::AnyBuffer>(at).value() : inputs_.get<ffi::AnyBuffer>(at).value();
    ffi::DataType given = buffer.element_type();
    Type type = given == ffi::F32    ? Type::kFloat32
                : given == ffi::S32  ? Type::kInt32
                : given == ffi::S8   ? Type::kInt8
                : given == ffi::PRED ? Type::kBool
                                     : Type::kOther;
    return {buffer.untyped_data(), type, buffer.dimensions().begin(), Index(buffer.dimensions().size())};
  }

 private:
  ffi::ThreadPool pool_;
  ffi::RemainingArgs inputs_;
  ffi::RemainingRets outputs_;
  ffi::Dictionary settings_;
};

ffi::Error run(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
               ffi::Dictionary settings) {
  auto given = settings.get<std::string_view>("kernel");
  std::string_view name = given ? *given : "";
  try {
    auto found = kernels().find(name);
    require(found != kernels().end(), "there is no such kernel; install funnet again to rebuild them");
    XlaCall call(pool, inputs, outputs, settings);
    found->second(call);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument("funnet's kernel " + std::string(name) + ": " + error.what());
  }
}

std::string shown(const Index* shape, Index rank) {
  std::string text;
  for (Index axis = 0; axis < rank; ++axis) {
    text += (axis ? ", " : "") + (shape[axis] == kAny ? "any" : std::to_string(shape[axis]));
  }
  return "(" + text + ")";
}

}  // namespace

bool add_kernel(const char* name, void (*kernel)(Call&)) { return kernels().emplace(name, kernel).second; }

void Call::refuse(Array given, Role role, Index number, std::initializer_list<Index> needed) {
  std::string wanted = shown(needed.begin(), needed.size()), found = shown(given.shape, given.rank);
  std::string fault =
      wanted == found ? " has the wrong dtype" : " must have shape " + wanted + ", not " + found;
  throw std::invalid_argument((role == Role::kInput ? "input " : "output ") + std::to_string(number) + fault);
}

}  // namespace funnet

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    funnet_handler, funnet::run,
    xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

// How many of the instruction sets portable, avx2 and avx512 this processor has.
extern "C" int funnet_instruction_sets() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  return __builtin_cpu_supports("avx512f") ? 3 : 2;
#else
  return 1;
#endif
}

#pragma GCC visibility pop

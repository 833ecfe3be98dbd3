// The one handler that XLA calls. It lends a kernel XLA's arrays and threads.
#include "call.h"
#include "scratch.h"
#include "xla/ffi/api/ffi.h"

namespace funnet {
namespace {

namespace ffi = xla::ffi;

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

  void schedule(std::function<void()> work) override { pool_.Schedule(std::move(work)); }

  Array buffer(Role role, Index at) override {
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
    for (std::size_t at = 0; at < outputs.size(); ++at) {
      ffi::AnyBuffer output = *outputs.get<ffi::AnyBuffer>(at).value();
      ask_for_huge_pages(output.untyped_data(), output.size_bytes());
    }
    XlaCall(pool, inputs, outputs, settings).run(name);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument("funnet's kernel " + std::string(name) + ": " + error.what());
  }
}

}  // namespace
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

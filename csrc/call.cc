// The parts of a call that do not depend on where it comes from: kernels by name, errors and threads.
#include "call.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace funnet {
namespace {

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
  std::mutex lock;
  std::condition_variable has_ended;
  std::exception_ptr error;

  Job(const std::function<void(Index)>& task, Index count, Index threads)
      : task(task), count(count), threads(threads), stretches(threads) {}

  void work(Index own_number) noexcept {
    Index done = 0;
    for (Index turn = 0; turn < threads; ++turn) {
      Index number = (own_number + turn) % threads;
      Range stretch = part_of(count, number, threads);
      for (Index at; (at = stretch.start + stretches[number].taken++) < stretch.stop; ++done) {
        try {
          task(at);
        } catch (...) {
          std::lock_guard<std::mutex> held(lock);
          error = std::current_exception();
        }
      }
    }
    if (done == 0 || (finished += done) < count) return;
    std::lock_guard<std::mutex> held(lock);
    has_ended.notify_one();
  }

  // Waking up takes longer than a small kernel does, so the caller sleeps only after a short while.
  void wait() {
    auto bedtime = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
    while (finished < count && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
    if (finished == count) return;
    std::unique_lock<std::mutex> held(lock);
    has_ended.wait(held, [&] { return finished == count; });
  }
};

std::string shown(const Index* shape, Index rank) {
  std::string text;
  for (Index axis = 0; axis < rank; ++axis) {
    text += (axis ? ", " : "") + (shape[axis] == kAny ? "any" : std::to_string(shape[axis]));
  }
  return "(" + text + ")";
}

}  // namespace

bool add_kernel(const char* name, void (*kernel)(Call&)) { return kernels().emplace(name, kernel).second; }

void Call::run(std::string_view name) {
  auto found = kernels().find(name);
  require(found != kernels().end(), "there is no such kernel; install funnet again to rebuild them");
  inputs_ = outputs_ = 0;
  found->second(*this);
}

Array Call::array(Role role, Index number) {
  Array own = buffer(role, number);
  Index at = role == Role::kInput ? setting("in_stacks", number) : 0;
  if (at <= number) return own;
  Index block = *checked<std::int32_t>(role, at);
  require(own.type == Type::kFloat32 && own.rank && block >= 0 && block < own.shape[0],
          "there is no such block");
  return {static_cast<float*>(own.data) + block * product_of(own.shape + 1, own.rank - 1), own.type,
          own.shape + 1, own.rank - 1};
}

void Call::parallel(Index count, const std::function<void(Index)>& task) {
  if (count == 1) return task(0);
  auto job = std::make_shared<Job>(task, count, std::min(count, threads()));
  try {
    for (Index helper = 1; helper < job->threads; ++helper) schedule([job, helper] { job->work(helper); });
  } catch (const std::bad_alloc&) {  // The threads that did start do all the work.
  }
  job->work(0);
  job->wait();
  if (job->error) std::rethrow_exception(job->error);
}

void Call::refuse(Array given, Role role, Index number, std::initializer_list<Index> needed) {
  std::string wanted = shown(needed.begin(), needed.size()), found = shown(given.shape, given.rank);
  std::string fault =
      wanted == found ? " has the wrong dtype" : " must have shape " + wanted + ", not " + found;
  throw std::invalid_argument((role == Role::kInput ? "input " : "output ") + std::to_string(number) + fault);
}

}  // namespace funnet

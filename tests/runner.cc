// Runs one kernel without XLA, for tests/runner.py: under a sanitiser or an emulator, and with any pool.
//
// Standard input has the call in words, a newline, and the bytes of the inputs. Standard output gets the
// bytes of the outputs, then a line with the nanoseconds of the tasks of each parallel loop, and last those
// of the call.
#include <chrono>
#include <iostream>
#include <map>
#include <sstream>
#include <thread>
#include <vector>

#include "call.h"

using namespace funnet;

Index now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

Index number() {
  Index value = 0;
  std::cin >> value;
  return value;
}

std::vector<Index> numbers() {
  std::vector<Index> values(number());
  for (Index& value : values) value = number();
  return values;
}

struct Runner final : Call {
  struct Buffer {
    Index type = number(), written_over = number();
    std::vector<char> bytes = std::vector<char>(number());
    std::vector<Index> shape = numbers();
  };
  // A mock pool claims to have its threads, but the caller times every task, or only counts them.
  enum Pool { kReal, kTimed, kCounted };
  Index thread_count = number(), pool = number(), inputs = number();
  std::vector<Buffer> buffers = std::vector<Buffer>(number());
  std::map<std::string, std::vector<Index>> settings;
  std::vector<std::thread> helpers;
  std::ostringstream times;

  ~Runner() {
    for (std::thread& helper : helpers) helper.join();
  }

  std::vector<char>& bytes_of(Buffer& own) {
    return (own.written_over < 0 ? own : buffers[own.written_over]).bytes;
  }
  Index setting(const char* name, Index at) override { return settings.at(name).at(at); }
  Index threads() override { return thread_count; }

  Array buffer(Role role, Index at) override {
    Buffer& own = buffers.at(role == Role::kOutput ? inputs + at : at);
    return {bytes_of(own).data(), Type(own.type), own.shape.data(), Index(own.shape.size())};
  }

  void schedule(std::function<void()> work) override { helpers.emplace_back(std::move(work)); }

  void parallel(Index count, const std::function<void(Index)>& task) override {
    if (pool == kReal) return Call::parallel(count, task);
    for (Index at = 0, began = now(); at < count; ++at, began = now()) {
      if (pool == kTimed) task(at);
      times << now() - began << " ";
    }
    times << "\n";
  }
};

int main(int, char** arguments) try {
  Runner call;
  for (std::string name; std::cin >> name && name != ".";) call.settings[name] = numbers();
  std::cin.get();
  for (Index at = 0; at < call.inputs; ++at)
    std::cin.read(call.buffers[at].bytes.data(), call.buffers[at].bytes.size());
  if (call.pool == Runner::kTimed) call.run(arguments[1]);  // The first run also pays for fresh memory.
  call.times.str("");
  Index began = now();
  call.run(arguments[1]);
  call.times << now() - began;
  for (std::size_t at = call.inputs; at < call.buffers.size(); ++at) {
    std::cout.write(call.bytes_of(call.buffers[at]).data(), call.bytes_of(call.buffers[at]).size());
  }
  std::cout << call.times.str();
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 1;
}

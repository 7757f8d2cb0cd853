// The entry points that _devguard/simulator/runtime.py calls through ctypes.
#include <ATen/core/Generator.h>
#include <c10/util/ScopeExit.h>

#include "guard/simulator/accounts.h"
#include "guard/simulator/captures.h"
#include "guard/simulator/device.h"
#include "guard/simulator/generator.h"
#include "guard/simulator/memory.h"
#include "guard/simulator/operators.h"
#include "guard/simulator/recording.h"

namespace devguard::simulator {
namespace {

using Graph = std::shared_ptr<Recording>;

// Returns null, or the reason for a failure.
const char* FailureOf(const auto& work) noexcept {
  thread_local std::string reason;
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    reason = error.what_without_backtrace();
  } catch (const std::exception& error) {
    reason = error.what();
  }
  return reason.c_str();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void devguard_simulator_install(int count, const SimulatorSink* sink) noexcept {
  InstallDevices(count, *sink);
}

void devguard_simulator_set_default_generator(c10::GeneratorImpl* generator) noexcept {
  SetDefaultGenerator(
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator)));
}

// Makes the handle, which a torch.Generator object holds, that of a new simulated generator.
void devguard_simulator_replace_generator(at::Generator* handle, int gpu) noexcept {
  *handle = NewGenerator({c10::kCUDA, static_cast<c10::DeviceIndex>(gpu)});
}

Account* devguard_simulator_account(int gpu) noexcept {
  return &AccountOf(static_cast<c10::DeviceIndex>(gpu));
}

// Returns false if memory runs out.
bool devguard_simulator_resize(c10::StorageImpl* storage, size_t bytes) noexcept {
  try {
    Resize(*storage, bytes);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

const char* devguard_simulator_adopt_operators() noexcept { return FailureOf(AdoptOperators); }

Graph* devguard_simulator_new_graph() noexcept { return new (std::nothrow) Graph; }

void devguard_simulator_drop_graph(Graph* graph) noexcept { delete graph; }

const char* devguard_simulator_begin_capture(Graph* graph, uint64_t pool, int mode) noexcept {
  return FailureOf([&] {
    *graph = std::make_shared<Recording>();
    BeginCapture(*graph, pool, static_cast<CaptureMode>(mode));
  });
}

const char* devguard_simulator_end_capture(Graph* graph) noexcept {
  return FailureOf([&] {
    TORCH_CHECK(*graph, "Capture must end on the same stream it began on.");
    const auto undo = c10::make_scope_exit([&] { (*graph)->Undo(); });
    EndCapture(**graph);
  });
}

const char* devguard_simulator_replay(Graph* graph) noexcept {
  return FailureOf([&] { (*graph)->Replay(); });
}

bool devguard_simulator_is_capturing() noexcept {
  bool is_capturing = false;
  FailureOf([&] { is_capturing = IsCapturing(c10::kCUDA); });
  return is_capturing;
}
}
#pragma GCC visibility pop

}  // namespace devguard::simulator

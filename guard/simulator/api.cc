// The entry points that _devguard/simulator/runtime.py calls through ctypes.
#include <ATen/core/Generator.h>

#include "guard/simulator/accounts.h"
#include "guard/simulator/device.h"
#include "guard/simulator/generator.h"
#include "guard/simulator/memory.h"
#include "guard/simulator/operators.h"

namespace devguard::simulator {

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

// Returns null, or the reason for a failure.
const char* devguard_simulator_adopt_operators() noexcept {
  static std::string reason;
  try {
    AdoptOperators();
    return nullptr;
  } catch (const std::exception& error) {
    reason = error.what();
    return reason.c_str();
  }
}
}
#pragma GCC visibility pop

}  // namespace devguard::simulator

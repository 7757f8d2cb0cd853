#include "guard/simulator/ordinals.h"

#include <pthread.h>

namespace devguard::simulator {
namespace {

bool forked_after_use = false;

}  // namespace

void SetDeviceCount(int count) {
  device_count = static_cast<c10::DeviceIndex>(count);
  pthread_atfork(nullptr, nullptr, [] { forked_after_use = used; });
}

c10::Device Resolve(c10::Device device) {
  TORCH_CHECK(!forked_after_use,
              "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
              "you must use the 'spawn' start method");
  TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
  used.store(true, std::memory_order_relaxed);
  return {c10::kCUDA, device.has_index() ? device.index() : current_index};
}

}  // namespace devguard::simulator

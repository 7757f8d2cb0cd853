// Where every trampoline leads. A correct call on the GPU begins and ends in this one function:
// after torch's own work the caches are cold, so each further function would cost more than its
// instructions.
#ifndef DEVGUARD_BINDINGS_SUCCESS_PATH_H_
#define DEVGUARD_BINDINGS_SUCCESS_PATH_H_

#include <cstdint>

#include "bindings/trampolines.h"

namespace devguard {

// Why calls need more attention for now. Guarded by the GIL.
enum Alert : uint8_t {
  kUploadInFlight = 1,
  kDownloadInFlight = 2,
  kGpuBufferInFlight = 4,
  kAnyInFlight = kUploadInFlight | kDownloadInFlight | kGpuBufferInFlight,
  kChoosingGpu = 8,
  kTimingBuilds = 16,  // The timeline wants to know how long CPU tensors take to make.
  kTies = 32,
};
inline uint8_t alerts = 0;

// No C++ exception gets past it.
PyObject* Enter(PyObject* self, void* first, void* second, void* third, Hook& hook);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_SUCCESS_PATH_H_

// Names a kernel by its symbol and by the library that launches it. Thread-safe.
#ifndef DEVGUARD_GUARD_DRIVER_KERNEL_NAMES_H_
#define DEVGUARD_GUARD_DRIVER_KERNEL_NAMES_H_

namespace devguard {

// Such as "im2col of torchvision". Call it during the launch. It lasts as long as the process.
const char* NameKernel(const char* symbol);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_DRIVER_KERNEL_NAMES_H_

// Tells host addresses from device addresses without asking CUDA, which a callback must not do.
#ifndef DEVGUARD_GUARD_BASE_HOST_MEMORY_H_
#define DEVGUARD_GUARD_BASE_HOST_MEMORY_H_

#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>

namespace devguard {

// The driver reserves device addresses without access rights, so the kernel refuses to read them.
// Managed memory is readable, but reading would move its page.
inline bool IsHostReadable(const void* address) {
  const int saved = errno;
  char byte = 0;
  const iovec local{&byte, 1};
  const iovec remote{const_cast<void*>(address), 1};
  const bool readable = process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == 1;
  errno = saved;
  return readable;
}

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_HOST_MEMORY_H_

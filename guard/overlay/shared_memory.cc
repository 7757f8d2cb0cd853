// Shared memory and semaphores are real. Before glibc 2.34, some of the calls that libc makes for
// them would reach the overlay, and others would not.
#include <cstdarg>

#include "guard/overlay/lookup.h"

namespace devguard::overlay {
namespace {

template <typename Use>
int WithSegment(std::string_view name, Use use) {
  name.remove_prefix(std::min(name.find_first_not_of('/'), name.size()));
  if (name.empty() || name.find('/') != std::string_view::npos) return Fail(EINVAL);
  return use(Path("/dev/shm/", name).c_str());
}

}  // namespace

DEVGUARD_WRAP(int, shm_open, const char* name, int flags, mode_t mode) {
  return WithSegment(name, [&](const char* file) {
    return Kernel(SYS_openat, AT_FDCWD, file, flags | O_NOFOLLOW | O_CLOEXEC, mode);
  });
}

DEVGUARD_WRAP(int, shm_unlink, const char* name) {
  return WithSegment(name,
                     [](const char* file) { return Kernel(SYS_unlinkat, AT_FDCWD, file, 0); });
}

DEVGUARD_WRAP(void*, sem_open, const char* name, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  const unsigned value = (flags & O_CREAT) != 0 ? va_arg(rest, unsigned) : 0;
  va_end(rest);
  auto next = DEVGUARD_NEXT(sem_open);
  // Only a plug-in may have loaded libpthread, where the search above does not look.
  if (next == nullptr)
    next = reinterpret_cast<decltype(next)>(dlsym(dlopen("libpthread.so.0", RTLD_NOW), "sem_open"));
  const LayerBypass bypass;
  return next(name, flags, mode, value);
}

}  // namespace devguard::overlay

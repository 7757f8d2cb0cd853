#ifndef DEVGUARD_GUARD_BASE_THREADS_H_
#define DEVGUARD_GUARD_BASE_THREADS_H_

#include <sys/syscall.h>
#include <unistd.h>

namespace devguard {

// glibc 2.28, which the portable wheel is built for, has no gettid().
inline int KernelThreadId() { return static_cast<int>(syscall(SYS_gettid)); }

// Quicker. A forked child keeps its parent's.
inline int ThisThreadsId() {
  static thread_local const int id = KernelThreadId();
  return id;
}

inline bool IsMainThread() { return KernelThreadId() == getpid(); }

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_THREADS_H_

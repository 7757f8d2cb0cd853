// How the overlay stands in for libc's functions, and how it gets past its own stand-ins.
//
// The overlay enters every process of a run. It may be called before its constructor, from
// malloc's start-up, in a signal handler or after vfork. So it links nothing but libc, and looks
// paths up without allocating.
#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

// Exports a wrapper under this name of libc's. On 64-bit Linux, open64 is open, and so on.
// The assembler does it, because the headers of an older glibc define stat and others inline.
#define DEVGUARD_ALIAS(name, exported) \
  __asm__(".globl " #exported "\n.set " #exported ", wrap_" #name)

// Defines libc's `name`. In C++ it is called wrap_name, because the declarations in libc's headers
// differ between releases.
#define DEVGUARD_WRAP(result, name, ...) \
  DEVGUARD_ALIAS(name, name);            \
  extern "C" result wrap_##name(__VA_ARGS__)

// libc's own `name`, for the functions that are more than a system call.
#define DEVGUARD_NEXT(name)                                        \
  ([] {                                                            \
    static constinit std::atomic<void*> found;                     \
    if (found == nullptr) found = dlsym(RTLD_NEXT, #name);         \
    return reinterpret_cast<decltype(&wrap_##name)>(found.load()); \
  }())

namespace devguard::overlay {

static_assert(sizeof(long) == 8, "libc's struct stat must be the kernel's");

template <typename... Arguments>
int Kernel(long number, Arguments... arguments) {
  return static_cast<int>(syscall(number, arguments...));
}

inline int Fail(int error) {
  errno = error;
  return -1;
}

inline bool Refuse(int error) {
  errno = error;
  return false;
}

inline bool StatusOf(const char* file, struct stat& status, int folder = AT_FDCWD) {
  return Kernel(SYS_newfstatat, folder, file, &status, AT_SYMLINK_NOFOLLOW) == 0;
}

// One of the S_IF values, or 0 if there is no such file.
inline mode_t TypeOf(const char* file, int folder = AT_FDCWD) {
  struct stat status {};
  return StatusOf(file, status, folder) ? status.st_mode & S_IFMT : 0;
}

inline bool May(int access, const char* file) {
  return Kernel(SYS_faccessat, AT_FDCWD, file, access) == 0;
}

// Keeps errno as it was, since programs read it also after calls that succeed.
class KeptErrno {
 public:
  ~KeptErrno() { errno = error_; }

 private:
  int error_ = errno;
};

// A file that the overlay opens for itself.
class Descriptor {
 public:
  Descriptor(const char* file, int flags)
      : number_(Kernel(SYS_openat, AT_FDCWD, file, flags | O_CLOEXEC, S_IRUSR | S_IWUSR)) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    const KeptErrno kept;
    if (is_open()) Kernel(SYS_close, number_);
  }

  bool is_open() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_;
};

}  // namespace devguard::overlay

// libdevguard_overlay.so. `devguard fix` preloads it to run patched sources without writing them.
// An import hook would miss the main script, pytest's rewriting and all that reads source later.
//
// $_DEVGUARD_OVERLAY is a folder. Its files/ has each patched file under its absolute path, and its
// stems/ has an empty file for each one's name without the extension.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

using PathBuffer = char[PATH_MAX];

bool IsInOverlay(const char* folder, const char* name, size_t length, PathBuffer& found) {
  const char* overlay = getenv("_DEVGUARD_OVERLAY");
  return overlay != nullptr &&
         snprintf(found, PATH_MAX, "%s/%s/%.*s", overlay, folder, static_cast<int>(length), name) <
             PATH_MAX &&
         access(found, F_OK) == 0;
}

// Returns what to open instead, or null if the open must fail.
const char* Redirect(const char* path, bool reads, PathBuffer& buffer) {
  const char* slash = strrchr(path, '/');
  const char* name = slash != nullptr ? slash + 1 : path;
  const size_t stem = strcspn(name, ".");
  // Old bytecode would hide the patch, and new bytecode would outlive it.
  if (strstr(name, ".pyc") != nullptr)
    return stem > 0 && IsInOverlay("stems", name, stem, buffer) ? nullptr : path;
  const bool may_be_source = name[stem] == '\0' || strstr(name, ".py") != nullptr;
  PathBuffer real;
  struct stat status {};
  const bool patched = reads && may_be_source && realpath(path, real) != nullptr &&
                       IsInOverlay("files", real, strlen(real), buffer) &&
                       stat(buffer, &status) == 0 && S_ISREG(status.st_mode);
  return patched ? buffer : path;
}

int Open(const char* path, int flags, va_list rest) {
  static const auto next = reinterpret_cast<decltype(&open64)>(dlsym(RTLD_NEXT, "open64"));
  const bool creates = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode =
      creates ? va_arg(rest, mode_t) : 0;  // NOLINT(clang-analyzer-valist.Uninitialized)
  PathBuffer buffer;
  if (const char* chosen = Redirect(path, (flags & O_ACCMODE) == O_RDONLY, buffer))
    return next(chosen, flags, mode);
  errno = ENOENT;
  return -1;
}

FILE* OpenStream(const char* path, const char* mode) {
  static const auto next = reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"));
  PathBuffer buffer;
  const bool reads = mode[0] == 'r' && strchr(mode, '+') == nullptr;
  if (const char* chosen = Redirect(path, reads, buffer)) return next(chosen, mode);
  errno = ENOENT;
  return nullptr;
}

}  // namespace

#pragma GCC visibility push(default)
#define DEVGUARD_OPEN(name)                               \
  extern "C" int name(const char* path, int flags, ...) { \
    va_list rest;                                         \
    va_start(rest, flags);                                \
    const int descriptor = Open(path, flags, rest);       \
    va_end(rest);                                         \
    return descriptor;                                    \
  }
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
DEVGUARD_OPEN(open)
DEVGUARD_OPEN(open64)

// Python reads the main script through these.
extern "C" FILE* fopen(const char* path, const char* mode) { return OpenStream(path, mode); }
extern "C" FILE* fopen64(const char* path, const char* mode) { return OpenStream(path, mode); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility pop

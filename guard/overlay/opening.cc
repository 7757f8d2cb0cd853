#include "guard/overlay/opening.h"

#include <cstdarg>
#include <cstdio>

#include "guard/overlay/raw_calls.h"
#include "guard/overlay/settings.h"

namespace devguard::overlay {
namespace {

bool HasAll(int flags, int wanted) { return (flags & wanted) == wanted; }

// Python compiles a module only once for all runs. It checks that the bytecode fits the source.
bool FindEarlierBytecode(Location& at) {
  if (at.kind == Location::kShared || !at.path.view().ends_with(".pyc")) return false;
  if (at.kind == Location::kPrivate && at.exists) return false;
  const KeptErrno kept;
  const Path earlier(ParentOf(RunFolder()), "/bytecode", at.path.view());
  if (!May(F_OK, earlier.c_str())) return false;
  at.file.Set(earlier.view());
  return true;
}

int FlagsOfStream(std::string_view mode) {
  mode = {mode.data(), std::min(mode.find(','), mode.size())};
  const auto has = [&](char letter) { return mode.find(letter) != std::string_view::npos; };
  if (has('w')) return O_RDWR | O_CREAT | O_TRUNC | (has('x') ? O_EXCL : 0);
  if (has('a')) return O_RDWR | O_CREAT | (has('x') ? O_EXCL : 0);
  return has('+') ? O_RDWR : O_RDONLY;
}

// How the tempfile crate makes its files. Asking which library calls takes the loader's lock, which
// a forked child may find held for good, so that is not done for every new file.
bool IsTemporaryOfRust(const char* name, int flags) {
  return flags == (O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC) && name != nullptr && name[0] == '/';
}

mode_t ModeArgument(int flags, va_list rest) {
  // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized)
  return HasAll(flags, O_CREAT) || HasAll(flags, O_TMPFILE) ? va_arg(rest, mode_t) : 0;
}

}  // namespace

bool LocateToOpen(int folder, const char* name, int flags, Location& at) {
  if (HasAll(flags, O_PATH)) flags &= O_NOFOLLOW;
  const bool is_exclusive = HasAll(flags, O_CREAT | O_EXCL);
  const bool follows = !is_exclusive && !HasAll(flags, O_NOFOLLOW);
  const bool is_found = Locate(folder, name, follows ? Last::kFollow : Last::kKeep, at);
  if ((flags & (O_ACCMODE | O_CREAT | O_TRUNC)) == O_RDONLY)
    return FindEarlierBytecode(at) || is_found;
  if (!is_found) return false;
  if (!at.exists) {
    if (!HasAll(flags, O_CREAT)) return Refuse(ENOENT);
    return at.ends_in_slash ? Refuse(EISDIR) : MakeEntryPrivate(at);
  }
  if (at.kind != Location::kOriginal) return true;
  if (is_exclusive) return Refuse(EEXIST);
  if (HasAll(flags, O_TMPFILE)) return MakePrivate(at);
  const bool writes = (flags & (O_ACCMODE | O_TRUNC)) != O_RDONLY;
  if (!writes || HasAll(flags, O_DIRECTORY) || TypeOf(at.file.c_str()) != S_IFREG) return true;
  return May(W_OK, at.file.c_str()) &&
         MakePrivate(at, HasAll(flags, O_TRUNC) ? Copy::kEmptied : Copy::kWhole);
}

int Open(int folder, const char* name, int flags, mode_t mode) {
  Location at;
  if (!LocateToOpen(folder, name, flags, at)) return -1;
  const int descriptor = Kernel(SYS_openat, AT_FDCWD, at.file.c_str(), flags, mode);
  if (descriptor >= 0) RememberPath(descriptor, at);
  return descriptor;
}

DEVGUARD_WRAP(int, openat, int folder, const char* name, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = ModeArgument(flags, rest);
  va_end(rest);
  return Open(folder, name, flags, mode);
}
DEVGUARD_ALIAS(openat, openat64);
DEVGUARD_ALIAS(openat, __openat_2);
DEVGUARD_ALIAS(openat, __openat64_2);

DEVGUARD_WRAP(int, open, const char* name, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = ModeArgument(flags, rest);
  va_end(rest);
  if (IsTemporaryOfRust(name, flags)) CatchRawCallsFrom(__builtin_return_address(0));
  return Open(AT_FDCWD, name, flags, mode);
}
DEVGUARD_ALIAS(open, open64);
DEVGUARD_ALIAS(open, __open);
DEVGUARD_ALIAS(open, __open64);
DEVGUARD_ALIAS(open, __open_2);
DEVGUARD_ALIAS(open, __open64_2);

DEVGUARD_WRAP(int, creat, const char* name, mode_t mode) {
  return Open(AT_FDCWD, name, O_WRONLY | O_CREAT | O_TRUNC, mode);
}
DEVGUARD_ALIAS(creat, creat64);

DEVGUARD_WRAP(FILE*, fopen, const char* name, const char* mode) {
  Location at;
  if (!LocateToOpen(AT_FDCWD, name, FlagsOfStream(mode), at)) return nullptr;
  return DEVGUARD_NEXT(fopen)(at.file.c_str(), mode);
}
DEVGUARD_ALIAS(fopen, fopen64);

DEVGUARD_WRAP(FILE*, freopen, const char* name, const char* mode, FILE* stream) {
  Location at;
  const Path same = LinkTo(fileno(stream));
  if (!LocateToOpen(AT_FDCWD, name != nullptr ? name : same.c_str(), FlagsOfStream(mode), at))
    return nullptr;
  return DEVGUARD_NEXT(freopen)(at.file.c_str(), mode, stream);
}
DEVGUARD_ALIAS(freopen, freopen64);

DEVGUARD_WRAP(int, truncate, const char* name, off_t size) {
  Location at;
  if (size < 0) return Fail(EINVAL);
  if (!LocateToOpen(AT_FDCWD, name, O_WRONLY | (size == 0 ? O_TRUNC : 0), at)) return -1;
  return Kernel(SYS_truncate, at.file.c_str(), size);
}
DEVGUARD_ALIAS(truncate, truncate64);

}  // namespace devguard::overlay

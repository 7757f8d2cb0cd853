// The calls that change a file's mode, owner, times or extended attributes.
#include <sys/time.h>
#include <utime.h>

#include "guard/overlay/lookup.h"
#include "guard/overlay/settings.h"

namespace devguard::overlay {
namespace {

// Calls `change` with a file that may be changed.
template <typename Change>
int ChangeFile(int folder, const char* name, Last last, Change change) {
  Location at;
  return LocateExisting(folder, name, last, at) && MakePrivate(at) ? change(at.file.c_str()) : -1;
}

// A descriptor that only reads may be of an original, and still allows these changes.
bool MayBeOriginal(int descriptor, Path& file) {
  struct stat status {};
  return (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY &&
         Kernel(SYS_fstat, descriptor, &status) == 0 && status.st_nlink > 0 &&
         file.ReadLink(LinkTo(descriptor).c_str()) && file.view().starts_with('/') &&
         !IsInside(file.view(), PrivateRoot());
}

template <typename ByName, typename Directly>
int ChangeOpenFile(int descriptor, ByName by_name, Directly directly) {
  Path file;
  if (!MayBeOriginal(descriptor, file)) return directly();
  if (!PathOf(descriptor, file)) return -1;
  // If the run has deleted the file since, nobody can see the change.
  return by_name(file.c_str()) == 0 || errno == ENOENT ? 0 : -1;
}

int SetTimes(const char* name, const timeval* times, int flags, int folder = AT_FDCWD) {
  timespec exact[2] = {{0, UTIME_NOW}, {0, UTIME_NOW}};
  for (int i = 0; times != nullptr && i < 2; ++i)
    exact[i] = {times[i].tv_sec, times[i].tv_usec * 1000};
  return name == nullptr ? futimens(folder, exact) : utimensat(folder, name, exact, flags);
}

}  // namespace

DEVGUARD_WRAP(int, fchmodat, int folder, const char* name, mode_t mode, int flags) {
  return ChangeFile(folder, name, LastFor(flags), [&](const char* file) {
    if (LastFor(flags) == Last::kKeep && TypeOf(file) == S_IFLNK) return Fail(EOPNOTSUPP);
    return Kernel(SYS_fchmodat, AT_FDCWD, file, mode);
  });
}
DEVGUARD_WRAP(int, chmod, const char* name, mode_t mode) {
  return wrap_fchmodat(AT_FDCWD, name, mode, 0);
}
DEVGUARD_WRAP(int, lchmod, const char* name, mode_t mode) {
  return wrap_fchmodat(AT_FDCWD, name, mode, AT_SYMLINK_NOFOLLOW);
}
DEVGUARD_WRAP(int, fchmod, int descriptor, mode_t mode) {
  return ChangeOpenFile(
      descriptor, [&](const char* name) { return wrap_chmod(name, mode); },
      [&] { return Kernel(SYS_fchmod, descriptor, mode); });
}

DEVGUARD_WRAP(int, fchownat, int folder, const char* name, uid_t user, gid_t group, int flags) {
  if ((flags & AT_EMPTY_PATH) != 0 && name[0] == '\0') {
    if (folder == AT_FDCWD) return wrap_fchownat(folder, ".", user, group, 0);
    return ChangeOpenFile(
        folder, [&](const char* file) { return lchown(file, user, group); },
        [&] { return Kernel(SYS_fchownat, folder, name, user, group, flags); });
  }
  return ChangeFile(folder, name, LastFor(flags), [&](const char* file) {
    return Kernel(SYS_fchownat, AT_FDCWD, file, user, group, flags);
  });
}
DEVGUARD_WRAP(int, chown, const char* name, uid_t user, gid_t group) {
  return wrap_fchownat(AT_FDCWD, name, user, group, 0);
}
DEVGUARD_WRAP(int, lchown, const char* name, uid_t user, gid_t group) {
  return wrap_fchownat(AT_FDCWD, name, user, group, AT_SYMLINK_NOFOLLOW);
}
DEVGUARD_WRAP(int, fchown, int descriptor, uid_t user, gid_t group) {
  return descriptor < 0 ? Fail(EBADF) : wrap_fchownat(descriptor, "", user, group, AT_EMPTY_PATH);
}

DEVGUARD_WRAP(int, utimensat, int folder, const char* name, const timespec* times, int flags) {
  if (name == nullptr) return Fail(EINVAL);
  if ((flags & AT_EMPTY_PATH) != 0 && name[0] == '\0')
    return wrap_utimensat(AT_FDCWD, folder == AT_FDCWD ? "." : LinkTo(folder).c_str(), times, 0);
  return ChangeFile(folder, name, LastFor(flags), [&](const char* file) {
    return Kernel(SYS_utimensat, AT_FDCWD, file, times, flags);
  });
}
DEVGUARD_WRAP(int, futimens, int descriptor, const timespec* times) {
  return ChangeOpenFile(
      descriptor, [&](const char* name) { return wrap_utimensat(AT_FDCWD, name, times, 0); },
      [&] { return Kernel(SYS_utimensat, descriptor, nullptr, times, 0); });
}
DEVGUARD_WRAP(int, utimes, const char* name, const timeval* times) {
  return SetTimes(name, times, 0);
}
DEVGUARD_WRAP(int, lutimes, const char* name, const timeval* times) {
  return SetTimes(name, times, AT_SYMLINK_NOFOLLOW);
}
DEVGUARD_WRAP(int, futimes, int descriptor, const timeval* times) {
  return SetTimes(nullptr, times, 0, descriptor);
}
DEVGUARD_WRAP(int, futimesat, int folder, const char* name, const timeval* times) {
  return SetTimes(name, times, 0, folder);
}
DEVGUARD_WRAP(int, utime, const char* name, const utimbuf* times) {
  if (times == nullptr) return SetTimes(name, nullptr, 0);
  const timeval both[] = {{times->actime, 0}, {times->modtime, 0}};
  return SetTimes(name, both, 0);
}

DEVGUARD_WRAP(int, setxattr, const char* name, const char* key, const void* value, size_t size,
              int flags) {
  return ChangeFile(AT_FDCWD, name, Last::kFollow, [&](const char* file) {
    return Kernel(SYS_setxattr, file, key, value, size, flags);
  });
}
DEVGUARD_WRAP(int, lsetxattr, const char* name, const char* key, const void* value, size_t size,
              int flags) {
  return ChangeFile(AT_FDCWD, name, Last::kKeep, [&](const char* file) {
    return Kernel(SYS_lsetxattr, file, key, value, size, flags);
  });
}
DEVGUARD_WRAP(int, fsetxattr, int descriptor, const char* key, const void* value, size_t size,
              int flags) {
  return ChangeOpenFile(
      descriptor, [&](const char* name) { return wrap_setxattr(name, key, value, size, flags); },
      [&] { return Kernel(SYS_fsetxattr, descriptor, key, value, size, flags); });
}

DEVGUARD_WRAP(int, removexattr, const char* name, const char* key) {
  return ChangeFile(AT_FDCWD, name, Last::kFollow,
                    [&](const char* file) { return Kernel(SYS_removexattr, file, key); });
}
DEVGUARD_WRAP(int, lremovexattr, const char* name, const char* key) {
  return ChangeFile(AT_FDCWD, name, Last::kKeep,
                    [&](const char* file) { return Kernel(SYS_lremovexattr, file, key); });
}
DEVGUARD_WRAP(int, fremovexattr, int descriptor, const char* key) {
  return ChangeOpenFile(
      descriptor, [&](const char* name) { return wrap_removexattr(name, key); },
      [&] { return Kernel(SYS_fremovexattr, descriptor, key); });
}

}  // namespace devguard::overlay

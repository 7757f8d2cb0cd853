// The calls that only ask about a file.
#include <sys/sysmacros.h>

#include <cstdlib>

#include "guard/overlay/lookup.h"
#include "guard/overlay/settings.h"

namespace devguard::overlay {
namespace {

// Calls `ask` with the file that the name stands for.
template <typename Ask>
auto AskAbout(int folder, const char* name, Last last, Ask ask) -> decltype(ask(name)) {
  Location at;
  return LocateExisting(folder, name, last, at) ? ask(at.file.c_str()) : -1;
}

bool NamesDescriptor(const char* name, int flags) {
  return (flags & AT_EMPTY_PATH) != 0 && (name == nullptr || name[0] == '\0');
}

// A folder keeps its identity when it gets a private copy. `rm -r` and `find` give up otherwise.
void ShowAsOriginal(const Path& file, struct stat& status) {
  if (PrivateRoot().empty() || !IsInside(file.view(), PrivateRoot())) return;
  const KeptErrno kept;
  status.st_nlink = 1;  // The count of subfolders is not known.
  Path path(file.view());
  HidePrivateRoot(path);
  struct stat original {};
  if (!StatusOf(path.c_str(), original) || !S_ISDIR(original.st_mode)) return;
  status.st_dev = original.st_dev;
  status.st_ino = original.st_ino;
  if (original.st_uid == status.st_uid) return;
  status.st_uid = original.st_uid;
  status.st_gid = original.st_gid;
  status.st_mode = original.st_mode;
}

void ShowAsOriginal(const Path& file, struct statx& status) {
  struct stat plain {};
  plain.st_dev = makedev(status.stx_dev_major, status.stx_dev_minor);
  plain.st_ino = status.stx_ino;
  plain.st_nlink = status.stx_nlink;
  plain.st_uid = status.stx_uid;
  plain.st_gid = status.stx_gid;
  plain.st_mode = status.stx_mode;
  ShowAsOriginal(file, plain);
  status.stx_dev_major = major(plain.st_dev);
  status.stx_dev_minor = minor(plain.st_dev);
  status.stx_ino = plain.st_ino;
  status.stx_nlink = plain.st_nlink;
  status.stx_uid = plain.st_uid;
  status.stx_gid = plain.st_gid;
  status.stx_mode = plain.st_mode;
}

bool IsFolder(const struct stat& status) { return S_ISDIR(status.st_mode); }
bool IsFolder(const struct statx& status) { return S_ISDIR(status.stx_mode); }

template <typename Status, typename Ask>
int GetStatus(int folder, const char* name, int flags, Status* status, Ask ask) {
  Location at;
  if (NamesDescriptor(name, flags)) {
    if (ask(folder, "") != 0) return -1;
    if (!IsFolder(*status)) return 0;
    folder == AT_FDCWD ? at.file.ReadWorkingFolder() : at.file.ReadLink(LinkTo(folder).c_str());
  } else if (!LocateExisting(folder, name, LastFor(flags), at) ||
             ask(AT_FDCWD, at.file.c_str()) != 0) {
    return -1;
  }
  if (IsFolder(*status)) ShowAsOriginal(at.file, *status);
  return 0;
}

}  // namespace

DEVGUARD_WRAP(int, fstatat, int folder, const char* name, struct stat* status, int flags) {
  return GetStatus(folder, name, flags, status, [&](int start, const char* file) {
    return Kernel(SYS_newfstatat, start, file, status, flags);
  });
}
DEVGUARD_WRAP(int, statx, int folder, const char* name, int flags, unsigned mask,
              struct statx* status) {
  return GetStatus(folder, name, flags, status, [&](int start, const char* file) {
    return Kernel(SYS_statx, start, file, flags, mask, status);
  });
}
DEVGUARD_WRAP(int, stat, const char* name, struct stat* status) {
  return wrap_fstatat(AT_FDCWD, name, status, 0);
}
DEVGUARD_WRAP(int, lstat, const char* name, struct stat* status) {
  return wrap_fstatat(AT_FDCWD, name, status, AT_SYMLINK_NOFOLLOW);
}
DEVGUARD_WRAP(int, fstat, int descriptor, struct stat* status) {
  return descriptor < 0 ? Fail(EBADF) : wrap_fstatat(descriptor, "", status, AT_EMPTY_PATH);
}
DEVGUARD_ALIAS(fstatat, fstatat64);
DEVGUARD_ALIAS(stat, stat64);
DEVGUARD_ALIAS(lstat, lstat64);
DEVGUARD_ALIAS(fstat, fstat64);

// What was built against a glibc before 2.33 calls these, with the version of the struct.
DEVGUARD_WRAP(int, __fxstatat, int, int folder, const char* name, struct stat* status, int flags) {
  return wrap_fstatat(folder, name, status, flags);
}
DEVGUARD_WRAP(int, __xstat, int, const char* name, struct stat* status) {
  return wrap_stat(name, status);
}
DEVGUARD_WRAP(int, __lxstat, int, const char* name, struct stat* status) {
  return wrap_lstat(name, status);
}
DEVGUARD_WRAP(int, __fxstat, int, int descriptor, struct stat* status) {
  return wrap_fstat(descriptor, status);
}
DEVGUARD_ALIAS(__fxstatat, __fxstatat64);
DEVGUARD_ALIAS(__xstat, __xstat64);
DEVGUARD_ALIAS(__lxstat, __lxstat64);
DEVGUARD_ALIAS(__fxstat, __fxstat64);

DEVGUARD_WRAP(int, faccessat, int folder, const char* name, int mode, int flags) {
  if (NamesDescriptor(name, flags)) return DEVGUARD_NEXT(faccessat)(folder, name, mode, flags);
  return AskAbout(folder, name, LastFor(flags), [&](const char* file) {
    if (flags == 0) return May(mode, file) ? 0 : -1;
    return DEVGUARD_NEXT(faccessat)(AT_FDCWD, file, mode, flags);
  });
}
DEVGUARD_WRAP(int, access, const char* name, int mode) {
  return wrap_faccessat(AT_FDCWD, name, mode, 0);
}
DEVGUARD_WRAP(int, euidaccess, const char* name, int mode) {
  return wrap_faccessat(AT_FDCWD, name, mode, AT_EACCESS);
}
DEVGUARD_ALIAS(euidaccess, eaccess);

DEVGUARD_WRAP(ssize_t, readlinkat, int folder, const char* name, char* buffer, size_t size) {
  if (NamesDescriptor(name, AT_EMPTY_PATH))
    return Kernel(SYS_readlinkat, folder, name, buffer, size);
  return AskAbout(folder, name, Last::kKeep, [&](const char* file) -> ssize_t {
    Path target;
    if (!target.ReadLink(file)) return -1;
    HidePrivateRoot(target);
    size = std::min(size, std::strlen(target.c_str()));
    std::memcpy(buffer, target.c_str(), size);
    return static_cast<ssize_t>(size);
  });
}
DEVGUARD_WRAP(ssize_t, readlink, const char* name, char* buffer, size_t size) {
  return wrap_readlinkat(AT_FDCWD, name, buffer, size);
}
DEVGUARD_ALIAS(readlinkat, __readlinkat_chk);
DEVGUARD_ALIAS(readlink, __readlink_chk);

DEVGUARD_WRAP(char*, realpath, const char* name, char* buffer) {
  Location at;
  const bool exists = LocateExisting(AT_FDCWD, name, Last::kFollow, at);
  if (buffer == nullptr) return exists ? strdup(at.path.c_str()) : nullptr;
  // After a failure, some callers read how far it came.
  if (at.path.size() < PATH_MAX)
    std::memcpy(buffer, at.path.c_str(), std::strlen(at.path.c_str()) + 1);
  return exists ? buffer : nullptr;
}
DEVGUARD_ALIAS(realpath, __realpath_chk);
DEVGUARD_WRAP(char*, canonicalize_file_name, const char* name) {
  return wrap_realpath(name, nullptr);
}

DEVGUARD_WRAP(int, statfs, const char* name, void* status) {
  return AskAbout(AT_FDCWD, name, Last::kFollow,
                  [&](const char* file) { return Kernel(SYS_statfs, file, status); });
}
DEVGUARD_WRAP(int, statvfs, const char* name, void* status) {
  return AskAbout(AT_FDCWD, name, Last::kFollow,
                  [&](const char* file) { return DEVGUARD_NEXT(statvfs)(file, status); });
}
DEVGUARD_ALIAS(statfs, statfs64);
DEVGUARD_ALIAS(statvfs, statvfs64);

DEVGUARD_WRAP(long, pathconf, const char* name, int limit) {
  return AskAbout(AT_FDCWD, name, Last::kFollow,
                  [&](const char* file) { return DEVGUARD_NEXT(pathconf)(file, limit); });
}

DEVGUARD_WRAP(int, inotify_add_watch, int watcher, const char* name, unsigned events) {
  Location at;
  if (!LocateExisting(AT_FDCWD, name, Last::kFollow, at)) return -1;
  // The changes will happen in the copy.
  if (TypeOf(at.file.c_str()) == S_IFDIR && !MakePrivate(at)) return -1;
  return Kernel(SYS_inotify_add_watch, watcher, at.file.c_str(), events);
}

DEVGUARD_WRAP(ssize_t, getxattr, const char* name, const char* key, void* value, size_t size) {
  return AskAbout(AT_FDCWD, name, Last::kFollow,
                  [&](const char* file) { return Kernel(SYS_getxattr, file, key, value, size); });
}
DEVGUARD_WRAP(ssize_t, lgetxattr, const char* name, const char* key, void* value, size_t size) {
  return AskAbout(AT_FDCWD, name, Last::kKeep,
                  [&](const char* file) { return Kernel(SYS_lgetxattr, file, key, value, size); });
}
DEVGUARD_WRAP(ssize_t, listxattr, const char* name, char* keys, size_t size) {
  return AskAbout(AT_FDCWD, name, Last::kFollow,
                  [&](const char* file) { return Kernel(SYS_listxattr, file, keys, size); });
}
DEVGUARD_WRAP(ssize_t, llistxattr, const char* name, char* keys, size_t size) {
  return AskAbout(AT_FDCWD, name, Last::kKeep,
                  [&](const char* file) { return Kernel(SYS_llistxattr, file, keys, size); });
}

}  // namespace devguard::overlay

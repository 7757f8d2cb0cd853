// The calls that make, remove and rename the entries of folders.
#include <sys/file.h>

#include <cstdio>

#include "guard/overlay/lookup.h"

namespace devguard::overlay {
namespace {

// Nothing that leaves the layer may have a placeholder in it.
bool MakeTreePrivate(Location& at) {
  if (!MakePrivate(at)) return false;
  if (at.kind == Location::kShared || TypeOf(at.file.c_str()) != S_IFDIR) return true;
  // Replacing an entry can disturb the listing, so go on until a pass finds no placeholder.
  for (bool has_copied = true; has_copied;) {
    has_copied = false;
    const auto visit = [&](const char* name) {
      Location inner;
      if (!Locate(AT_FDCWD, Path(at.path.view(), "/", name).c_str(), Last::kEntry, inner))
        return false;
      has_copied |= inner.kind == Location::kOriginal;
      return MakeTreePrivate(inner);
    };
    if (!ForEachName(Descriptor(at.file.c_str(), O_RDONLY | O_DIRECTORY), visit)) return false;
  }
  return true;
}

int RenameFile(const Path& from, const Path& to, unsigned flags) {
  return Kernel(SYS_renameat2, AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), flags);
}

// The layer may be on another file system than a shared folder, which the program cannot know.
int MoveByCopying(const Path& from, const Path& to, unsigned flags) {
  if (TypeOf(from.c_str()) != S_IFREG) return Fail(EXDEV);
  Path copy(ParentOf(to.view()), "/.devguard-");
  AppendUniqueName(copy);
  if (!CopyFile(from.c_str(), copy.c_str())) return -1;
  const int result = RenameFile(copy, to, flags);
  const KeptErrno kept;
  Kernel(SYS_unlinkat, AT_FDCWD, (result == 0 ? from : copy).c_str(), 0);
  return result;
}

bool CopyTree(const Path& from, const Path& to) {
  if (Path target; target.ReadLink(from.c_str()))
    return Kernel(SYS_symlinkat, target.c_str(), AT_FDCWD, to.c_str()) == 0;
  struct stat status {};
  if (!StatusOf(from.c_str(), status)) return false;
  if (S_ISREG(status.st_mode)) return CopyFile(from.c_str(), to.c_str());
  if (!S_ISDIR(status.st_mode))
    return Kernel(SYS_mknodat, AT_FDCWD, to.c_str(), status.st_mode, status.st_rdev) == 0;
  return Kernel(SYS_mkdirat, AT_FDCWD, to.c_str(), status.st_mode | S_IRWXU) == 0 &&
         ForEachName(Descriptor(from.c_str(), O_RDONLY | O_DIRECTORY), [&](const char* name) {
           return CopyTree(Path(from.view(), "/", name), Path(to.view(), "/", name));
         });
}

// The layer is thrown away, so a real file that is moved into it also stays where it is.
int CopyIntoLayer(const Path& from, Location& to, unsigned flags) {
  Path copy(RunFolder(), "/work/");
  AppendUniqueName(copy);
  if (!MakePrivate(to, Copy::kMovable) || !CopyTree(from, copy)) return -1;
  const LayerLock lock(LOCK_SH);
  return RenameFile(copy, to.file, flags);
}

int Rename(Location& from, Location& to, unsigned flags) {
  if ((from.kind == Location::kShared) != (to.kind == Location::kShared)) {
    if ((flags & RENAME_EXCHANGE) != 0) return Fail(EXDEV);
    if (from.kind == Location::kShared) return CopyIntoLayer(from.file, to, flags);
    if (!MakeTreePrivate(from)) return -1;
    const int result = RenameFile(from.file, to.file, flags);
    return result != 0 && errno == EXDEV ? MoveByCopying(from.file, to.file, flags) : result;
  }
  if (!MakePrivate(from, Copy::kMovable) || !MakePrivate(to, Copy::kMovable)) return -1;
  if (from.kind == Location::kShared) return RenameFile(from.file, to.file, flags);
  const LayerLock lock(LOCK_SH);
  return RenameFile(from.file, to.file, flags);
}

}  // namespace

DEVGUARD_WRAP(int, renameat2, int from_folder, const char* from_name, int to_folder,
              const char* to_name, unsigned flags) {
  Location from, to;
  if (!Locate(from_folder, from_name, Last::kEntry, from) ||
      !Locate(to_folder, to_name, Last::kEntry, to))
    return -1;
  if (from.ends_in_dot || to.ends_in_dot) return Fail(EBUSY);
  if (!from.exists) return Fail(ENOENT);
  if (to.exists && (flags & RENAME_NOREPLACE) != 0) return Fail(EEXIST);
  const bool is_folder = TypeOf(from.file.c_str()) == S_IFDIR;
  if (!is_folder && (from.ends_in_slash || to.ends_in_slash)) return Fail(ENOTDIR);
  Path working;
  const bool moves_process =
      is_folder && PathOf(AT_FDCWD, working) && IsInside(working.view(), from.path.view());
  if (from.kind == Location::kOriginal && !is_folder) ForgetPath(from.file);
  if (Rename(from, to, flags) != 0) return -1;
  if (!moves_process) return 0;
  // The kernel's working folder may be the original, which has not moved.
  working.RemovePrefix(from.path.size());
  return chdir(Path(to.path.view(), working.view()).c_str());
}
DEVGUARD_WRAP(int, renameat, int from_folder, const char* from, int to_folder, const char* to) {
  return wrap_renameat2(from_folder, from, to_folder, to, 0);
}
DEVGUARD_WRAP(int, rename, const char* from, const char* to) {
  return wrap_renameat2(AT_FDCWD, from, AT_FDCWD, to, 0);
}

DEVGUARD_WRAP(int, unlinkat, int folder, const char* name, int flags) {
  Location at;
  if (!LocateExisting(folder, name, Last::kEntry, at)) return -1;
  const bool is_folder = TypeOf(at.file.c_str()) == S_IFDIR;
  if (is_folder != ((flags & AT_REMOVEDIR) != 0)) return Fail(is_folder ? EISDIR : ENOTDIR);
  if (at.ends_in_slash && !is_folder) return Fail(ENOTDIR);
  if (at.ends_in_dot) return Fail(EINVAL);
  if (at.kind != Location::kOriginal) return Kernel(SYS_unlinkat, AT_FDCWD, at.file.c_str(), flags);
  if (!(is_folder ? MakePrivate(at) : MakeEntryPrivate(at))) return -1;
  const LayerLock lock(LOCK_SH);
  return Kernel(SYS_unlinkat, AT_FDCWD, at.file.c_str(), flags);
}
DEVGUARD_WRAP(int, unlink, const char* name) { return wrap_unlinkat(AT_FDCWD, name, 0); }
DEVGUARD_WRAP(int, rmdir, const char* name) { return wrap_unlinkat(AT_FDCWD, name, AT_REMOVEDIR); }
DEVGUARD_WRAP(int, remove, const char* name) {
  const int result = wrap_unlink(name);
  return result != 0 && errno == EISDIR ? wrap_rmdir(name) : result;
}

DEVGUARD_WRAP(int, mkdirat, int folder, const char* name, mode_t mode) {
  Location at;
  if (!LocateNew(folder, name, at, /*is_folder=*/true)) return -1;
  return Kernel(SYS_mkdirat, AT_FDCWD, at.file.c_str(), mode);
}
DEVGUARD_WRAP(int, mkdir, const char* name, mode_t mode) {
  return wrap_mkdirat(AT_FDCWD, name, mode);
}

DEVGUARD_WRAP(int, symlinkat, const char* target, int folder, const char* name) {
  Location at;
  if (!LocateNew(folder, name, at)) return -1;
  return Kernel(SYS_symlinkat, target, AT_FDCWD, at.file.c_str());
}
DEVGUARD_WRAP(int, symlink, const char* target, const char* name) {
  return wrap_symlinkat(target, AT_FDCWD, name);
}

DEVGUARD_WRAP(int, linkat, int from_folder, const char* from_name, int to_folder,
              const char* to_name, int flags) {
  if ((flags & AT_EMPTY_PATH) != 0 && from_name[0] == '\0')
    return wrap_linkat(AT_FDCWD, LinkTo(from_folder).c_str(), to_folder, to_name,
                       AT_SYMLINK_FOLLOW);
  Location from, to;
  const Last last = (flags & AT_SYMLINK_FOLLOW) != 0 ? Last::kFollow : Last::kKeep;
  if (!LocateExisting(from_folder, from_name, last, from) || !LocateNew(to_folder, to_name, to) ||
      !MakePrivate(from))
    return -1;
  if (Kernel(SYS_linkat, AT_FDCWD, from.file.c_str(), AT_FDCWD, to.file.c_str(), flags) == 0)
    return 0;
  if (errno != EXDEV || from.kind == to.kind || TypeOf(from.file.c_str()) != S_IFREG) return -1;
  return CopyFile(from.file.c_str(), to.file.c_str()) ? 0 : -1;
}
DEVGUARD_WRAP(int, link, const char* from, const char* to) {
  return wrap_linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}

DEVGUARD_WRAP(int, mknodat, int folder, const char* name, mode_t mode, dev_t device) {
  Location at;
  if (!LocateNew(folder, name, at)) return -1;
  return Kernel(SYS_mknodat, AT_FDCWD, at.file.c_str(), mode, device);
}
DEVGUARD_WRAP(int, mknod, const char* name, mode_t mode, dev_t device) {
  return wrap_mknodat(AT_FDCWD, name, mode, device);
}
DEVGUARD_WRAP(int, __xmknodat, int, int folder, const char* name, mode_t mode, dev_t* device) {
  return wrap_mknodat(folder, name, mode, *device);
}
DEVGUARD_WRAP(int, __xmknod, int, const char* name, mode_t mode, dev_t* device) {
  return wrap_mknodat(AT_FDCWD, name, mode, *device);
}
DEVGUARD_WRAP(int, mkfifoat, int folder, const char* name, mode_t mode) {
  return wrap_mknodat(folder, name, mode | S_IFIFO, 0);
}
DEVGUARD_WRAP(int, mkfifo, const char* name, mode_t mode) {
  return wrap_mkfifoat(AT_FDCWD, name, mode);
}

}  // namespace devguard::overlay

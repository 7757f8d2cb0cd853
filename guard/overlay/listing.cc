// Lists folders. A private folder shows its placeholders as their originals, and in their order:
// a data set must not be shuffled because the run has written a file beside it.
#include <dirent.h>
#include <glob.h>

#include <cstdlib>

#include "guard/overlay/opening.h"

namespace devguard::overlay {
namespace {

// By the descriptor of a private folder that is being listed: the listing of its original.
constexpr int kMaxDescriptors = 1 << 16;
constinit DIR* original_listings[kMaxDescriptors];

DIR* OriginalOf(DIR* listing) {
  return dirfd(listing) < kMaxDescriptors ? original_listings[dirfd(listing)] : nullptr;
}

// Takes the type and number of what the entry stands for. False if that is gone.
bool Describe(int folder, dirent& entry) {
  Path original;
  struct stat status {};
  if (!(ReadPlaceholder(folder, entry.d_name, original) ? StatusOf(original.c_str(), status)
                                                        : StatusOf(entry.d_name, status, folder)))
    return errno != ENOENT;
  entry.d_type = IFTODT(status.st_mode);
  entry.d_ino = status.st_ino;
  return true;
}

// The folder may have been copied since it was opened. False if it has no copy.
bool SwitchToPrivateFolder(int descriptor, Location& at) {
  const KeptErrno kept;
  Path path;
  if (!PathOf(descriptor, path) || !LocateExisting(AT_FDCWD, path.c_str(), Last::kKeep, at) ||
      at.kind != Location::kPrivate)
    return false;
  const Descriptor copy(at.file.c_str(), O_RDONLY | O_DIRECTORY);
  return copy.is_open() && dup3(copy.get(), descriptor, O_CLOEXEC) >= 0;
}

}  // namespace

DEVGUARD_WRAP(DIR*, fdopendir, int descriptor) {
  const auto start = DEVGUARD_NEXT(fdopendir);
  Location at;
  const bool is_private = SwitchToPrivateFolder(descriptor, at);
  DIR* listing = start(descriptor);
  if (listing == nullptr || descriptor >= kMaxDescriptors) return listing;
  const KeptErrno kept;
  const int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
  const int original = is_private ? Kernel(SYS_openat, AT_FDCWD, at.path.c_str(), flags) : -1;
  original_listings[descriptor] = original < 0 ? nullptr : start(original);
  return listing;
}

DEVGUARD_WRAP(DIR*, opendir, const char* name) {
  const int descriptor = Open(AT_FDCWD, name, O_RDONLY | O_DIRECTORY | O_NONBLOCK | O_CLOEXEC);
  return descriptor < 0 ? nullptr : wrap_fdopendir(descriptor);
}

DEVGUARD_WRAP(dirent*, readdir, DIR* listing) {
  const auto next = DEVGUARD_NEXT(readdir);
  DIR* original = OriginalOf(listing);
  if (original != nullptr) {
    const KeptErrno kept;
    while (dirent* entry = next(original)) {
      if (Describe(dirfd(listing), *entry)) return entry;
    }
  }
  while (dirent* entry = next(listing)) {
    const KeptErrno kept;
    if (original != nullptr && TypeOf(entry->d_name, dirfd(original)) != 0) continue;
    if (entry->d_type != DT_LNK || Describe(dirfd(listing), *entry)) return entry;
  }
  return nullptr;
}
DEVGUARD_ALIAS(readdir, readdir64);

DEVGUARD_WRAP(int, readdir_r, DIR* listing, dirent* buffer, dirent** result) {
  const KeptErrno kept;
  errno = 0;
  const dirent* entry = wrap_readdir(listing);
  *result = entry == nullptr ? nullptr : buffer;
  if (entry == nullptr) return errno;
  std::memcpy(buffer, entry, offsetof(dirent, d_name) + std::strlen(entry->d_name) + 1);
  return 0;
}
DEVGUARD_ALIAS(readdir_r, readdir64_r);

DEVGUARD_WRAP(void, rewinddir, DIR* listing) {
  const auto rewind = DEVGUARD_NEXT(rewinddir);
  if (DIR* original = OriginalOf(listing)) rewind(original);
  rewind(listing);
}

DEVGUARD_WRAP(int, closedir, DIR* listing) {
  const auto end = DEVGUARD_NEXT(closedir);
  if (DIR* original = listing == nullptr ? nullptr : OriginalOf(listing)) {
    original_listings[dirfd(listing)] = nullptr;
    end(original);
  }
  return end(listing);
}

using Filter = int (*)(const dirent*);
using Order = int (*)(const void*, const void*);

DEVGUARD_WRAP(int, scandirat, int folder, const char* name, dirent*** list, Filter keeps,
              Order order) {
  const int descriptor = Open(folder, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  DIR* listing = descriptor < 0 ? nullptr : wrap_fdopendir(descriptor);
  if (listing == nullptr) return -1;
  dirent** entries = nullptr;
  int count = 0;
  while (const dirent* entry = wrap_readdir(listing)) {
    if (keeps != nullptr && keeps(entry) == 0) continue;
    auto* longer =
        static_cast<dirent**>(reallocarray(static_cast<void*>(entries), count + 1, sizeof(void*)));
    if (longer != nullptr) entries = longer;
    void* copy = longer == nullptr ? nullptr : malloc(entry->d_reclen);
    if (copy == nullptr) {
      while (count > 0) free(entries[--count]);
      free(static_cast<void*>(entries));
      wrap_closedir(listing);
      return Fail(ENOMEM);
    }
    entries[count++] = static_cast<dirent*>(std::memcpy(copy, entry, entry->d_reclen));
  }
  wrap_closedir(listing);
  if (order != nullptr && count > 0)
    qsort(static_cast<void*>(entries), count, sizeof(void*), order);
  *list = entries;
  return count;
}
DEVGUARD_WRAP(int, scandir, const char* name, dirent*** list, Filter keeps, Order order) {
  return wrap_scandirat(AT_FDCWD, name, list, keeps, order);
}
DEVGUARD_ALIAS(scandirat, scandirat64);
DEVGUARD_ALIAS(scandir, scandir64);

DEVGUARD_WRAP(int, glob, const char* pattern, int flags, int (*on_error)(const char*, int),
              glob_t* found) {
  if ((flags & GLOB_ALTDIRFUNC) == 0) {
    found->gl_opendir = [](const char* name) -> void* { return wrap_opendir(name); };
    found->gl_readdir = [](void* listing) { return wrap_readdir(static_cast<DIR*>(listing)); };
    found->gl_closedir = [](void* listing) { wrap_closedir(static_cast<DIR*>(listing)); };
    found->gl_stat = &stat;
    found->gl_lstat = &lstat;
  }
  return DEVGUARD_NEXT(glob)(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
}
DEVGUARD_ALIAS(glob, glob64);

}  // namespace devguard::overlay

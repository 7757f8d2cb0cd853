// The working folder.
#include <cstdlib>

#include "guard/overlay/lookup.h"

namespace devguard::overlay {
namespace {

// The original is the better choice, for programs and calls that the overlay does not reach.
bool LocateWorkingFolder(int folder, const char* name, Location& at) {
  if (!LocateExisting(folder, name, Last::kFollow, at)) return false;
  if (at.kind != Location::kPrivate || TypeOf(at.file.c_str()) != S_IFDIR) return true;
  const KeptErrno kept;
  const Descriptor original(at.path.c_str(), O_PATH | O_DIRECTORY);
  // A link on the way may lead to another folder.
  if (Path path;
      original.is_open() && PathOf(original.get(), path) && path.view() == at.path.view())
    at.file.Set(path.view());
  return true;
}

int ChangeFolder(int folder, const char* name) {
  Location at;
  return LocateWorkingFolder(folder, name, at) ? Kernel(SYS_chdir, at.file.c_str()) : -1;
}

}  // namespace

DEVGUARD_WRAP(int, chdir, const char* name) { return ChangeFolder(AT_FDCWD, name); }

DEVGUARD_WRAP(int, fchdir, int descriptor) {
  return ChangeFolder(descriptor, ".") == 0 ? 0 : Kernel(SYS_fchdir, descriptor);
}

DEVGUARD_WRAP(int, posix_spawn_file_actions_addchdir_np, void* actions, const char* name) {
  const auto next = DEVGUARD_NEXT(posix_spawn_file_actions_addchdir_np);
  if (next == nullptr) return ENOSYS;  // It came with glibc 2.29.
  Location at;
  return next(actions, LocateWorkingFolder(AT_FDCWD, name, at) ? at.file.c_str() : name);
}

DEVGUARD_WRAP(char*, getcwd, char* buffer, size_t size) {
  Path path;
  if (!PathOf(AT_FDCWD, path)) return nullptr;
  const size_t needed = std::strlen(path.c_str()) + 1;
  if (buffer == nullptr && size == 0) size = needed;
  if (size < needed) {
    errno = size == 0 ? EINVAL : ERANGE;
    return nullptr;
  }
  if (buffer == nullptr) buffer = static_cast<char*>(malloc(size));
  if (buffer != nullptr) std::memcpy(buffer, path.c_str(), needed);
  return buffer;
}
DEVGUARD_ALIAS(getcwd, __getcwd_chk);

DEVGUARD_WRAP(char*, get_current_dir_name) { return wrap_getcwd(nullptr, 0); }

}  // namespace devguard::overlay

// Finds the file that a program means by a name, as the kernel would if the layer were real.
// Functions that return false have set errno.
#pragma once

#include "guard/overlay/layer.h"
#include "guard/overlay/path.h"

namespace devguard::overlay {

struct Location {
  enum Kind {
    kOriginal,  // The user's, which must not change.
    kPrivate,
    kShared,  // Really written: a cache, /proc, or a path under --writable.
  };

  Path path;  // What the program calls it: absolute, and without links.
  Path file;  // What the kernel calls it.
  Kind kind = kOriginal;
  bool exists = false;
  bool ends_in_slash = false;
  bool ends_in_dot = false;
};

// While one lives, all paths are shared for its thread.
class LayerBypass {
 public:
  LayerBypass();
  ~LayerBypass();
};

// What to do if the last part of a name is a symbolic link.
enum class Last {
  kFollow,
  kKeep,   // Unless a slash comes after it.
  kEntry,  // The entry itself is made, removed or renamed.
};

inline Last LastFor(int flags) {
  return (flags & AT_SYMLINK_NOFOLLOW) != 0 ? Last::kKeep : Last::kFollow;
}

// Also succeeds if only the last part is missing.
bool Locate(int folder, const char* name, Last last, Location& at);
bool LocateExisting(int folder, const char* name, Last last, Location& at);

// What the program calls the file that the kernel calls `file`.
void HidePrivateRoot(Path& file);

// The path of an open file, or of the working folder for AT_FDCWD.
bool PathOf(int descriptor, Path& path);

// Lets PathOf answer for an original that was opened under another name than its own.
void RememberPath(int descriptor, const Location& at);
void ForgetPath(const Path& file);

// After these, `at.file` may be changed. The first leaves it a placeholder, to be removed or made.
bool MakeEntryPrivate(Location& at);
bool MakePrivate(Location& at, Copy copy = Copy::kWhole);

// For a call that makes a file, and fails if there is one.
bool LocateNew(int folder, const char* name, Location& at, bool is_folder = false);

}  // namespace devguard::overlay

// The private files of a run.
//
// Before anything in a folder changes, the layer gets a copy of that folder in which each entry is
// a placeholder: a symbolic link that names the user's original. From then on the kernel does the
// work. To delete or rename a file is to delete or rename its placeholder, and O_EXCL, rename and
// rmdir are as atomic between processes as ever. Only a change to a file copies it.
//
// A `path` here is what the program calls a file, absolute and without links. A `file` is what the
// kernel calls it.
#pragma once

#include <dirent.h>

#include <csignal>
#include <string_view>

#include "guard/overlay/path.h"

namespace devguard::overlay {

// A folder cannot replace its placeholder in one step. This lock hides the gap from the run's
// other threads and processes.
class LayerLock {
 public:
  // LOCK_EX to replace a placeholder, and LOCK_SH to keep others from doing so.
  explicit LayerLock(int kind);
  ~LayerLock();
  bool is_held() const { return is_held_; }

 private:
  Descriptor file_;
  sigset_t signals_;
  bool is_held_;
};

// Whether the entry of an open folder, or the file, is a placeholder, and of which original.
bool ReadPlaceholder(int folder, const char* name, Path& original);

// Whether `path`, whose folder is private, still stands for an original.
bool FindOriginal(std::string_view path, Path& original);

enum class Copy {
  kWhole,
  kEmptied,  // For a file that is about to be truncated.
  kMovable,  // For a rename. A file only gets a placeholder that works under any name.
};

// Replaces the placeholder at `path`, if there is one. Its folder must be private.
bool CopyUp(std::string_view path, Copy copy);

// Copies a regular file with its mode and times. `to` must not exist.
bool CopyFile(const char* from, const char* to, bool with_content = true);

// Appends text that no other thread or process of the run gets.
void AppendUniqueName(Path& path);

// Calls `visit` with each name in the folder, until it returns false.
template <typename Visit>
bool ForEachName(const Descriptor& folder, Visit visit) {
  alignas(dirent64) char buffer[4096];
  int size = 0;
  while ((size = Kernel(SYS_getdents64, folder.get(), buffer, sizeof(buffer))) > 0) {
    for (int offset = 0; offset < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(buffer + offset);
      offset += entry->d_reclen;
      const std::string_view name = entry->d_name;
      if (name != "." && name != ".." && !visit(entry->d_name)) return false;
    }
  }
  return size == 0;
}

}  // namespace devguard::overlay

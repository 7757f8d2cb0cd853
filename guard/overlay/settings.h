// What `devguard fix` tells the overlay. _devguard/fix/layer.py writes it.
//
// $_DEVGUARD_OVERLAY is the run's folder, which has:
//   settings  records that end in a zero byte, and start with one of the letters of `Record`
//   files/    the private files, under the paths that the program knows them by
//   patched/  the patched sources, likewise
//   work/     copies that are not complete yet, and the overlay's notes
//   lock
// Beside that folder, bytecode/ has what Python compiled in earlier runs.
#pragma once

#include <span>
#include <string_view>

#include "guard/overlay/path.h"

namespace devguard::overlay {

inline constexpr char kRunVariable[] = "_DEVGUARD_OVERLAY";

struct Record {
  enum Kind : char {
    kShared = 's',        // A path that the program really writes to, with all that is inside it.
    kSharedPrefix = 'x',  // The same for all paths that start like this.
    kPatched = 'p',       // A file that has another version in patched/.
    kLoaderEntry = 'l',   // NAME=entry, which a list like LD_PRELOAD must have.
  };
  Kind kind;
  std::string_view text;
};

// Empty outside a run, where all paths are shared.
std::string_view RunFolder();
// Its files/.
std::string_view PrivateRoot();
std::span<const Record> Records();

// Whether a record names this very path. What lies inside it is shared too.
bool StartsSharing(std::string_view path);

// Turns the name of a user's file into that of its patched version, if it has one.
void ApplyPatch(Path& file);

}  // namespace devguard::overlay

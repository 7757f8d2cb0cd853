// What a message can say about where a tensor came from.
#ifndef DEVGUARD_GUARD_HISTORY_PROVENANCE_H_
#define DEVGUARD_GUARD_HISTORY_PROVENANCE_H_

#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "guard/base/paths.h"
#include "guard/base/sites.h"

namespace devguard {

struct Provenance {
  // "was made at model.py:9", or empty if that is not known.
  std::string Words() const {
    if (!made) return "";
    return absl::StrCat(moved ? "was moved there at " : "was made at ",
                        FileAndLine(made->file, made->line));
  }

  std::optional<Site> made;
  bool moved = false;  // `made` is a copy from another device.
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_HISTORY_PROVENANCE_H_

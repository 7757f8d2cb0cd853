#include "guard/origins/history.h"

#include "absl/strings/str_cat.h"
#include "guard/base/paths.h"

namespace devguard {

std::string Provenance(const History& history) {
  if (!history.made) return "";
  return absl::StrCat(history.moved ? "It was moved there at " : "It was made at ",
                      FileAndLine(history.made->file, history.made->line));
}

}  // namespace devguard

// Known findings of an old code base, which strict mode lets pass. They are known by their
// statement and not by its line number, so that they survive edits around them.
#ifndef DEVGUARD_GUARD_REPORT_BASELINE_H_
#define DEVGUARD_GUARD_REPORT_BASELINE_H_

#include <map>
#include <string>
#include <tuple>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "guard/report/report.h"

namespace devguard {

// Files are named relative to `root`, the folder of the baseline.
std::string ToBaseline(const Report& report, const std::string& root);

// Callers hold the GIL.
class Baseline {
 public:
  // Leaves it as it was if it fails. An empty text empties it.
  absl::Status Load(absl::string_view text, const std::string& root);
  // From now on every finding is known, so that one run can collect them.
  void AcceptAll() { accepts_all_ = true; }

  // A statement that is listed once covers one line: a copy of it elsewhere in the function is new.
  bool Covers(Rule rule, const Site& site, absl::FunctionRef<std::string()> source);

 private:
  using Key = std::tuple<std::string, std::string, std::string, std::string>;

  bool accepts_all_ = false;
  std::string root_;
  std::map<Key, int> unclaimed_;
  std::map<std::pair<Rule, Site>, bool> verdicts_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_REPORT_BASELINE_H_

#include "guard/policy/findings.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

std::string Indented(absl::string_view margin, absl::string_view text) {
  const std::string line_start = absl::StrCat("\n", margin);
  return text.empty() ? "" : line_start + absl::StrReplaceAll(text, {{"\n", line_start}});
}

}  // namespace

std::set<int> Finding::Ranks() const {
  std::set<int> ranks;
  for (const Witness& witness : witnesses) {
    if (witness.rank) ranks.insert(*witness.rank);
  }
  return ranks;
}

std::string FormatFinding(Rule rule, const Site& site, const Explanation& explanation) {
  std::string fix = "Fix";
  if (const auto& edit = explanation.edit) {
    absl::StrAppend(&fix, edit->insert ? ", before " : ", ", FileAndLine(edit->file, edit->line));
  }
  const std::string& hint = explanation.hint;
  absl::StrAppend(&fix, ":",
                  hint.find('\n') == std::string::npos ? "  " + hint : Indented("  ", hint));
  return absl::StrCat("devguard: ", RuleName(rule), " at ", FileAndLine(site.file, site.line),
                      site.function.empty() ? "" : " in ", site.function,
                      Indented("    ", explanation.source), Indented("  ", explanation.message),
                      Indented("  ", hint.empty() ? "" : fix), Indented("  ", explanation.outcome));
}

bool FindingStore::Contains(const Key& key) const {
  const std::lock_guard lock(mutex_);
  return announced_.contains(key);
}

void FindingStore::Rearm() {
  const std::lock_guard lock(mutex_);
  announced_.clear();
}

bool FindingStore::Repeat(const Key& key, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto found = announced_.find(key);
  if (found == announced_.end()) return false;
  ++findings_[found->second].count;
  findings_[found->second].bytes += bytes;
  return true;
}

bool FindingStore::Add(const Key& key, const Site& site, const Explanation& explanation,
                       int64_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto [entry, added] = positions_.try_emplace(key, findings_.size());
  if (added) findings_.push_back({std::get<Rule>(key), std::get<Action>(key), site, explanation});
  ++findings_[entry->second].count;
  findings_[entry->second].bytes += bytes;
  const bool first = announced_.insert(*entry).second;
  if (first) findings_[entry->second].explanation = explanation;
  return first;
}

size_t FindingStore::size() const {
  const std::lock_guard lock(mutex_);
  return findings_.size();
}

std::vector<Finding> FindingStore::Snapshot() const {
  const std::lock_guard lock(mutex_);
  return findings_;
}

}  // namespace devguard

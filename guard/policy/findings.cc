#include "guard/policy/findings.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "guard/base/paths.h"
#include "guard/base/printable.h"

namespace devguard {
namespace {

std::string Indented(absl::string_view margin, absl::string_view text) {
  const std::string line_start = absl::StrCat("\n", margin);
  return text.empty() ? "" : line_start + absl::StrReplaceAll(text, {{"\n", line_start}});
}

constexpr size_t kMaxExpressionsOfLine = 4;

std::string FormatFix(const std::string& hint, const std::optional<Edit>& edit) {
  if (hint.empty()) return "";
  std::string fix = "Fix";
  if (edit)
    absl::StrAppend(&fix, edit->insert ? ", before " : ", ", FileAndLine(edit->file, edit->line));
  absl::StrAppend(&fix, ":", absl::StrContains(hint, '\n') ? Indented("  ", hint) : "  " + hint);
  return Indented("  ", fix);
}

// A hint that has no place in a file, such as a command, is no edit.
bool HasUnsafeEdit(const Explanation& explanation) {
  return (explanation.edit || !explanation.edits.empty()) && !IsSafe(explanation.edits);
}

template <typename T>
void Append(std::vector<T>& to, const std::vector<T>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

}  // namespace

bool IsSafe(const Patch& patch) {
  return !patch.empty() &&
         absl::c_all_of(patch, [](const TextEdit& edit) { return edit.safe && edit.proved; });
}

void NameCause(Rule rule, const Site& site, Explanation& explanation) {
  if (explanation.cause.empty())
    explanation.cause = absl::StrCat(RuleName(rule), " ", site.file, ":", site.line);
}

bool AddStray(Explanation& first, const Explanation& second) {
  const auto is_second = [&](const Fix& fix) { return fix.hint == second.hint; };
  const bool same_cure = second.hint == first.hint ||
                         absl::c_any_of(first.further_fixes, is_second) ||
                         (!second.cause.empty() && second.cause == first.cause);
  if (second.hint.empty() ? absl::StrContains(first.message, second.message) : same_cure)
    return false;
  absl::StrAppend(&first.message, "\n", second.message);
  if (!second.hint.empty()) first.further_fixes.push_back({second.hint, second.edit});
  Append(first.further_fixes, second.further_fixes);
  // Each cure alone is worth a try, should the two together fail.
  if (!first.edits.empty() && !second.edits.empty())
    first.alternatives.insert(first.alternatives.begin(), {first.edits, second.edits});
  Append(first.edits, second.edits);
  Append(first.alternatives, second.alternatives);
  return true;
}

std::set<int> Finding::Ranks() const {
  std::set<int> ranks;
  for (const Witness& witness : witnesses) {
    if (witness.rank) ranks.insert(*witness.rank);
  }
  return ranks;
}

void Finding::AddOccurrences(const Finding& other) {
  count += other.count;
  bytes += other.bytes;
  for (const auto time : {&Finding::cost_seconds, &Finding::saving_seconds, &Finding::lost_seconds})
    Accumulate(this->*time, other.*time);
}

std::string FormatBriefFix(const Explanation& explanation) {
  if (explanation.hint.empty()) return "";
  return absl::StrCat(HasUnsafeEdit(explanation) ? "Fix (unsafe): " : "Fix: ", explanation.hint);
}

std::string FormatFixes(const Explanation& explanation) {
  std::string fixes = FormatFix(explanation.hint, explanation.edit);
  for (const Fix& fix : explanation.further_fixes) fixes += FormatFix(fix.hint, fix.edit);
  if (!fixes.empty() && HasUnsafeEdit(explanation))
    fixes += Indented("  ", "This edit is unsafe: it could change the result.");
  return fixes;
}

std::string FormatFinding(Rule rule, const Site& site, const Explanation& explanation) {
  return Printable(
      absl::StrCat("devguard: ", RuleName(rule), " at ", FileAndLine(site.file, site.line),
                   site.function.empty() ? "" : " in ", site.function,
                   Indented("    ", explanation.source), Indented("  ", explanation.message),
                   FormatFixes(explanation), Indented("  ", explanation.outcome)));
}

bool FindingStore::Announced::Covers(ExpressionId expression) const {
  return expressions.size() >= kMaxExpressionsOfLine ||
         absl::c_linear_search(expressions, expression);
}

bool FindingStore::Contains(const Key& key, ExpressionId expression) const {
  const std::lock_guard lock(mutex_);
  const auto found = announced_.find(key);
  return found != announced_.end() && found->second.Covers(expression);
}

void FindingStore::Rearm() {
  const std::lock_guard lock(mutex_);
  announced_.clear();
  causes_.clear();
}

bool FindingStore::Repeat(const Key& key, int64_t bytes, ExpressionId expression) {
  const std::lock_guard lock(mutex_);
  const auto found = announced_.find(key);
  if (found == announced_.end() || !found->second.Covers(expression)) return false;
  ++findings_[found->second.position].count;
  findings_[found->second.position].bytes += bytes;
  return true;
}

bool FindingStore::Add(const Key& key, const Site& site, const Explanation& explanation,
                       int64_t bytes, ExpressionId expression) {
  const std::lock_guard lock(mutex_);
  const auto [entry, added] = positions_.try_emplace(key, findings_.size());
  if (added) findings_.push_back({std::get<Rule>(key), std::get<Action>(key), site});
  Finding& finding = findings_[entry->second];
  ++finding.count;
  finding.bytes += bytes;
  const auto [announced, first] = announced_.try_emplace(key, Announced{entry->second});
  if (announced->second.Covers(expression)) return false;
  announced->second.expressions.push_back(expression);
  if (first) finding.explanation = explanation;
  return first || AddStray(finding.explanation, explanation);
}

void FindingStore::SetWithdrawn(const Key& key, bool is_withdrawn) {
  const std::lock_guard lock(mutex_);
  if (const auto found = positions_.find(key); found != positions_.end()) {
    int64_t& count = findings_[found->second].count;
    count = is_withdrawn ? 0 : std::max<int64_t>(count, 1);
  }
}

bool FindingStore::AnnounceCause(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  return causes_.insert(cause).second;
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

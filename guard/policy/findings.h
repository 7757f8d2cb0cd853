// Faults that were found, stored once for each line and counted after that.
#ifndef DEVGUARD_GUARD_POLICY_FINDINGS_H_
#define DEVGUARD_GUARD_POLICY_FINDINGS_H_

#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "guard/base/rule_table.h"
#include "guard/base/sites.h"
#include "guard/policy/policy.h"

namespace devguard {

// Where a hint goes: it replaces `line` to `last_line`, or is inserted before `line`.
struct Edit {
  std::string file;
  int line = 0;
  int last_line = 0;
  bool insert = false;
};

struct Fix {
  std::string hint;
  std::optional<Edit> edit;
};

// New text for an exact range of a file. Columns count UTF-8 bytes from 0, and the end is excluded.
struct TextEdit {
  std::string file;
  int line = 0;
  int column = 0;
  int end_line = 0;
  int end_column = 0;
  std::string text;
  std::string source;  // The whole first line as it was, which shows whether the file has changed.
  // Ask IsSafe(). Older reports have `safe` on edits that nothing proved, and they lack `proved`.
  bool safe = false;
  bool proved = false;
};
using Patch = std::vector<TextEdit>;

// Whether there are edits, and each of them is proved safe.
bool IsSafe(const Patch& patch);

struct Explanation {
  std::string source;        // The statement at the site, if its file can be read.
  std::string message;       // One sentence a line.
  std::string hint;          // Empty if no cure is known.
  std::optional<Edit> edit;  // Absent if the hint is a command, or has no known place.
  std::optional<Site> origin;
  // Of a race, the access that is not at the site. Of a stale graph, the line that has changed it.
  std::optional<Site> other_site;
  bool is_silent = false;          // torch raises nothing, although the rule is about errors.
  std::string outcome;             // What devguard did.
  std::string task;                // The Dask task that was running.
  bool known = false;              // It is in the baseline.
  std::optional<Site> inside;      // The library's frame, if the site only called the library.
  std::vector<Fix> further_fixes;  // For the line's other strays.
  std::string cause;               // The same for findings that one patch cures.
  Patch edits;
  std::vector<Patch> alternatives;
};

// One without edits is a cause of its own.
void NameCause(Rule rule, const Site& site, Explanation& explanation);

// Adds a second stray of the same line. Returns false if `first` already has its cure.
bool AddStray(Explanation& first, const Explanation& second);

// A process in which a finding occurred.
struct Witness {
  std::string process;
  std::optional<int> rank;
  std::string gpu;
  std::string task;
  int64_t count = 0;
};

inline void Accumulate(std::optional<double>& total, const std::optional<double>& part) {
  if (part) total = total.value_or(0) + *part;
}

struct Finding {
  // The best figure for the time that advice can save. Older reports have only the time blocked.
  std::optional<double> Cost() const {
    return saving_seconds ? saving_seconds : lost_seconds ? lost_seconds : cost_seconds;
  }
  const char* Severity() const { return explanation.is_silent ? "warning" : SeverityName(rule); }
  std::set<int> Ranks() const;
  // Adds the counts, bytes and times of another.
  void AddOccurrences(const Finding& other);

  Rule rule{};
  Action action{};
  Site site;
  Explanation explanation;
  int64_t count = 0;
  int64_t bytes = 0;
  std::optional<double> cost_seconds;  // These three are Advice's.
  std::optional<double> saving_seconds;
  std::optional<double> lost_seconds;
  std::vector<Witness> witnesses;
};

// Only the first hint, without its place. Empty if no cure is known.
std::string FormatBriefFix(const Explanation& explanation);

// Each on a new line, followed by a warning if they are unsafe. Empty if no cure is known.
std::string FormatFixes(const Explanation& explanation);

// The text of a warning, or of a note on an exception.
std::string FormatFinding(Rule rule, const Site& site, const Explanation& explanation);

// Thread-safe.
class FindingStore {
 public:
  using Key = std::tuple<Rule, Action, SiteId>;

  // A line can have several faults, so each of its first few expressions needs an explanation.
  bool Contains(const Key& key, ExpressionId expression = kNowhere) const;

  // Has each finding count as unknown until it has been added again. Counts go on.
  void Rearm();

  // Counts one more occurrence, if the finding is known.
  bool Repeat(const Key& key, int64_t bytes, ExpressionId expression = kNowhere);

  // Returns false if the line's finding already says all this. It is then counted as a repeat.
  bool Add(const Key& key, const Site& site, const Explanation& explanation, int64_t bytes,
           ExpressionId expression = kNowhere);

  // A withdrawn finding has a count of 0, and is left out of reports.
  void SetWithdrawn(const Key& key, bool is_withdrawn);

  // Returns true only the first time.
  bool AnnounceCause(const std::string& cause);

  size_t size() const;

  // In the order of their first occurrence.
  std::vector<Finding> Snapshot() const;

 private:
  struct Announced {
    bool Covers(ExpressionId expression) const;

    size_t position = 0;
    std::vector<ExpressionId> expressions;
  };

  mutable std::mutex mutex_;
  std::vector<Finding> findings_;
  absl::flat_hash_map<Key, size_t> positions_;
  absl::flat_hash_map<Key, Announced> announced_;
  absl::flat_hash_set<std::string> causes_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_POLICY_FINDINGS_H_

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

struct Explanation {
  std::string source;        // The statement at the site, if its file can be read.
  std::string message;       // One sentence a line.
  std::string hint;          // Empty if no cure is known.
  std::optional<Edit> edit;  // Absent if the hint is a pattern, not the user's own code.
  std::optional<Site> origin;
  std::string outcome;  // What devguard did.
  std::string task;     // The Dask task that was running.
  bool known = false;   // It is in the baseline.
};

// A process in which a finding occurred.
struct Witness {
  std::string process;
  std::optional<int> rank;
  std::string gpu;
  std::string task;
  int64_t count = 0;
};

struct Finding {
  std::optional<double> Cost() const { return saving_seconds ? saving_seconds : cost_seconds; }
  std::set<int> Ranks() const;

  Rule rule{};
  Action action{};
  Site site;
  Explanation explanation;
  int64_t count = 0;
  int64_t bytes = 0;
  std::optional<double> cost_seconds;  // These two are Advice's.
  std::optional<double> saving_seconds;
  std::vector<Witness> witnesses;
};

// The text of a warning, or of a note on an exception.
std::string FormatFinding(Rule rule, const Site& site, const Explanation& explanation);

// Thread-safe.
class FindingStore {
 public:
  using Key = std::tuple<Rule, Action, SiteId>;

  bool Contains(const Key& key) const;

  // Has each finding count as unknown until it has been added again. Counts go on.
  void Rearm();

  // Counts one more occurrence, if the finding is known.
  bool Repeat(const Key& key, int64_t bytes);

  // Returns false if another thread added it first; it is then counted as a repeat.
  bool Add(const Key& key, const Site& site, const Explanation& explanation, int64_t bytes);

  size_t size() const;

  // In the order of their first occurrence.
  std::vector<Finding> Snapshot() const;

 private:
  mutable std::mutex mutex_;
  std::vector<Finding> findings_;
  absl::flat_hash_map<Key, size_t> positions_;
  absl::flat_hash_map<Key, size_t> announced_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_POLICY_FINDINGS_H_

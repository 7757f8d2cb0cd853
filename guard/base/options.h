// The table of options. It drives the environment variables, the flags, configure(),
// pyproject.toml, the help and docs/options.md.
#ifndef DEVGUARD_GUARD_BASE_OPTIONS_H_
#define DEVGUARD_GUARD_BASE_OPTIONS_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "guard/base/rule_table.h"

namespace devguard {

enum class Mode : uint8_t { kMigrate, kStrict, kObserve, kOff };
enum class Summary : uint8_t { kAuto, kAlways, kNever };
enum class LedgerSource : uint8_t { kCupti, kAuto, kImports };

// What a value was in TOML or Python, before it became text.
enum class Given : uint8_t { kText, kListOfText, kOther };

struct Suppression {
  Rule rule;
  std::string glob;
};

// Step N lasts from the start of the Nth backward pass to that of the next. Step 0 is the set-up.
struct StepWindow {
  uint32_t first = 0;
  uint32_t last = 0;

  friend bool operator==(const StepWindow&, const StepWindow&) = default;
};

struct Options {
  static constexpr int kSimulateAuto = -1;
  static constexpr int kMaxSimulated = 16;

  // Every field at the default that the table gives it.
  Options();

  // Leaves the options as they were if it fails. An empty value restores the default.
  absl::Status Set(absl::string_view name, absl::string_view value, Given given = Given::kText);

  bool Suppresses(Rule rule, const std::string& file) const;

  Mode mode{};
  std::optional<StepWindow> timeline_steps;
  int simulate = 0;
  int64_t simulate_memory = 0;  // 0 for as much as the host has.
  std::string report;
  std::string timeline;
  LedgerSource ledger_source{};
  Summary summary{};
  std::vector<std::string> user_code;
  std::vector<Suppression> suppress;
  std::string baseline;
  std::string cache;
  // How relative paths were resolved, as variables for child processes. See AnchorOutputs.
  std::map<std::string, std::string> anchors;
};

struct OptionRow {
  const char* name;
  const char* default_value;
  const char* help;
  absl::Status (*parse)(absl::string_view value, Options& options);
  // Set where any text would parse, or `report = false` would name a file "False".
  Given widest = Given::kOther;
};

absl::Span<const OptionRow> OptionTable();

const char* ModeName(Mode mode);

// A relative glob matches at any depth, and a folder matches everything below it.
bool PathMatches(const std::string& glob, const std::string& file);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_OPTIONS_H_

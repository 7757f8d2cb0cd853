#include "guard/base/options.h"

#include <fnmatch.h>

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "guard/base/format.h"
#include "guard/base/suggestions.h"

namespace devguard {
namespace {

constexpr size_t kMaxValueBytes = 65536;
constexpr const char* kModeNames[] = {"migrate", "strict", "observe", "off"};
constexpr const char* kSummaryNames[] = {"auto", "always", "never"};
constexpr const char* kLedgerSourceNames[] = {"cupti", "auto", "imports"};

template <typename Enum>
absl::Status ParseChoice(absl::string_view what, absl::Span<const char* const> names,
                         absl::string_view value, Enum& field) {
  const auto* found = std::find(names.begin(), names.end(), Normalize(value));
  if (found == names.end()) return UnknownWord(what, value, {names.begin(), names.end()});
  field = static_cast<Enum>(found - names.begin());
  return absl::OkStatus();
}

template <std::string Options::*kField>
absl::Status ParsePath(absl::string_view value, Options& options) {
  (options.*kField).assign(value.data(), value.size());
  return absl::OkStatus();
}

std::vector<std::string> SplitList(absl::string_view value) {
  std::vector<std::string> items = absl::StrSplit(value, ',', absl::SkipWhitespace());
  for (std::string& item : items) absl::StripAsciiWhitespace(&item);
  return items;
}

absl::Status ParseSimulate(absl::string_view value, Options& options) {
  int count = 0;
  if (Normalize(value) == "auto") {
    count = Options::kSimulateAuto;
  } else if (!absl::SimpleAtoi(value, &count) || count < 0 || count > Options::kMaxSimulated) {
    return absl::InvalidArgumentError(
        absl::StrFormat("simulate takes a number of GPUs from 0 to %d, or 'auto', not '%s'.",
                        Options::kMaxSimulated, value));
  }
  options.simulate = count;
  return absl::OkStatus();
}

absl::Status ParseSimulateMemory(absl::string_view value, Options& options) {
  constexpr int64_t kSmallest = 1'000'000;  // A bare 16 most likely means gigabytes.
  const absl::StatusOr<int64_t> bytes = value.empty() ? 0 : ParseBytes(value);
  if (!bytes.ok() || (!value.empty() && *bytes < kSmallest)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "simulate_memory takes a size from 1 MB up, such as '16GB' or '16 GiB', not '%s'.", value));
  }
  options.simulate_memory = *bytes;
  return absl::OkStatus();
}

absl::Status ParseTimelineSteps(absl::string_view value, Options& options) {
  const std::vector<absl::string_view> ends = absl::StrSplit(value, '-');
  StepWindow window;
  if (!value.empty() &&
      (ends.size() > 2 || !absl::SimpleAtoi(ends.front(), &window.first) ||
       !absl::SimpleAtoi(ends.back(), &window.last) || window.first > window.last)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "timeline_steps takes the first and the last step, such as '100-110', not '%s'.", value));
  }
  options.timeline_steps = value.empty() ? std::nullopt : std::optional(window);
  return absl::OkStatus();
}

absl::Status ParseSuppress(absl::string_view value, Options& options) {
  std::vector<Suppression> parsed;
  for (const std::string& item : SplitList(value)) {
    const std::pair<absl::string_view, absl::string_view> halves =
        absl::StrSplit(item, absl::MaxSplits(':', 1));
    const absl::StatusOr<Rule> rule = ParseRule(halves.first);
    if (!rule.ok()) return rule.status();
    parsed.push_back({*rule, std::string(absl::StripAsciiWhitespace(halves.second))});
  }
  options.suppress = std::move(parsed);
  return absl::OkStatus();
}

constexpr OptionRow kOptions[] = {
    {"mode", "migrate",
     "`migrate`: repair, and warn once per cause. `strict`: raise with the hint. `observe`: change "
     "nothing, add the hint to torch's error and record it. `off`.",
     [](absl::string_view value, Options& options) {
       return ParseChoice("mode", kModeNames, value, options.mode);
     }},
    {"simulate", "0",
     "Number of simulated GPUs, backed by host memory. `auto`: one if there is no real GPU.",
     ParseSimulate},
    {"simulate_memory", "",
     "Size of each simulated GPU, such as `16GB`. Without it, that of the host's memory.",
     ParseSimulateMemory},
    {"report", "", "Path of the JSON report. `%p` is the process id and `%r` the rank.",
     ParsePath<&Options::report>, Given::kText},
    {"timeline", "",
     "Path of a Chrome-format trace, named as for `report`. Turns on GPU-side timing.",
     ParsePath<&Options::timeline>, Given::kText},
    {"timeline_steps", "",
     "Limits the `timeline` to these steps, such as `100-110`. Each backward pass begins a step.",
     ParseTimelineSteps},
    {"ledger_source", "auto",
     "How copies and syncs are seen. `cupti`: through CUPTI whenever no other tool has it. `auto`: "
     "through torch's import slots, unless something needs CUPTI. `imports`: never through CUPTI.",
     [](absl::string_view value, Options& options) {
       return ParseChoice("ledger_source", kLedgerSourceNames, value, options.ledger_source);
     }},
    {"summary", "auto",
     "Whether to print the summary at exit: `always`, `never`, or `auto`: when there is a fault, a "
     "timeline, advice that loses 2% of the run, or transfers that lose 2% of it and one second.",
     [](absl::string_view value, Options& options) {
       return ParseChoice("summary", kSummaryNames, value, options.summary);
     }},
    {"user_code", "",
     "Comma-separated path globs that count as your code although they are installed packages.",
     [](absl::string_view value, Options& options) {
       options.user_code = SplitList(value);
       return absl::OkStatus();
     },
     Given::kListOfText},
    {"suppress", "",
     "Comma-separated `rule` or `rule:path-glob`. Silences findings; the mode still decides on "
     "repair.",
     ParseSuppress},
    {"baseline", "", "Path of a file of known findings, which strict mode repairs and lets pass.",
     ParsePath<&Options::baseline>, Given::kText},
    {"cache", "",
     "Folder for the parts compiled against your torch. Without it, `devguard` under "
     "`$XDG_CACHE_HOME` or `~/.cache`.",
     ParsePath<&Options::cache>, Given::kText},
};

}  // namespace

Options::Options() {
  for (const OptionRow& row : kOptions) row.parse(row.default_value, *this).IgnoreError();
}

absl::Status Options::Set(absl::string_view name, absl::string_view value, Given given) {
  if (name.size() + value.size() > kMaxValueBytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("an option is limited to %d bytes.", kMaxValueBytes));
  }
  if (absl::StrContains(value, '\0'))
    return absl::InvalidArgumentError("an option cannot hold a null character.");
  const std::string wanted = absl::StrReplaceAll(Normalize(name), {{"-", "_"}});
  value = absl::StripAsciiWhitespace(value);
  std::vector<std::string> names;
  for (const OptionRow& row : kOptions) {
    if (wanted == row.name && given > row.widest) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s takes %s, not %s. An empty string restores the default.", row.name,
          row.widest == Given::kText ? "one path as a string" : "a string or a list of strings",
          value));
    }
    if (wanted == row.name) return row.parse(value.empty() ? row.default_value : value, *this);
    names.emplace_back(row.name);
  }
  return UnknownWord("option", name, names);
}

bool Options::Suppresses(Rule rule, const std::string& file) const {
  return std::any_of(suppress.begin(), suppress.end(), [&](const Suppression& entry) {
    return entry.rule == rule && (entry.glob.empty() || PathMatches(entry.glob, file));
  });
}

absl::Span<const OptionRow> OptionTable() { return kOptions; }

const char* ModeName(Mode mode) { return kModeNames[static_cast<int>(mode)]; }

bool PathMatches(const std::string& glob, const std::string& file) {
  const std::string pattern(absl::StripSuffix(absl::StripPrefix(glob, "./"), "/"));
  return fnmatch(pattern.c_str(), file.c_str(), FNM_LEADING_DIR) == 0 ||
         fnmatch(("*/" + pattern).c_str(), file.c_str(), FNM_LEADING_DIR) == 0;
}

}  // namespace devguard

#include "guard/transfers/budget.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

constexpr size_t kLinesNamed = 10;

struct Measure {
  std::optional<int64_t> Limits::*limit;
  int64_t (*amount)(const Transfer& row);
  std::string (*spell)(int64_t amount);
};

bool Crosses(const Transfer& row) {
  return row.kind != TransferKind::kSync && row.kind != TransferKind::kDeviceToDevice;
}

constexpr Measure kMeasures[] = {
    {&Limits::syncs,
     [](const Transfer& row) { return row.kind == TransferKind::kSync ? row.count : 0; },
     [](int64_t count) { return Plural(count, "sync"); }},
    {&Limits::copies, [](const Transfer& row) { return Crosses(row) ? row.count : 0; },
     [](int64_t count) { return absl::StrCat(count, count == 1 ? " copy" : " copies"); }},
    {&Limits::bytes, [](const Transfer& row) { return Crosses(row) ? row.bytes : 0; }, FormatBytes},
};

}  // namespace

std::string DescribeExcess(const Limits& limits, const std::vector<Transfer>& spent,
                           const std::vector<Finding>& advice) {
  std::string text;
  for (const Measure& measure : kMeasures) {
    const std::optional<int64_t>& limit = limits.*measure.limit;
    std::map<Site, int64_t> by_line;
    int64_t total = 0;
    for (const Transfer& row : spent) {
      const int64_t amount = measure.amount(row);
      if (amount > 0) by_line[row.site] += amount;
      total += amount;
    }
    if (!limit || total <= *limit) continue;
    absl::StrAppend(&text, text.empty() ? "" : "\n", "devguard: ", measure.spell(total),
                    ", over a budget of ", measure.spell(*limit));
    std::vector<std::pair<Site, int64_t>> lines(by_line.begin(), by_line.end());
    std::stable_sort(lines.begin(), lines.end(),
                     [](const auto& a, const auto& b) { return a.second > b.second; });
    for (const auto& [site, amount] : absl::MakeSpan(lines).subspan(0, kLinesNamed)) {
      absl::StrAppend(&text, "\n  ", FileAndLine(site.file, site.line), " in ", site.function, ": ",
                      measure.spell(amount));
      for (const Finding& finding : advice) {
        if (finding.site == site)
          text += absl::StrReplaceAll(FormatFixes(finding.explanation), {{"\n", "\n  "}});
      }
    }
    if (lines.size() > kLinesNamed)
      absl::StrAppend(&text, "\n  and ", lines.size() - kLinesNamed, " more lines");
  }
  return text;
}

}  // namespace devguard

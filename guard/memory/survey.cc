#include "guard/memory/survey.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"

namespace devguard {

const char* MemoryKindName(MemoryKind kind) {
  constexpr const char* kNames[kMemoryKinds] = {"parameters",        "gradients",
                                                "optimizer state",   "tensors",
                                                "saved activations", "no holder found"};
  return kNames[static_cast<int>(kind)];
}

std::vector<MemoryShare> SharesOf(const MemorySurvey& survey) {
  std::map<std::tuple<int, MemoryKind, int, Keeper>, size_t> positions;
  std::vector<MemoryShare> shares;
  for (const Holding& holding : survey.holdings) {
    const auto [entry, added] = positions.try_emplace(
        {holding.holder, holding.kind, holding.gpu, holding.keeper}, shares.size());
    if (added)
      shares.push_back({holding.holder, holding.kind, holding.gpu, {}, {}, holding.keeper});
    shares[entry->second].live.Add(holding.live);
    shares[entry->second].origins[holding.made].Add(holding.live);
  }
  std::ranges::sort(shares, {}, [](const MemoryShare& share) {
    return std::tuple(-share.live.bytes, share.kind, share.holder);
  });
  return shares;
}

std::string DescribeOrigins(const MemoryByOrigin& origins, const SiteTable& sites) {
  const std::vector<MemoryLine> lines = MemoryByLine(origins, sites);
  if (lines.empty()) return "";
  const auto place = [&](size_t i) { return FileAndLine(lines[i].site.file, lines[i].site.line); };
  if (lines.size() < 3)
    return lines.size() == 1 ? place(0) : absl::StrCat(place(0), " and ", place(1));
  return absl::StrCat(place(0), ", ", place(1), " and ",
                      Plural(std::ssize(lines) - 2, "more line"));
}

std::string DescribeMemoryExcess(int64_t peak, int64_t limit, const std::vector<MemoryLine>& kept) {
  constexpr size_t kLinesNamed = 5;
  std::string text = absl::StrCat("devguard: a peak of ", FormatBytes(peak),
                                  " of GPU memory, over a budget of ", FormatBytes(limit));
  for (const MemoryLine& line : absl::MakeSpan(kept).subspan(0, kLinesNamed)) {
    absl::StrAppend(&text, "\n  ", FileAndLine(line.site.file, line.site.line), " in ",
                    line.site.function, ": ", FormatBytes(line.bytes), " still live");
  }
  return text;
}

}  // namespace devguard

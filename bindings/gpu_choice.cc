#include "bindings/gpu_choice.h"

#include <pybind11/stl.h>

#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "bindings/evidence.h"
#include "bindings/incident.h"
#include "bindings/success_path.h"
#include "guard/core/reporting.h"

namespace devguard {
namespace {

// More than a probe of the default GPU before set_device() makes.
constexpr int kResultsToDecide = 200;

struct GpuUse {
  int results = 0;
  SpotId first = kNowhere;
};

std::map<int, GpuUse>& GpuUses() {
  static auto* const uses = new std::map<int, GpuUse>;
  return *uses;
}

// They cannot change once CUDA has started.
const std::vector<std::string>& VisibleGpus() {
  static auto* const visible = new std::vector<std::string>;
  if (visible->empty()) {
    const Inside inside;
    auto uuids = PythonFunction("gpus", "visible_uuids")().cast<std::vector<std::string>>();
    if (visible->empty()) *visible = std::move(uuids);  // Python may have let another thread in.
  }
  return *visible;
}

// Enters the busiest GPU as this process's own. Returns it with the line that first used it.
std::pair<std::string, SpotId> NoteChoice() {
  const auto [index, use] = *std::max_element(
      GpuUses().begin(), GpuUses().end(),
      [](const auto& a, const auto& b) { return a.second.results < b.second.results; });
  Process role = Runtime::Get().role();
  role.gpu = VisibleGpus().at(index);
  Runtime::Get().SetRole(role);
  return {role.gpu, use.first};
}

void CompareWithOtherRanks() {
  alerts &= ~kChoosingGpu;
  const auto [gpu, first_use] = NoteChoice();
  std::vector<GpuChoice> choices;
  for (const std::string& text :
       PostToJob("gpu", absl::StrCat(DescribeThisProcess().Label(), "\n", gpu, "\n",
                                     absl::StrJoin(VisibleGpus(), "\n")))) {
    const std::vector<std::string> lines = absl::StrSplit(text, '\n');
    choices.push_back({lines.at(0), "", lines.at(1), {lines.begin() + 2, lines.end()}});
  }
  FlagSharedGpu(choices, true, first_use);
}

}  // namespace

void WatchGpuChoice() { alerts |= kChoosingGpu; }

bool NoteGpuResult(Device device) {
  const Caller caller = CurrentCallerWithGil();
  GpuUse& use = GpuUses()[device.index];
  if (use.first == kNowhere) use.first = caller.spot;
  if (++use.results < kResultsToDecide || Inside::Active()) return true;
  try {
    if (!Contain(Part::kSilentFaults, CompareWithOtherRanks)) alerts &= ~kChoosingGpu;
    return true;
  } catch (const Interruption& interruption) {
    interruption.error.Restore();
    return false;
  }
}

void SettleGpuChoice() {
  if ((alerts & kChoosingGpu) == 0 || GpuUses().empty()) return;
  try {
    Contain(Part::kSilentFaults, CompareWithOtherRanks);
  } catch (const Interruption&) {
    // Strict mode has counted it, and the summary shows it.
  }
}

py::object ChosenGpu() {
  if (GpuUses().empty()) return py::none();
  const auto [gpu, first_use] = NoteChoice();
  if ((alerts & kChoosingGpu) != 0) return py::none();
  const Site& site = Runtime::Get().sites().SiteOf(first_use);
  return py::make_tuple(gpu, VisibleGpus(), py::make_tuple(site.file, site.line, site.function));
}

void FlagSharedGpu(const std::vector<GpuChoice>& choices, bool are_ranks, SpotId spot) {
  std::optional<Explanation> found = ExplainSharedGpu(choices, are_ranks);
  if (!found) return;
  Incident incident(Rule::kSharedGpu, spot);
  const auto explain = [&] {
    const CopyEvidence evidence = CollectCopyEvidence(spot, kNowhere);
    if (evidence.statement) found->source = evidence.statement->text;
    return *found;
  };
  incident.Flag("", explain);
}

}  // namespace devguard

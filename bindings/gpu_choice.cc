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

std::pair<int, GpuUse> BusiestGpu() {
  return *std::max_element(GpuUses().begin(), GpuUses().end(), [](const auto& a, const auto& b) {
    return a.second.results < b.second.results;
  });
}

std::vector<std::string> VisibleGpus() {
  const Inside inside;
  return PythonFunction("gpus", "visible_uuids")().cast<std::vector<std::string>>();
}

void NoteChoice(const std::string& uuid) {
  Process role = Runtime::Get().role();
  role.gpu = uuid;
  Runtime::Get().SetRole(role);
}

void CompareWithOtherRanks() {
  alerts &= ~kChoosingGpu;
  const auto [index, use] = BusiestGpu();
  const std::vector<std::string> visible = VisibleGpus();
  NoteChoice(visible.at(index));
  std::vector<GpuChoice> choices;
  for (const std::string& text :
       PostToJob("gpu", absl::StrCat(DescribeThisProcess().Label(), "\n", visible[index], "\n",
                                     absl::StrJoin(visible, "\n")))) {
    const std::vector<std::string> lines = absl::StrSplit(text, '\n');
    choices.push_back({lines.at(0), "", lines.at(1), {lines.begin() + 2, lines.end()}});
  }
  FlagSharedGpu(choices, true, use.first);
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
  const auto [index, use] = BusiestGpu();
  const std::vector<std::string> visible = VisibleGpus();
  NoteChoice(visible.at(index));
  const Site& site = Runtime::Get().sites().SiteOf(use.first);
  return py::make_tuple(visible[index], visible,
                        py::make_tuple(site.file, site.line, site.function));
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
  if (are_ranks) return incident.Flag("", explain);
  try {
    incident.Flag("", explain);
  } catch (const Interruption& interruption) {
    interruption.error.Restore();
    throw py::error_already_set();
  }
}

}  // namespace devguard

// shared-gpu: finds out which GPU a rank or worker computes on. Needs the GIL.
#include "guard/rules/shared_gpu.h"

#include <pybind11/stl.h>

#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/tensors.h"
#include "guard/abi/tensor_facts.h"
#include "guard/process/node_ranks.h"
#include "guard/process/outputs.h"

namespace devguard {

extern const Observer kSharedGpu;

namespace {

// Large enough that a few tensors made on the default GPU before set_device() do not decide it.
constexpr int kResultsToDecide = 200;

struct GpuUse {
  int results = 0;
  ExpressionId first = kNowhere;
};

std::map<int, GpuUse>& GpuUses() {
  static auto* const uses = new std::map<int, GpuUse>;
  return *uses;
}

// They cannot change once CUDA has started.
const std::vector<std::string>& VisibleGpus() {
  static auto* const visible = new std::vector<std::string>;
  if (visible->empty()) {
    const InsideGuard inside;
    auto uuids = python.visible_gpus();
    if (visible->empty()) *visible = std::move(uuids);  // Python may have let another thread in.
  }
  return *visible;
}

// Records the GPU with the most results as this process's own. Returns it with the line that first
// used it.
std::pair<std::string, ExpressionId> NoteChoice() {
  const auto [index, use] = *std::max_element(
      GpuUses().begin(), GpuUses().end(),
      [](const auto& a, const auto& b) { return a.second.results < b.second.results; });
  Process role = Runtime::Get().role();
  role.gpu = VisibleGpus().at(index);
  Runtime::Get().SetRole(role);
  return {role.gpu, use.first};
}

void FlagSharedGpu(const std::vector<GpuChoice>& choices, bool are_ranks, ExpressionId expression) {
  std::optional<Explanation> found = ExplainSharedGpu(choices, are_ranks);
  if (!found) return;
  Incident incident(Rule::kSharedGpu, expression);
  const auto explain = [&] {
    found->source = StatementText(expression);
    return *found;
  };
  incident.Flag("", explain);
}

void CompareWithOtherRanks() {
  SetInterest(kSharedGpu, Interest::kNothing);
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

// Counts results on each GPU, until it is clear where most of them are.
bool NoteResult(const Call& /*call*/, PyObject* result) {
  if (!torch.loaded() || !IsTensor(result)) return true;
  const Place place = PlaceOf(result);
  if (!place.device.is_cuda() || place.opaque) return true;
  GpuUse& use = GpuUses()[place.device.index];
  if (use.first == kNowhere) use.first = CurrentCallerWithGil().expression;
  if (++use.results < kResultsToDecide || InsideGuard::Active()) return true;
  SetInterest(kSharedGpu, Interest::kNothing);
  return ContainOrRaise(Part::kSilentFaults, CompareWithOtherRanks);
}

// For a process that ends before the choice is clear.
void SettleGpuChoice() {
  if (!IsInterested(kSharedGpu) || GpuUses().empty()) return;
  try {
    Contain(Part::kSilentFaults, CompareWithOtherRanks);
  } catch (const Interruption&) {
    // Strict mode has counted it, and the summary shows it.
  }
}

// The UUID, the visible UUIDs and the line that first used it. None until the choice is clear.
py::object ChosenGpu() {
  if (GpuUses().empty()) return py::none();
  const auto [gpu, first_use] = NoteChoice();
  if (IsInterested(kSharedGpu)) return py::none();
  const Site& site = Runtime::Get().sites().SiteOf(first_use);
  return py::make_tuple(gpu, VisibleGpus(), py::make_tuple(site.file, site.line, site.function));
}

void BindGpuChoice(py::module_& module) {
  using Choice = std::tuple<std::string, std::string, std::string, std::vector<std::string>>;
  module.def("watch_gpu_choice", [] { SetInterest(kSharedGpu, Interest::kEveryCall); });
  module.def("settle_gpu_choice", SettleGpuChoice);
  module.def("flag_shared_workers", [](const std::vector<Choice>& rows, const std::string& file,
                                       int line, const std::string& function) {
    std::vector<GpuChoice> choices;
    choices.reserve(rows.size());
    for (const auto& [process, host, gpu, visible] : rows)
      choices.push_back({process, host, gpu, visible});
    SiteTable& sites = Runtime::Get().sites();
    FlagSharedGpu(choices, false,
                  sites.InternExpression({sites.InternSite({file, line, function})}));
  });
  module.def("gpu_choice", ChosenGpu);
}

}  // namespace

constexpr Observer kSharedGpu = {
    .bind = BindGpuChoice, .before_report = [] { ChosenGpu(); }, .after_call = NoteResult};

}  // namespace devguard

// What devguard.memory() asks of the C++ layer.
#include "bindings/memory/holders.h"
#include "bindings/module/parts.h"
#include "guard/base/paths.h"
#include "guard/process/runtime.h"

namespace devguard {
namespace {

// Rows with the fields of `Holding` in api/memory.py, and whether the search has finished.
py::tuple SurveyMemory() {
  const MemorySurvey survey = FindHolders(AllFrames(Stack::Capture())).survey;
  const SiteTable& sites = Runtime::Get().sites();
  py::list rows;
  for (const MemoryShare& share : SharesOf(survey)) {
    const auto add = [&](py::handle site, int64_t bytes, int64_t tensors) {
      const std::string name =
          share.holder == Holding::kNoHolder ? "" : survey.holders[share.holder].Name();
      rows.append(
          py::make_tuple(site, Text(name), MemoryKindName(share.kind), share.gpu, bytes, tensors));
    };
    for (const MemoryLine& line : MemoryByLine(share.origins, sites))
      add(py::make_tuple(Text(KnownName(line.site.file)), line.site.line, line.site.function),
          line.bytes, line.tensors);
    if (const auto unseen = share.origins.find(kNowhere); unseen != share.origins.end())
      add(py::none(), unseen->second.bytes, unseen->second.tensors);
  }
  return py::make_tuple(rows, survey.is_complete);
}

}  // namespace

void BindMemory(py::module_& module) {
  module.def("survey_memory", SurveyMemory);
  py::enum_<Keeper>(module, "Keeper")
      .value("VARIABLE", Keeper::kVariable)
      .value("RUNNING_CALL", Keeper::kRunningCall)
      .value("PREDICTIONS", Keeper::kPredictions)
      .value("HANDLED_ERROR", Keeper::kHandledError)
      .value("LATEST_ERROR", Keeper::kLatestError);
}

}  // namespace devguard

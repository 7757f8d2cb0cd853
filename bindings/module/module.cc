// _devguard._native: what the Python layer can ask of the C++ one.
#include <pybind11/stl.h>

#include "bindings/guard/incident.h"
#include "bindings/guard/ledger_source.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/guard/scopes.h"
#include "bindings/guard/tensors.h"
#include "bindings/module/parts.h"
#include "bindings/repair/state_relocation.h"
#include "guard/base/console.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"
#include "guard/process/finish.h"
#include "guard/process/outputs.h"
#include "guard/process/strict_exit.h"
#include "guard/process/worker_channel.h"
#include "guard/process/worker_reports.h"
#include "guard/repair/placement.h"

namespace devguard {
namespace {

void BindOptions(py::module_& module) {
  py::class_<Options>(module, "Options")
      .def(py::init([] { return Runtime::Get().options(); }))
      .def(
          "set",
          [](Options& options, const std::string& name, const std::string& value, int given) {
            Check(options.Set(name, value, static_cast<Given>(given)));
            AnchorOutputs(options);
          },
          py::arg("name"), py::arg("value"), py::arg("given") = 0)
      .def("check", [](const Options& options) { Check(CheckOutputs(options)); })
      .def("apply",
           [](const Options& options) {
             NoteNewTimelineWindow(options);
             const bool moves_code = options.user_code != Runtime::Get().options().user_code;
             Runtime::Get().SetOptions(options);
             if (moves_code) ReclassifyCode();
             FollowOptions();
           })
      .def_property_readonly("mode", [](const Options& options) { return ModeName(options.mode); })
      .def_readonly("simulate", &Options::simulate)
      .def_readonly("simulate_memory", &Options::simulate_memory)
      .def_property_readonly("baseline",
                             [](const Options& options) { return Text(options.baseline); })
      .def_property_readonly("cache", [](const Options& options) { return Text(options.cache); })
      .def_property_readonly("claims", [](const Options& options) {
        py::dict claims;
        for (const auto& [variable, claim] : OutputClaims(options))
          claims[Text(variable)] = Text(claim);
        return claims;
      });
  module.def("option_table", [] {
    py::list rows;
    for (const OptionRow& row : OptionTable())
      rows.append(py::make_tuple(row.name, row.default_value, row.help));
    return rows;
  });
  module.attr("SIMULATE_AUTO") = Options::kSimulateAuto;
}

py::object SiteTuple(ExpressionId expression) {
  if (expression == kNowhere) return py::none();
  const Site& site = Runtime::Get().sites().SiteOf(expression);
  return py::make_tuple(Text(KnownName(site.file)), site.line, site.function);
}

py::tuple Where(py::handle tensor) {
  const Origin* known =
      torch.loaded() && IsTensor(tensor.ptr()) ? FindOrigin(PlaceOf(tensor.ptr())) : nullptr;
  const Origin origin = known == nullptr ? Origin{} : *known;
  py::list moves;
  for (const Move& move : origin.moves ? *origin.moves : std::vector<Move>{}) {
    moves.append(py::make_tuple(SiteTuple(move.expression), DeviceName(move.source),
                                DeviceName(move.target), move.discarded));
  }
  return py::make_tuple(SiteTuple(origin.made), moves);
}

// os._exit(), by which forked workers leave too, runs no exit handler.
PyObject* BeforeAbruptExit(const Call& call) {
  Finish();
  bool is_success = false;
  call.ForEachArgument([&](PyObject* argument, Call::Position /*position*/) {
    is_success |= PyLong_Check(argument) && PyObject_Not(argument) == 1;
  });
  Notify<&Observer::catch_up>();
  int swallowed = 0;
  for (const auto& block : CoveringBlocks()) swallowed += static_cast<int>(block->raised.size());
  if (is_success && FailsAtAbruptExit(swallowed)) std::_Exit(1);
  return call.Run();
}

void BindRuntime(py::module_& module) {
  module.def("watch_frames",
             [](std::vector<std::string> framework, std::vector<std::string> libraries) {
               StartWatchingFrames({std::move(framework), std::move(libraries)});
             });
  module.def("set_callbacks", SetCallbacks);
  module.def("install_hooks", InstallHooks);
  module.def("watch_cuda_transfers", WatchCudaTransfers);
  module.def("open_worker_channel", OpenWorkerChannel);
  module.def("is_worker", IsWorker);
  module.def("has_heard_from_workers", HasHeardFromWorkers);
  module.def("hand_over_news", [] { ContainAll(Part::kReportFile, HandOverNews); });
  module.def("watch_exit", [] {
    HookIfPresent(py::module_::import("posix").ptr(), "_exit", BeforeAbruptExit);
    WatchStrictExit();
  });
  module.def("fail_guard",
             [](const std::string& cause) { Runtime::Get().Fail(Part::kGuard, cause); });
  module.def("fail_adapter", [](const std::string& reason) {
    PrintLine("devguard: ", reason);
    Runtime::Get().NoteGap(Part::kAdapters, reason);
    Runtime::Get().outages().Begin(Part::kAdapters, reason);
  });
  module.def("note_closed_stderr", NoteClosedStderr);
  module.def("note_checkpoint_without_rng", [] { checkpoints_lack_rng = true; });
  module.def("note_derived_attributes", [] { derived_attributes_exist = true; });
  module.def("count_strict_failure",
             [](const std::string& note) { Runtime::Get().CountStrictFailure(note); });
  module.def("take_strict_failures", [] {
    py::list notes;
    for (const std::string& note : Runtime::Get().TakeStrictFailures()) notes.append(Text(note));
    return notes;
  });
  module.def("load_baseline", [](const std::string& text, const std::string& root) {
    Check(Runtime::Get().baseline().Load(text, root));
  });
  module.def("accept_all_findings", [] { Runtime::Get().baseline().AcceptAll(); });
  module.def("name_file", NameFile);
  module.def("rearm_findings", [] {
    Runtime::Get().findings().Rearm();
    ForgetAnnouncements();
  });
  module.def("is_device_refusal", [](const py::set& devices, const std::string& error) {
    return devices.size() > 1 && CurrentScope().mode() != Mode::kOff && BlamesDevices(error);
  });
  module.def("where", Where);
}

}  // namespace
}  // namespace devguard

PYBIND11_MODULE(_native, module) {
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(std::move(thrown));
    } catch (const devguard::Interruption& interruption) {
      interruption.error.Restore();
    }
  });
  devguard::BindOptions(module);
  devguard::BindScopes(module);
  devguard::BindRuntime(module);
  devguard::BindReports(module);
  devguard::BindSummaries(module);
  devguard::BindAdapters(module);
  devguard::BindFix(module);
  devguard::BindHistory(module);
  devguard::BindMemory(module);
  devguard::BindSimulator(module);
  devguard::observers = devguard::ObserverTable();
  devguard::Notify<&devguard::Observer::bind>(module);
}

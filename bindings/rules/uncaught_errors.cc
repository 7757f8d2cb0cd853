// Device errors that pass no hook, such as those of a check that is written in Python. They are
// explained when they reach the top of the program. See _devguard/adapters/uncaught.py.
#include "bindings/guard/callbacks.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/explanations.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/scopes.h"
#include "bindings/guard/tensors.h"
#include "guard/process/finish.h"

namespace devguard {
namespace {

using SiteFields = std::tuple<std::string, int, std::string>;

Site SiteFrom(const SiteFields& fields) {
  return {std::get<0>(fields), std::get<1>(fields), std::get<2>(fields)};
}

// Stores the finding, and returns its text. That is empty if the rule is off there.
py::str RecordUncaught(Rule rule, const Site& site, const std::optional<SiteFields>& inside,
                       Explanation explanation) {
  Runtime& runtime = Runtime::Get();
  if (CurrentScope().mode() == Mode::kOff || runtime.options().Suppresses(rule, site.file))
    return "";
  if (inside) explanation.inside = SiteFrom(*inside);
  NameCause(rule, site, explanation);
  if (runtime.findings().Add({rule, Action::kRaised, runtime.sites().InternSite(site)}, site,
                             explanation, 0))
    SaveFinding({rule, Action::kRaised, site, explanation, 1, 0});
  return Text(FormatFinding(rule, site, explanation));
}

PyObject* BeforeExceptHook(const Call& call) {
  Runtime::Get().has_shown_error() = true;
  if (call.positional().size() == 3) {
    try {
      TryExplaining([&] { python.explain_uncaught(call.positional()[1]); });
    } catch (const Interruption&) {  // NOLINT(bugprone-empty-catch): the program is ending anyway.
    }
  }
  return call.Run();
}

void BindUncaughtErrors(py::module_& module) {
  // The builtin keeps its identity, by which programs tell whether someone has replaced it.
  module.def("watch_uncaught_errors", [] {
    HookIfPresent(py::module_::import("sys").ptr(), "__excepthook__", BeforeExceptHook);
  });
  module.def("ask_rules_about", [](const std::string& text, const std::string& note,
                                   py::handle frames, size_t position, const SiteFields& site) {
    SiteTable& sites = Runtime::Get().sites();
    const UncaughtError uncaught{text, note, frames, position,
                                 sites.InternExpression({sites.InternSite(SiteFrom(site))})};
    std::string answer;
    for (const auto explain : ListenersOf<&Observer::on_uncaught>()) {
      if (answer.empty() && torch.loaded()) TryExplaining([&] { answer = explain(uncaught); });
    }
    return Text(answer);
  });
  module.def("record_uncaught",
             [](const std::string& rule, const SiteFields& site,
                const std::optional<SiteFields>& inside, const std::string& cure) {
               return RecordUncaught(Value(ParseRule(rule)), SiteFrom(site), inside,
                                     ExplanationFromJson(cure));
             });
  module.def("record_uncaught_stray",
             [](const SiteFields& site, const std::optional<SiteFields>& inside, py::handle frames,
                size_t position, const std::string& function, py::handle stray, int gpu) {
               if (!torch.loaded()) return py::str();
               MixedCall call = CallWithStray(function.c_str(), "", stray, Py_True,
                                              {Device::kCuda, static_cast<int8_t>(gpu)});
               const auto facts = [&] {
                 return py::dict("frames"_a = frames, "site"_a = position, **FactsOf(call, {}));
               };
               const Cure cure = FindCure("mixed_devices", facts).value_or(Cure{});
               return RecordUncaught(Rule::kMixedDevices, SiteFrom(site), inside,
                                     ExplainStray(call.stray, cure));
             });
}

}  // namespace

extern constexpr Observer kUncaughtErrors = {.bind = BindUncaughtErrors};

}  // namespace devguard

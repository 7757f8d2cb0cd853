#include "bindings/guard/explanations.h"

#include "guard/base/format.h"
#include "guard/process/runtime.h"
#include "guard/rules/messages.h"

namespace devguard {

py::dict FactsOf(MixedCall& call, const Caller& caller) {
  const Place place =
      call.uploads.empty() ? call.stray.operand.tensor.place : PlaceOf(call.uploads.front().tensor);
  const Provenance& provenance = call.stray.provenance = ProvenanceOf(place, caller.expression);
  py::dict operands;
  const StepId step = RecordFault(call.function, call.uploads, caller, &operands);
  return py::dict("stray"_a = call.value, "position"_a = ToPython(call.position),
                  "anchor"_a = call.anchor, "fault"_a = step, "operands"_a = operands,
                  "device"_a = DeviceName(call.gpu), "provenance"_a = Text(provenance.Words()),
                  "made_at"_a = provenance.made ? provenance.made->line : 0);
}

Explanation ExplainMixedCall(const Stack& stack, MixedCall call) {
  const Cure cure =
      FindCure("mixed_devices", stack, [&] { return FactsOf(call, CallerOf(stack)); });
  return ExplainStray(call.stray, cure);
}

MixedCall CallWithStray(const char* function, const char* argument, py::handle stray,
                        py::handle anchor, Device destination) {
  Operand operand{torch.api.describe(Unwrap(stray.ptr())), argument};
  operand.destination = destination;
  MixedCall call{"", {function, operand, !anchor.is_none()}, stray, {0}, anchor, {}, destination};
  if (!destination.is_cpu()) call.uploads = {{stray.ptr(), call.position}};
  return call;
}

Explanation ExplainFault(const Stack& stack, const CallFault& fault) {
  return ExplainCallFault(fault, FindCure("call_faults", stack, [&] {
                            return py::dict("kind"_a = fault.name(),
                                            "found"_a = DeviceName(fault.found),
                                            "wanted"_a = fault.literal());
                          }));
}

Explanation EarlierExplanation(Rule rule, ExpressionId repaired, const Stack& stack) {
  const Site& site = Runtime::Get().sites().SiteOf(repaired);
  Explanation explanation;
  for (const Finding& finding : Runtime::Get().findings().Snapshot()) {
    if (finding.rule == rule && finding.site.file == site.file && finding.site.line == site.line)
      explanation = finding.explanation;
  }
  explanation.source = StatementText(stack.expression);
  explanation.origin = site;
  return explanation;
}

}  // namespace devguard

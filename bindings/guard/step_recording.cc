#include "bindings/guard/step_recording.h"

#include "absl/algorithm/container.h"
#include "absl/hash/hash.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/origin_lookup.h"
#include "guard/base/uncounted.h"

namespace devguard {
namespace {

uint32_t HashOfCallers() {
  size_t hash = 0;
  for (const Frame& frame : Stack::Capture().frames) {
    // A recursion would make new inputs without end, so each place counts once or not at all.
    if (frame.kind() == CodeKind::kUser) hash ^= absl::HashOf(frame.code(), frame.offset());
  }
  return static_cast<uint32_t>(hash);
}

int64_t BytesOf(PyObject* tensor) { return torch.api.describe(Unwrap(tensor)).bytes; }

// Returns the bytes of the GPU operands that need a gradient.
int64_t MarkWrites(const Call& call, KnownOperands& operands) {
  int64_t gradient_bytes = 0;
  for (KnownOperand& operand : operands) {
    operand.is_written = IsWritten(call, operand.position);
    if (!operand.place.device.is_cpu() && torch.api.describe(Unwrap(operand.tensor)).needs_gradient)
      gradient_bytes += BytesOf(operand.tensor);
  }
  return gradient_bytes;
}

[[gnu::cold]] void TellListener(StepId id, const py::dict& operands) {
  TryExplaining([&] {
    const InsideGuard inside;
    const Uncounted uncounted;
    py::handle{step_listener}(ToPython(Stack::Capture()), id, operands);
  });
}

// Calls on_input(position among the step's inputs, tensor, whether it is new) for each use.
template <typename OnInput>
StepId RecordUses(Step::Kind kind, const char* function, int variant, const KnownOperands& uses,
                  const Caller& caller, const OnInput& on_input) {
  StepGraph& steps = Steps();
  const uint32_t callers = step_listener != nullptr && !uses.empty() ? HashOfCallers() : 0;
  absl::InlinedVector<Input, 4> inputs;
  for (const KnownOperand& use : uses) {
    const int position = use.position.keyword != nullptr ? Input::kKeyword : use.position.index;
    StepId maker = use.step;
    if (maker == kNoStep) maker = steps.Run(Step::kUnseen, caller, "", position, {});
    inputs.push_back({maker, position, callers, use.is_written, use.place.scalar});
  }
  const StepId id = steps.Run(kind, caller, function, caller.direct ? 0 : variant, inputs);
  for (size_t i = 0; id != kNoStep && i < uses.size(); ++i) {
    const int at = steps.Use(id, inputs[i]);
    if (at < 0) continue;
    Input& input = steps[id].inputs[at];
    if (input.count == 1) input.bytes = BytesOf(uses[i].tensor);
    on_input(at, uses[i].tensor, input.count == 1);
  }
  return id;
}

}  // namespace

StepGraph& Steps() {
  static auto* const steps = new StepGraph;
  return *steps;
}

[[gnu::hot]] void RecordStep(Step::Kind kind, const Call& call, KnownOperands&& operands,
                             PyObject* result, const Caller& caller) {
  if (InsideGuard::Active()) return;
  const int64_t gradient_bytes = kind == Step::kWrite ? MarkWrites(call, operands) : 0;
  operands.erase(
      std::remove_if(operands.begin(), operands.end(),
                     [](const KnownOperand& operand) { return !operand.place.device.is_cpu(); }),
      operands.end());
  const Place place = result != nullptr ? PlaceOf(result) : Place{};
  std::optional<py::dict> news;
  const StepId id = RecordUses(kind, call.hook().name, place.dtype, operands, caller,
                               [&](int at, PyObject* tensor, bool is_new) {
                                 if (!is_new || step_listener == nullptr) return;
                                 (news ? *news : news.emplace())[py::int_(at)] = py::handle(tensor);
                               });
  Origin* origin = place.storage != nullptr ? &OriginFor(place) : nullptr;
  if (origin != nullptr) origin->step = id;
  Step& step = Steps()[id];
  step.gradient_bytes += gradient_bytes;
  if (step.count == 1 && origin != nullptr) [[unlikely]] {
    step.shares_array = origin->aliasing.array != nullptr;
    step.bytes = BytesOf(result);
    step.draws = call.hook().random || torch.api.is_random(call.hook().name);
  }
  if (step_listener != nullptr && (news || step.count == 1)) [[unlikely]]
    TellListener(id, news.value_or(py::dict()));
}

StepId RecordFault(const char* function, const KnownOperands& strays, const Caller& caller,
                   py::dict* operands) {
  const py::dict news;
  const StepId id = RecordUses(Step::kFault, function, 0, strays, caller,
                               [&](int at, PyObject* tensor, bool is_new) {
                                 if (operands != nullptr)
                                   (*operands)[py::int_(at)] = py::handle(tensor);
                                 if (is_new) news[py::int_(at)] = py::handle(tensor);
                               });
  if (step_listener != nullptr && !news.empty()) TellListener(id, news);
  return id;
}

Provenance ProvenanceOf(const Place& place, ExpressionId fault) {
  const Origin* origin = FindOrigin(place);
  if (origin == nullptr || origin->made == kNowhere) return {};
  const SiteTable& sites = Runtime::Get().sites();
  Provenance provenance{sites.SiteOf(origin->made)};
  provenance.moved = origin->moves && absl::c_any_of(*origin->moves, [&](const Move& move) {
                       return move.expression == origin->made && !move.discarded;
                     });
  // A step's first input is older than the step, so this ends.
  for (StepId id = origin->step; id != kNoStep && provenance.made == sites.SiteOf(fault);) {
    const Step& step = Steps()[id];
    provenance = {sites.SiteOf(step.caller.expression), step.kind == Step::kDownload};
    id = step.inputs.empty() ? kNoStep : step.inputs.front().step;
  }
  // A thread that runs none of the user's code, such as a loader's, has only a library's line.
  return KindOfFile(provenance.made->file) == CodeKind::kUser ? provenance : Provenance{};
}

}  // namespace devguard

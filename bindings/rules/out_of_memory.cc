// out-of-memory: explains the error where it is raised, while all that fills the GPU is still
// there. It becomes a finding only once it is clear that the program does not handle it. Needs the
// GIL.
#include "guard/rules/out_of_memory.h"

#include "absl/strings/match.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/memory/holders.h"
#include "bindings/memory/live_memory.h"

namespace devguard {
namespace {

// A search for the batch size fails many times, and must not slow down.
constexpr int kMaxNotesUnderHandler = 2;

struct Noted {
  std::string note;
  ExpressionId expression = kNowhere;
  std::optional<Explanation> unrecorded;
};

struct FullGpus {
  static FullGpus& Get() {
    static auto* const full = new FullGpus;
    return *full;
  }

  Noted latest;
  absl::flat_hash_map<ExpressionId, int> notes_under_handler;
};

// DataParallel raises a new error that quotes its worker's. By then the evidence has been freed.
bool Quotes(absl::string_view error, const Noted& noted) {
  return !noted.note.empty() && absl::StrContains(error, noted.note);
}

Explanation ExplainFullGpu(const FailedAllocation& failed, py::handle frames, size_t site) {
  GpuFill fill = FillOf(failed.gpu);
  if (!Runtime::Get().simulated())
    fill.other_processes = (InsideGuard(), python.other_processes(failed.gpu));
  const FoundHolders found = FindHolders(frames, /*in_blocks=*/true);
  const auto at_site =
      FindCure("out_of_memory", [&] { return py::dict("frames"_a = frames, "site"_a = site); });
  const auto find_adder = [&](const MemoryShare& share) {
    const Facts facts = {{"name", found.survey.holders[share.holder].Name()},
                         {"is_graph", share.kind == MemoryKind::kSavedActivations}};
    return CureHolder("full_holder", found, share.holder, share.origins, frames, facts)
        .value_or(Cure{});
  };
  return ExplainOutOfMemory(failed, fill, found.survey, Runtime::Get().sites(),
                            at_site.value_or(Cure{}), find_adder);
}

void RecordFullGpu(Incident& incident) {
  incident.Record(CurrentScope().mode() == Mode::kObserve ? Action::kObserved : Action::kRaised);
}

void NoteFullGpu(const Error& error) {
  const std::optional<FailedAllocation> failed = ParseOutOfMemory(error.Text());
  // It passes the hook of each call around the one that has failed.
  if (!failed || error.has_notes() || Quotes(error.Text(), FullGpus::Get().latest)) return;
  const Stack stack = Stack::Capture();
  Incident incident(Rule::kOutOfMemory, stack.expression);
  const Handling handling = FindHandling(stack, error.type(), &error);
  FullGpus& full = FullGpus::Get();
  if (incident.is_silenced() || stack.to_site == 0 ||
      (handling.may_end && ++full.notes_under_handler[stack.expression] > kMaxNotesUnderHandler))
    return;
  Explanation explanation = ExplainFullGpu(*failed, AllFrames(stack), stack.to_site - 1);
  const std::string note = incident.Word(explanation);
  if (handling.AllowsNote(error, note)) error.AddNote(note);
  full.latest = {note, stack.expression,
                 handling.may_end ? std::optional(std::move(explanation)) : std::nullopt};
  if (!handling.may_end) RecordFullGpu(incident);
}

void OnFailedCall(const Call& /*call*/) {
  const auto* type = reinterpret_cast<PyTypeObject*>(PyErr_Occurred());
  if (type == nullptr || !std::string_view(type->tp_name).ends_with("OutOfMemoryError")) return;
  OnError([](const Error& error) {
    TryExplaining([&] { NoteFullGpu(error); });
    return error.Restore();
  });
}

// Also for an error that has passed no hook, as from compiled code.
std::string ExplainUncaughtFullGpu(const UncaughtError& uncaught) {
  const std::optional<FailedAllocation> failed = ParseOutOfMemory(uncaught.text);
  if (!failed) return "";
  Noted& latest = FullGpus::Get().latest;
  const bool is_quoted = Quotes(uncaught.text, latest);
  const bool is_noted = is_quoted || !uncaught.note.empty();
  const bool is_latest = is_quoted || uncaught.note == latest.note;
  if (is_noted && (!is_latest || !latest.unrecorded)) return "";
  Incident incident(Rule::kOutOfMemory, is_noted ? latest.expression : uncaught.expression);
  if (incident.is_silenced()) return "";
  const std::string note =
      incident.Word(is_noted ? std::exchange(latest.unrecorded, {}).value_or(Explanation{})
                             : ExplainFullGpu(*failed, uncaught.frames, uncaught.position));
  RecordFullGpu(incident);
  return is_noted ? "" : note;
}

}  // namespace

extern constexpr Observer kOutOfMemory = {.on_failure = OnFailedCall,
                                          .on_uncaught = ExplainUncaughtFullGpu};

}  // namespace devguard

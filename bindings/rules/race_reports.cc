#include "bindings/rules/race_reports.h"

#include "absl/strings/str_cat.h"
#include "bindings/guard/access_feed.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/ledger_source.h"
#include "bindings/guard/race_queue.h"
#include "bindings/guard/tensors.h"
#include "guard/base/paths.h"
#include "guard/base/threads.h"
#include "guard/rules/races.h"

namespace devguard {
namespace {

bool IsThisThreads(const Race& race) {
  const Work& work = race.later.work;
  return work.thread == ThisThreadsId() || (work.in_backward && !torch.api.in_backward());
}

// As cures/race_editor.py takes it. The default stream is 0.
py::dict SideOf(const Work& work, const Fence& stream) {
  return py::dict("span"_a = SpanOf(work.caller.expression),
                  "stream"_a = stream.type == Fence::kBlockingStream ? 0 : stream.handle,
                  "is_direct"_a = work.caller.direct && work.kind != Work::kKernel,
                  "is_current"_a = !work.caller.through_library && !work.in_backward &&
                                   work.kind != Work::kCollective,
                  "is_collective"_a = work.kind == Work::kCollective, "gpu"_a = work.gpu,
                  "thread"_a = work.thread);
}

Cure CureRace(const Race& race, const Stack& stack) {
  const Use& earlier = race.earlier.use;
  const auto facts = [&] {
    py::dict both("frames"_a = IsThisThreads(race) ? ToPython(stack) : py::list(),
                  "earlier"_a = SideOf(earlier.work, race.earlier.stream),
                  "later"_a = SideOf(race.later.work, race.stream.value_or(Fence{})));
    if (race.rule() == Rule::kAsyncRace) {
      return py::dict("from_stream"_a = race.stream.has_value(),
                      "in_library"_a = race.later.work.caller.through_library, **both);
    }
    const py::cpp_function is_racing([storage = race.storage](py::handle tensor) {
      void* own = IsTensor(tensor.ptr()) ? PlaceOf(tensor.ptr()).storage : nullptr;
      return own != nullptr && LocateStorage(own).begin == storage.begin;
    });
    const bool has_maker = earlier.freed && earlier.freed->caller.direct;
    return py::dict("is_racing"_a = is_racing, "is_reuse"_a = earlier.freed.has_value(),
                    "maker"_a = SpanOf(has_maker ? earlier.freed->caller.expression : kNowhere),
                    "needs_record"_a = has_maker && earlier.freed->stream != earlier.epoch.stream,
                    "ignores_current_stream"_a = race.ignores_current_stream, **both);
  };
  return FindCure(race.rule() == Rule::kAsyncRace ? "async_race" : "stream_race", facts)
      .value_or(Cure{});
}

void DrawArrow(const Race& race) {
  const auto end_of = [](const Work& work) {
    return Timeline::Moment{work.time_ns, work.thread, work.caller.expression};
  };
  Timeline* timeline = Runtime::Get().timeline();
  if (timeline != nullptr && race.earlier.use.work.time_ns != 0 && race.later.work.time_ns != 0)
    timeline->AddArrow(RuleName(race.rule()), end_of(race.earlier.use.work),
                       end_of(race.later.work));
}

void ReportRace(const QueuedRace& queued, bool may_raise) {
  const Race& race = queued.race;
  if (race.earlier.is_doubtful || Runtime::Get().stream_order().IsDoubted(race.earlier.use.epoch)) {
    return LeaveUnchecked(race.rule(), race.earlier.use.work.caller.expression,
                          "may have been waited for in a way that devguard cannot see",
                          queued.scope);
  }
  Incident incident(race.rule(), race.site(), nullptr, queued.scope);
  if (incident.is_silenced()) return;
  DrawArrow(race);
  const auto explain = [&] {
    return ExplainRace(race, Runtime::Get().sites(), CureRace(race, incident.stack()));
  };
  if (incident.raises() && !may_raise) return incident.FailLater(explain);
  const bool is_repaired = incident.repair() && race.outcome == Race::kWaited;
  for (int64_t i = 0; i < queued.count; ++i)
    incident.Flag(is_repaired ? DescribeOutcome(race) : "", explain);
}

void ReportQueued(bool may_raise, absl::FunctionRef<bool(const QueuedRace&)> is_wanted) {
  if (!races_are_queued || InsideGuard::Active()) return;
  // A library that has been loaded meanwhile may have waited.
  CatchUpWithLibraries();
  std::optional<Interruption> first;
  for (const QueuedRace& queued : TakeRaces(is_wanted)) {
    try {
      ReportRace(queued, may_raise && !first);
    } catch (const Interruption& interruption) {
      if (!first) first.emplace(interruption);
    }
  }
  if (first) throw Interruption(*first);
}

}  // namespace

bool RaiseForRaces() {
  return !races_are_queued || ContainOrRaise(Part::kSilentFaults, [] {
    ReportQueued(true, [](const QueuedRace& queued) { return IsThisThreads(queued.race); });
  });
}

void ReportRaces(bool leaves_strict_ones) {
  ContainAll(Part::kSilentFaults, [&] {
    ReportQueued(false, [&](const QueuedRace& queued) {
      return !leaves_strict_ones || queued.scope.mode() != Mode::kStrict;
    });
  });
}

bool MustVouchFor(Rule rule, ExpressionId expression, const Scope& scope) {
  Runtime& runtime = Runtime::Get();
  return scope.mode() == Mode::kStrict && !Has(scope.allowed, rule) &&
         !runtime.options().Suppresses(rule, runtime.sites().SiteOf(expression).file);
}

void LeaveUnchecked(Rule rule, ExpressionId expression, absl::string_view reason,
                    const Scope& scope) {
  if (!MustVouchFor(rule, expression, scope)) return;
  const Site& site = Runtime::Get().sites().SiteOf(expression);
  Runtime::Get().outages().Interrupt(
      Part::kSilentFaults,
      absl::StrCat(rule == Rule::kAsyncRace ? "the non_blocking copy at " : "the GPU's work at ",
                   FileAndLine(site.file, site.line), " ", reason,
                   ". Wait for it with torch.cuda.synchronize(), or allow ", RuleName(rule), "."));
}

}  // namespace devguard

// memory-growth, and the samples for the report. Both run at sparse moments, so that they cost next
// to nothing. Needs the GIL.
#include "guard/rules/memory_growth.h"

#include <algorithm>
#include <map>

#include "bindings/guard/backward_passes.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/memory/holders.h"
#include "bindings/memory/live_memory.h"
#include "guard/process/node_ranks.h"
#include "guard/process/snapshot.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

struct Told {
  Plateau plateau;
  bool was_withdrawn = false;
};

struct GrowthWatch {
  static GrowthWatch& Get() {
    static auto* const watch = new GrowthWatch;
    return *watch;
  }

  GrowthTracker more_tensors{Rise::kMoreTensors};
  GrowthTracker larger_tensor{Rise::kLargerTensor};
  std::map<SiteId, Told> told;
  uint32_t passes_at_alarm = 0;
};

// A training step uses the most just before its backward pass, so its samples are taken there.
bool samples_before_backward = false;
// So that the plot reaches the last step. Only a run that writes a report pays for this.
bool samples_latest_step = false;

// A look costs about as much for each live tensor as a hundredth of an operator.
void SetNextAlarm(int64_t tensors) {
  const int64_t soonest = std::max<int64_t>(16, tensors / 8);
  const int64_t latest = std::max<int64_t>(8192, 16 * tensors);
  step_counter.SetAlarm(std::clamp<int64_t>(step_counter.operators_in_phase() / 4, soonest, latest),
                        soonest);
}

// `lines` are followed for an end of the growth. A tensor that is extended has none, since a sample
// may see it twice.
void Tell(const Site& site, Explanation explanation, const MemoryByOrigin& lines) {
  SiteTable& sites = Runtime::Get().sites();
  const SiteId line = sites.InternSite(site);
  const ExpressionId expression = sites.InternExpression({line});
  Incident incident(Rule::kMemoryGrowth, expression);
  if (incident.is_silenced() || Runtime::Get().findings().Contains(
                                    {Rule::kMemoryGrowth, Action::kObserved, line}, expression))
    return;
  const std::string text = incident.Word(std::move(explanation));
  GrowthWatch::Get().told.insert_or_assign(
      line, Told{{lines, step_counter.operators(), step_counter.operators_in_phase()}});
  // Not a warning, which a filter could turn into an error.
  if (incident.Record(Action::kObserved) && FirstOnNode(text.substr(0, text.find('\n'))))
    python.print_line(Text(text));
}

void LookIntoGrowth(const Growth& growth) {
  // A decoder's cache also gets larger, and must not pay for the search.
  if (growth.rise == Rise::kLargerTensor &&
      !(InsideGuard(), python.only_accumulates(SpanOf(growth.lines.begin()->first))))
    return;
  const SiteTable& sites = Runtime::Get().sites();
  const py::list frames = AllFrames(Stack::Capture());
  const FoundHolders found = FindHolders(frames);
  for (const GrowingHolder& growing : GrowingHolders(growth, found.survey)) {
    const auto find_cure = [&](const Facts& facts) {
      return CureHolder("memory_growth", found, growing.holder, growing.origins, frames, facts);
    };
    std::optional<GrowthWarning> warning =
        ExplainGrowth(growth, growing, found.survey, FillOf(growing.gpu).Room(), sites, find_cure);
    if (!warning) continue;
    const InsideGuard inside;
    Tell(warning->site, std::move(warning->explanation),
         growth.rise == Rise::kMoreTensors ? growing.origins : MemoryByOrigin{});
  }
}

void WithdrawWhatHasStopped(const MemoryByOrigin& now) {
  std::vector<std::string> news;
  for (auto& [line, told] : GrowthWatch::Get().told) {
    const bool has_stopped = told.plateau.Observe(now, step_counter.operators());
    Runtime::Get().findings().SetWithdrawn({Rule::kMemoryGrowth, Action::kObserved, line},
                                           has_stopped);
    if (has_stopped && !std::exchange(told.was_withdrawn, true))
      news.push_back(DescribeEndOfGrowth(Runtime::Get().sites().site(line), told.plateau.bytes()));
  }
  // Afterwards, since another thread may take its turn while Python runs.
  for (const std::string& text : news) {
    if (FirstOnNode(text)) python.print_line(Text(text));
  }
}

void LookAtMemory() {
  const TrackedMemory tracked = LiveTrackedMemory();
  SetNextAlarm(tracked.tensors);
  GrowthWatch& watch = GrowthWatch::Get();
  const uint32_t passes = step_counter.backward_passes();
  const bool trains = std::exchange(watch.passes_at_alarm, passes) != passes;
  samples_latest_step = !Runtime::Get().options().report.empty();
  if (MemorySampleIsDue() && (!trains || std::exchange(samples_before_backward, true))) {
    samples_before_backward = false;
    SampleMemory(tracked);
  }
  WithdrawWhatHasStopped(tracked.origins);
  for (GrowthTracker* tracker : {&watch.more_tensors, &watch.larger_tensor}) {
    const std::optional<Growth> growth =
        tracker->Observe(tracked.origins, passes, step_counter.phase());
    if (growth && !IsCapturingGraph()) TryExplaining([&] { LookIntoGrowth(*growth); });
  }
}

void OnMemoryAlarm() {
  SetNextAlarm(0);  // Also if the look fails.
  if (InsideGuard::Active() || CurrentScope().mode() == Mode::kOff ||
      PassReader().pass() != nullptr)
    return;
  if (!Runtime::Get().options().Suppresses(Rule::kMemoryGrowth, ""))
    ContainAll(Part::kMemory, LookAtMemory);
}

[[gnu::hot]] bool SampleBeforeBackward(const Call& /*call*/) {
  if (std::exchange(samples_before_backward, false))
    return ContainOrRaise(Part::kMemory, [] { SampleMemory(LiveTrackedMemory()); });
  // A pass inside a pass begins no step.
  return !samples_latest_step || AnyPassIsRunning() ||
         ContainOrRaise(Part::kMemory, SampleLatestStep);
}

void OfferMemoryToReports() {
  StartSamplingMemory();
  SetMemorySource([] {
    std::optional<MemorySummary> summary;
    ContainAll(Part::kMemory, [&] { summary = SummarizeMemory(); });
    return summary;
  });
}

}  // namespace

extern constexpr Observer kMemoryGrowth = {.install = OfferMemoryToReports,
                                           .on_alarm = OnMemoryAlarm,
                                           .before_backward = SampleBeforeBackward};

}  // namespace devguard

#include "bindings/guard/race_queue.h"

#include <unistd.h>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "bindings/cpython/frames.h"
#include "cupti_hooks/driver_objects.h"
#include "guard/abi/locks.h"
#include "guard/driver/driver.h"
#include "guard/rules/races.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

using SitePair = std::pair<ExpressionId, ExpressionId>;

SitePair SitesOf(const Race& race) { return {race.site(), race.other_site()}; }

struct RaceQueue {
  static RaceQueue& Get() {
    static auto* const queue = new RaceQueue;
    return *queue;
  }

  Mutex mutex;
  pid_t process = getpid();
  std::vector<QueuedRace> races;
  absl::flat_hash_set<SitePair> given_up;  // Each would cost the whole limit again.
};

Race::Outcome WaitOut(const Race& race) {
  // Recording an event on a stream that is being captured would make it a part of the graph.
  if (DriverObjects::Get().IsAnyCaptured()) return Race::kCapturing;
  RaceQueue& queue = RaceQueue::Get();
  std::unique_lock lock(queue.mutex);
  if (queue.given_up.contains(SitesOf(race))) return Race::kGaveUp;
  lock.unlock();
  if (AwaitInTime(race.earlier.stream)) return Race::kWaited;
  lock.lock();
  queue.given_up.insert(SitesOf(race));
  return Race::kGaveUp;
}

// A forked child leaves its parent's races to the parent.
std::vector<QueuedRace>& OwnRaces(RaceQueue& queue) {
  if (std::exchange(queue.process, getpid()) != getpid()) queue.races.clear();
  return queue.races;
}

}  // namespace

Fence MarkStream(const Fence& stream) {
  const Fence mark{Fence::kEvent, reinterpret_cast<uintptr_t>(__builtin_thread_pointer())};
  Runtime::Get().stream_order().Order(stream, mark);
  return mark;
}

bool AwaitInTime(const Fence& stream) {
  // The simulator has run each operator by the time it returns.
  return Runtime::Get().simulated() ||
         AwaitStream(stream, std::chrono::seconds(kLongestRaceWaitSeconds));
}

Race::Outcome RespondToRace(Race race) {
  const Scope scope = CurrentScope();
  if (scope.mode() == Mode::kOff) return Race::kLeftAlone;
  if (!race.earlier.is_doubtful) {
    if (race.storage != AddressRange{}) has_met_race = true;
    // Strict mode raises only once the operator has run, so it waits too.
    if (scope.mode() != Mode::kObserve) race.outcome = WaitOut(race);
  } else if (scope.mode() != Mode::kStrict) {
    return Race::kLeftAlone;
  }
  race.variant = CallerOfTransfer().expression;
  RaceQueue& queue = RaceQueue::Get();
  const std::lock_guard lock(queue.mutex);
  const auto same = absl::c_find_if(OwnRaces(queue), [&](const QueuedRace& other) {
    return SitesOf(other.race) == SitesOf(race) && other.race.rule() == race.rule() &&
           other.race.earlier.is_doubtful == race.earlier.is_doubtful &&
           other.race.outcome == race.outcome && other.scope.strict == scope.strict &&
           other.scope.allowed == scope.allowed;
  });
  if (same != queue.races.end()) {
    ++same->count;
  } else {
    queue.races.push_back({race, scope});
  }
  races_are_queued = true;
  step_counter.SetAlarm(0, 0);
  return race.outcome;
}

std::vector<QueuedRace> TakeRaces(absl::FunctionRef<bool(const QueuedRace&)> is_wanted) {
  RaceQueue& queue = RaceQueue::Get();
  const std::lock_guard lock(queue.mutex);
  std::vector<QueuedRace> taken;
  std::erase_if(OwnRaces(queue), [&](const QueuedRace& queued) {
    return is_wanted(queued) && (taken.push_back(queued), true);
  });
  races_are_queued = !queue.races.empty();
  return taken;
}

}  // namespace devguard

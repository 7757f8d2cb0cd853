// Races are met inside operators and callbacks from CUDA, where no Python may run. This makes the
// repair there and then, and keeps the race until it can be reported. Needs no GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_RACE_QUEUE_H_
#define DEVGUARD_BINDINGS_GUARD_RACE_QUEUE_H_

#include <atomic>
#include <vector>

#include "absl/functional/function_ref.h"
#include "bindings/guard/scopes.h"
#include "guard/ordering/race.h"

namespace devguard {

struct QueuedRace {
  Race race;
  Scope scope;
  int64_t count = 1;
};

// Waits for the earlier access, where the mode repairs. Returns the outcome.
Race::Outcome RespondToRace(Race race);

// An event of the model's own, which stands for all that the stream has been given so far. Other
// threads may give it more during a wait. It lasts until this thread's next mark.
Fence MarkStream(const Fence& stream);

// Has the host wait for a stream, but never for so long that the program could hang.
bool AwaitInTime(const Fence& stream);

inline std::atomic<bool> races_are_queued = false;
inline std::atomic<bool> has_met_race = false;  // On the GPU, and not in doubt.
std::vector<QueuedRace> TakeRaces(absl::FunctionRef<bool(const QueuedRace&)> is_wanted);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_RACE_QUEUE_H_

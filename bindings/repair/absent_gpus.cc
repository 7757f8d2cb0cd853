#include "bindings/repair/absent_gpus.h"

#include <pthread.h>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "bindings/guard/explanations.h"
#include "bindings/guard/incident.h"
#include "guard/base/environment.h"

namespace devguard {
namespace {

bool forked = false;

}  // namespace

Obstacle RemappingObstacle() {
  for (const char* name : {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS"}) {
    if (int ranks = 0; absl::SimpleAtoi(EnvironmentVariable(name), &ranks) && ranks > 1)
      return Obstacle::kSeveralRanks;
  }
  return python.is_one_of_several_ranks() ? Obstacle::kSeveralRanks : Obstacle::kNone;
}

void WatchForks() {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

bool IsForked() { return forked; }

bool IsForkRefusal(const Error& error) {
  return forked && !error.has_notes() &&
         absl::StrContains(error.Text(), "Cannot re-initialize CUDA in forked");
}

PyObject* RespondToFork(const Error& error) {
  Incident incident(Rule::kMissingDevice, error);
  incident.Obstruct(Obstacle::kForked);
  return incident.Raise(error, [&] { return ExplainFault(incident.stack(), {CallFault::kFork}); });
}

}  // namespace devguard

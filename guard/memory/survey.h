// Who holds the live GPU memory at one moment.
#ifndef DEVGUARD_GUARD_MEMORY_SURVEY_H_
#define DEVGUARD_GUARD_MEMORY_SURVEY_H_

#include <string>
#include <vector>

#include "guard/memory/history.h"

namespace devguard {

// A storage that is several of these counts as the first.
enum class MemoryKind : uint8_t {
  kParameters,  // And buffers.
  kGradients,
  kOptimizerState,
  kTensors,
  kSavedActivations,  // Only an autograd graph holds them.
  kUnheld,            // No variable leads to them.
};
inline constexpr int kMemoryKinds = static_cast<int>(MemoryKind::kUnheld) + 1;
const char* MemoryKindName(MemoryKind kind);

// What keeps memory alive, where that decides the cure.
enum class Keeper : uint8_t {
  kVariable,
  kRunningCall,   // A library's frames.
  kPredictions,   // What transformers' Trainer gathers for its metrics.
  kHook,          // The closure or object behind a module's hook.
  kCache,         // functools.lru_cache.
  kStoredError,   // These three keep their tracebacks' frames.
  kHandledError,  // Its `except` block is running.
  kLatestError,   // A notebook keeps it for the debugger.
};

// These often refer to what the program still uses, so they are blamed only for the rest.
inline bool IsCacheOrError(Keeper keeper) {
  return keeper == Keeper::kCache || keeper == Keeper::kStoredError ||
         keeper == Keeper::kHandledError || keeper == Keeper::kLatestError;
}

struct Holding {
  static constexpr int kNoHolder = -1;

  int holder = kNoHolder;
  MemoryKind kind = MemoryKind::kUnheld;
  ExpressionId made = kNowhere;
  int gpu = 0;
  LiveMemory live;
  Keeper keeper = Keeper::kVariable;
};

struct MemoryHolder {
  std::string Name() const { return function.empty() ? path : path + " in " + function + "()"; }

  std::string path;      // "trainer.history['loss']"
  std::string function;  // Whose local variable the path starts at.
  int64_t items = 0;     // Of a container, or the terms of a sum that has a graph.
};

struct MemorySurvey {
  std::vector<MemoryHolder> holders;
  std::vector<Holding> holdings;
  bool is_complete = true;  // False if the search for holders ran out of time.
};

// What one holder has of one kind, on one GPU.
struct MemoryShare {
  int holder;
  MemoryKind kind;
  int gpu;
  LiveMemory live;
  MemoryByOrigin origins;
  Keeper keeper = Keeper::kVariable;
};

// The largest first.
std::vector<MemoryShare> SharesOf(const MemorySurvey& survey);

// "model.py:9 and 2 more lines", or empty.
std::string DescribeOrigins(const MemoryByOrigin& origins, const SiteTable& sites);

// For budget(memory=). `kept` is what the block has left allocated.
std::string DescribeMemoryExcess(int64_t peak, int64_t limit, const std::vector<MemoryLine>& kept);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_MEMORY_SURVEY_H_

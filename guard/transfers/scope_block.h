// The `with` blocks of strict(), allow() and budget(), in a form that needs no GIL.
#ifndef DEVGUARD_GUARD_TRANSFERS_SCOPE_BLOCK_H_
#define DEVGUARD_GUARD_TRANSFERS_SCOPE_BLOCK_H_

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "guard/abi/locks.h"
#include "guard/base/rule_table.h"
#include "guard/transfers/costs.h"

namespace devguard {

struct ScopeBlock {
  enum Kind : uint8_t { kStrict, kAllow, kBudget };

  void Charge(ExpressionId expression, const TransferEvent& event) {
    const std::lock_guard lock(mutex);
    Costs::Transfers& sums = spent[expression].of(event.kind);
    ++sums.count;
    sums.bytes += event.bytes;
  }

  Kind kind{};
  RuleSet allowed;
  int64_t begin_ns = 0;
  // The frame of the generator that it is confined to, if any.
  const void* generator = nullptr;
  const void* context = nullptr;  // Otherwise the Python context in which it began.
  // It has ended where its own context was out of reach, so every context has to pass over it.
  std::atomic<bool> abandoned = false;
  // Why a budget may have missed something: a CUDA graph, or this library.
  std::atomic<bool> has_replayed_copies = false;
  std::atomic<const char*> unseen_library = nullptr;
  std::vector<std::string> raised;  // Strict findings. Guarded by the GIL.
  std::string unraised;             // The first of them for which no call was left to raise in.
  Mutex mutex;                      // Of `spent`.
  CostTable spent;
};

using ScopeBlocks = std::vector<std::shared_ptr<ScopeBlock>>;

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TRANSFERS_SCOPE_BLOCK_H_

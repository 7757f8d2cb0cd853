// Which strict(), allow() and budget() blocks cover the running code.
#ifndef DEVGUARD_BINDINGS_GUARD_SCOPES_H_
#define DEVGUARD_BINDINGS_GUARD_SCOPES_H_

#include <atomic>
#include <memory>

#include "guard/process/runtime.h"
#include "guard/transfers/scope_block.h"

namespace devguard {

// These two need the GIL. A block covers its context, and so the tasks started there, unless it is
// confined to a generator. Blocks may end in any order and in any context.
void EnterBlock(const std::shared_ptr<ScopeBlock>& block);
void LeaveBlock(const std::shared_ptr<ScopeBlock>& block);

// Until the first block, nobody needs to look for one.
inline std::atomic<bool> blocks_exist = false;
inline std::atomic<int> open_blocks = 0;
inline std::atomic<int> strict_blocks = 0;

// The rest needs no GIL.
ScopeBlocks CoveringBlocks();

// Autograd's threads work under the blocks of the thread that has called backward().
void LendBlocks();
void RecallBlocks();

// What those blocks add up to.
struct Scope {
  RuleSet allowed;
  std::shared_ptr<ScopeBlock> strict;  // The innermost.

  Mode mode() const { return strict ? Mode::kStrict : Runtime::Get().options().mode; }
};

Scope LookUpScope();
[[gnu::always_inline]] inline Scope CurrentScope() {
  return blocks_exist.load(std::memory_order_relaxed) ? LookUpScope() : Scope{};
}

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_SCOPES_H_

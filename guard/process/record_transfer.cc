#include "guard/process/record_transfer.h"

#include <utility>

#include "guard/base/uncounted.h"
#include "guard/process/runtime.h"
#include "guard/transfers/host_wait.h"
#include "guard/transfers/lost_time.h"
#include "guard/transfers/step_counter.h"
#include "guard/transfers/wait.h"

namespace devguard {
namespace {

// Timing slows every call down a little, so it waits until a habit shows.
constexpr int64_t kRepeatsBeforeTiming = 3;

// In place of a copy's time, if the copy call has blocked and its loss is booked already.
constexpr int64_t kCopyIsBooked = -1;

struct ThreadState {
  Wait wait;
  LatestCopy copy;
  // Set if the latest call was a copy that counted as a sync. torch follows each blocking copy with
  // a sync of its stream, which is then the same wait.
  Ledger::Row* stalled_row = nullptr;
  uint32_t stalled_work = 0;
};

constinit thread_local ThreadState thread_state;

void CountIfLong(const HostStall& stall, Ledger::Row& row) {
  if (stall.end_ns - stall.begin_ns > kLongWaitNs) [[unlikely]]
    row.long_waits.fetch_add(1, std::memory_order_relaxed);
}

// Adds the event to its expression's row.
[[gnu::always_inline]] inline Counter Book(const TransferEvent& event, const Caller& caller,
                                           RuleSet allowed, Ledger& ledger) {
  Ledger::Row* booked = nullptr;
  ledger.Update(caller.expression, [&](Ledger::Row& row) {
    Costs::Transfers& sums = row.of(event.kind);
    ++sums.count;
    sums.bytes += event.bytes;
    const uint32_t operators = step_counter.operators();
    const bool after_work =
        std::exchange(row.operators[static_cast<int>(event.kind)], operators) != operators;
    sums.runs += caller.direct || after_work ? 1 : 0;
    const uint32_t step = step_counter.backward_passes();
    sums.steps += std::exchange(row.step, step) != step ? 1 : 0;
    sums.timed += event.begin_ns != TransferEvent::kUntimed ? 1 : 0;
    sums.blocked_ns += event.blocked_ns;
    booked = &row;
  });
  return {ledger, *booked, caller, allowed};
}

[[gnu::always_inline]] inline void RecordCopy(const TransferEvent& event, const Caller& caller,
                                              RuleSet allowed, Runtime& runtime,
                                              ThreadState& state) {
  const Counter counter = Book(event, caller, allowed, runtime.ledger());
  ForEachAdviceRule([&](Rule /*rule*/, const AdviceRule& advice) {
    if (advice.on_copy != nullptr) advice.on_copy(event, runtime.sites(), counter);
  });
  state.copy = {event, caller.expression, false};
}

[[gnu::hot, gnu::flatten]] void RecordSync(const TransferEvent& event, const Caller& caller,
                                           RuleSet allowed, Runtime& runtime, ThreadState& state) {
  const bool ends_copy = !event.incidental && !std::exchange(state.copy.awaited, true) &&
                         state.copy.expression == caller.expression;
  const TransferEvent& copy = state.copy.event;
  StreamOrder& order = runtime.stream_order();
  const bool protects_buffer = order.any() && order.Await(event.awaits, event.fence);
  const bool is_upload = ends_copy && copy.kind == TransferKind::kHostToDevice;
  const Counter counter = Book(event, caller, allowed, runtime.ledger());
  state.wait = {&counter.row,
                nullptr,
                caller.expression,
                event.begin_ns,
                ends_copy ? copy.begin_ns : event.begin_ns,
                ends_copy ? CopyTime(copy.bytes, copy.memory == Memory::kPinned) : 0};
  if (event.short_end != nullptr && runtime.timeline() == nullptr && !lost_time.has_lead())
    *event.short_end = state.wait.ToWord();
  const SeenSync sync{event, ends_copy ? &copy : nullptr, protects_buffer};
  ForEachAdviceRule([&](Rule /*rule*/, const AdviceRule& advice) {
    if (advice.on_sync != nullptr) advice.on_sync(sync, counter);
  });
  if (is_upload || event.incidental) return;
  step_counter.OnSync(caller.direct ? caller.expression
                                    : runtime.sites().OuterOf(caller.expression));
}

// Returns what the blocks allow.
[[gnu::noinline]] RuleSet Charge(const ScopeBlocks& blocks, ExpressionId expression,
                                 const TransferEvent& event) {
  RuleSet allowed;
  for (const auto& block : blocks) {
    if (block->kind == ScopeBlock::kBudget) block->Charge(expression, event);
    allowed |= block->allowed;
  }
  return allowed;
}

[[gnu::always_inline]] inline RuleSet ChargeIfAny(const ScopeBlocks& blocks,
                                                  ExpressionId expression,
                                                  const TransferEvent& event) {
  return blocks.empty() ? RuleSet() : Charge(blocks, expression, event);
}

// For a copy call that blocks. Its time is already booked with the copy, so the sync adds none.
[[gnu::noinline]] void RecordWaitOfCopy(const TransferEvent& copy, HostWait wait,
                                        const Caller& caller, const ScopeBlocks& blocks,
                                        ThreadState& state) {
  Runtime& runtime = Runtime::Get();
  const TransferEvent sync{.kind = TransferKind::kSync,
                           .fence = copy.fence,
                           .awaits = wait.drains ? TransferEvent::kFence : TransferEvent::kNothing,
                           .begin_ns = copy.begin_ns};
  if (!wait.stalls) return static_cast<void>(runtime.stream_order().Await(sync.awaits, sync.fence));
  RecordSync(sync, caller, ChargeIfAny(blocks, caller.expression, sync), runtime, state);
  state.stalled_row = std::exchange(state.wait.row, nullptr);
  CountIfLong({0, copy.blocked_ns}, *state.stalled_row);
  if (copy.begin_ns != TransferEvent::kUntimed)
    lost_time.OnStall({copy.begin_ns, copy.begin_ns + copy.blocked_ns, state.wait.copy_ns},
                      step_counter.operators(), state.stalled_row->lost_ns);
  state.stalled_work = step_counter.work();
}

// Returns false unless the sync has already been counted, with the copy before it.
[[gnu::noinline]] bool ContinueWaitOfCopy(const TransferEvent& sync, const Caller& caller,
                                          ThreadState& state) {
  Ledger::Row* row = std::exchange(state.stalled_row, nullptr);
  const TransferEvent& copy = state.copy.event;
  if (sync.kind != TransferKind::kSync || sync.awaits != TransferEvent::kFence || sync.incidental ||
      sync.fence != copy.fence || caller.expression != state.wait.expression ||
      state.stalled_work != step_counter.work())
    return false;
  Runtime::Get().stream_order().Await(sync.awaits, sync.fence);
  state.wait = {row, nullptr, caller.expression, sync.begin_ns, copy.begin_ns, kCopyIsBooked};
  return true;
}

[[gnu::noinline]] void PostSync(const Wait& wait, int64_t end_ns) {
  try {
    wait.timeline->AddSync({wait.stall_begin_ns, end_ns, wait.expression}, wait.begin_ns);
  } catch (const std::bad_alloc&) {
    wait.timeline->AddLost(1);
  }
}

}  // namespace

[[gnu::hot]] void RecordTransfer(const TransferEvent& event, const Caller& caller,
                                 const ScopeBlocks& blocks) {
  Runtime& runtime = Runtime::Get();
  ThreadState& state = thread_state;
  if (Uncounted::Active()) [[unlikely]]
    return;
  const bool is_sync = event.kind == TransferKind::kSync;
  if (state.stalled_row == nullptr || !ContinueWaitOfCopy(event, caller, state)) {
    const RuleSet allowed = ChargeIfAny(blocks, caller.expression, event);
    is_sync ? RecordSync(event, caller, allowed, runtime, state)
            : RecordCopy(event, caller, allowed, runtime, state);
  }
  if (const HostWait wait = WaitOf(event); wait.stalls || wait.drains)
    RecordWaitOfCopy(event, wait, caller, blocks, state);
  Timeline* timeline = runtime.timeline();
  if (timeline == nullptr) [[likely]]
    return;
  if (is_sync && event.begin_ns != TransferEvent::kUntimed) {
    state.wait.timeline = timeline;
  } else {
    timeline->AddCall(event, caller.expression);
  }
}

bool RecordTensorCopy(const SeenTensorCopy& copy, const Caller& caller, RuleSet allowed) {
  Ledger& ledger = Runtime::Get().ledger();
  Ledger::Row* row = nullptr;
  bool has_habit = false;
  const auto look = [&](Ledger::Row& locked) {
    row = &locked;
    has_habit = locked.habits.with_cause >= kRepeatsBeforeTiming;
  };
  ledger.Update(caller.expression, look);
  ForEachAdviceRule([&](Rule /*rule*/, const AdviceRule& advice) {
    if (advice.on_tensor_copy != nullptr)
      advice.on_tensor_copy(copy, {ledger, *row, caller, allowed});
  });
  if (copy.lineage.kind == Lineage::kData) return false;
  ledger.Update(caller.expression, look);
  return has_habit;
}

[[gnu::hot]] void RecordSyncEnd(int64_t now_ns) {
  Wait& wait = thread_state.wait;
  Ledger::Row* row = std::exchange(wait.row, nullptr);
  if (row == nullptr) return;
  AddTime(row->waited_ns, now_ns - wait.begin_ns);
  const HostStall stall = wait.copy_ns == kCopyIsBooked
                              ? HostStall{wait.begin_ns, now_ns}
                              : HostStall{wait.stall_begin_ns, now_ns, wait.copy_ns};
  if (wait.copy_ns != kCopyIsBooked) CountIfLong(stall, *row);
  lost_time.OnStall(stall, step_counter.operators(), row->lost_ns);
  if (wait.timeline != nullptr) [[unlikely]]
    PostSync(wait, now_ns);
}

[[gnu::hot]] const LatestCopy& ThisThreadsCopy() { return thread_state.copy; }

void ForgetThisThreadsCopy() { thread_state.copy.expression = kNowhere; }

}  // namespace devguard

#include "guard/core/intake.h"

#include <utility>

#include "guard/core/pace.h"
#include "guard/core/runtime.h"

namespace devguard {
namespace {

// A training step is two laps: one for its first operator and one for its backward pass.
constexpr uint32_t kOccasionalLaps = 10;
constexpr int64_t kOneElement = 16;

struct Wait {
  std::atomic<int64_t>* total = nullptr;
  Timeline* timeline = nullptr;
  SpotId spot = kNowhere;
  int64_t begin_ns = 0;
  int64_t stall_begin_ns = 0;  // That of its copy, in which a pageable download does its waiting.
};

// How an upload stands to a download in the source. A loop has the same pair on every step.
struct Pairing {
  SpotId download = kNowhere;
  SpotId upload = kNowhere;
  bool encloses = false;
  bool follows = false;
};

struct ThreadState {
  int uncounted = 0;
  Wait wait;
  LatestCopy copy;
  // Set if the latest call was a copy that counted as a sync. torch follows each blocking copy with
  // a sync of its stream, which is then the same wait.
  std::atomic<int64_t>* stalled_row = nullptr;
  uint32_t stalled_work = 0;
  // The latest download, until an operator runs.
  SpotId download = kNowhere;
  int64_t download_bytes = 0;
  uint32_t download_work = 0;
  Pairing pairing;
};

constinit thread_local ThreadState thread_state;

[[gnu::always_inline]] inline void Count(const TransferEvent& event, Costs& costs) {
  Costs::Transfers& sums = costs.of(event.kind);
  ++sums.count;
  sums.bytes += event.bytes;
  sums.timed += event.begin_ns != TransferEvent::kUntimed ? 1 : 0;
  sums.blocked_ns += event.blocked_ns;
}

[[gnu::noinline]] Pairing Pair(SpotId download, SpotId upload) {
  const SiteTable& sites = Runtime::Get().sites();
  const Site& down = sites.SiteOf(download);
  const Site& up = sites.SiteOf(upload);
  const bool together = down.file == up.file && down.function == up.function;
  const bool encloses = together && down.line == up.line &&
                        sites.spot(upload).column <= sites.spot(download).column &&
                        sites.spot(upload).end_column > sites.spot(download).end_column;
  return {download, upload, encloses, together && down.line < up.line};
}

// Data that went through numpy or Python has no lineage, but its upload gives it away: it
// encloses the download in the source, or follows it at once with as many bytes.
bool ComesBack(ThreadState& state, const TransferEvent& upload, SpotId spot) {
  if (state.download == kNowhere || state.download_work != pace.work()) return false;
  Pairing& pairing = state.pairing;
  if (pairing.download != state.download || pairing.upload != spot) [[unlikely]]
    pairing = Pair(state.download, spot);
  return pairing.encloses ||
         (pairing.follows && upload.bytes == state.download_bytes && upload.bytes > kOneElement);
}

[[gnu::always_inline]] inline void TakeCopy(const TransferEvent& event, const Caller& caller,
                                            RuleSet allowed, Runtime& runtime, ThreadState& state) {
  const bool own_upload = event.kind == TransferKind::kHostToDevice && !caller.through_library;
  const bool comes_back =
      own_upload && !Has(allowed, Rule::kRoundTrip) && ComesBack(state, event, caller.spot);
  Sameness* uploads = nullptr;
  runtime.ledger().Update(caller.spot, [&](Ledger::Row& row) {
    Count(event, row);
    uploads = &row.uploads;
    if (!comes_back) return;
    ++row.habits.round_trips;
    row.cause = state.download;
  });
  if (own_upload && event.host != nullptr && !Has(allowed, Rule::kRepeatedUpload) &&
      uploads->Repeats({static_cast<const char*>(event.host), static_cast<size_t>(event.bytes)}))
    runtime.ledger().Update(caller.spot, [](Ledger::Row& row) { ++row.habits.same_uploads; });
  state.copy = {event, caller.spot, false, comes_back};
  if (event.kind == TransferKind::kDeviceToDevice) return;
  state.download = event.kind == TransferKind::kDeviceToHost ? caller.spot : kNowhere;
  state.download_bytes = event.bytes;
  state.download_work = pace.work();
}

[[gnu::hot]] void TakeSync(const TransferEvent& event, const Caller& caller, RuleSet allowed,
                           Runtime& runtime, ThreadState& state) {
  const bool ends_copy = !event.incidental && !std::exchange(state.copy.awaited, true) &&
                         state.copy.spot == caller.spot;
  const TransferEvent& copy = state.copy.event;
  StreamOrder& order = runtime.stream_order();
  const bool protects_buffer = order.any() && order.Await(event.awaits, event.fence);
  const bool is_upload = ends_copy && copy.kind == TransferKind::kHostToDevice;
  // Waiting for an event is how a pipeline is meant to be paced.
  const bool avoidable = !is_upload && !protects_buffer && !caller.through_library &&
                         !event.incidental && event.fence.type != Fence::kEvent &&
                         !Has(allowed, Rule::kSyncInLoop);
  const bool reads_element = ends_copy && caller.direct && copy.bytes <= kOneElement;
  runtime.ledger().Update(caller.spot, [&](Ledger::Row& row) {
    Count(event, row);
    state.wait = {&row.waited_ns, nullptr, caller.spot, event.begin_ns,
                  ends_copy ? copy.begin_ns : event.begin_ns};
    // Without work in between, this is one call that saves or moves many tensors.
    const bool new_step = std::exchange(row.work_seen, pace.work()) != pace.work() || reads_element;
    const uint32_t laps = pace.laps() - std::exchange(row.laps_seen, pace.laps());
    const bool frequent = laps < kOccasionalLaps || row.of(TransferKind::kSync).count == 1;
    row.habits.needless_syncs += avoidable && new_step && frequent ? 1 : 0;
  });
  if (!is_upload && !event.incidental) pace.OnSync(caller.spot);
}

// Returns what the blocks allow.
[[gnu::noinline]] RuleSet Charge(const Blocks& blocks, SpotId spot, const TransferEvent& event) {
  RuleSet allowed;
  for (const auto& block : blocks) {
    if (block->kind == Block::kBudget) block->Charge(spot, event);
    allowed |= block->allowed;
  }
  return allowed;
}

[[gnu::always_inline]] inline RuleSet ChargeIfAny(const Blocks& blocks, SpotId spot,
                                                  const TransferEvent& event) {
  return blocks.empty() ? RuleSet() : Charge(blocks, spot, event);
}

// The copy call has the time, so its sync gets none.
[[gnu::noinline]] void TakeWaitOfCopy(const TransferEvent& copy, HostWait wait,
                                      const Caller& caller, const Blocks& blocks,
                                      ThreadState& state) {
  Runtime& runtime = Runtime::Get();
  const TransferEvent sync{.kind = TransferKind::kSync,
                           .fence = copy.fence,
                           .awaits = wait.drains ? TransferEvent::kFence : TransferEvent::kNothing,
                           .begin_ns = copy.begin_ns};
  if (!wait.stalls) return static_cast<void>(runtime.stream_order().Await(sync.awaits, sync.fence));
  TakeSync(sync, caller, ChargeIfAny(blocks, caller.spot, sync), runtime, state);
  state.stalled_row = std::exchange(state.wait.total, nullptr);
  state.stalled_work = pace.work();
}

// Returns false unless the sync has already been counted, with the copy before it.
[[gnu::noinline]] bool ContinueWaitOfCopy(const TransferEvent& sync, const Caller& caller,
                                          ThreadState& state) {
  std::atomic<int64_t>* row = std::exchange(state.stalled_row, nullptr);
  const TransferEvent& copy = state.copy.event;
  if (sync.kind != TransferKind::kSync || sync.awaits != TransferEvent::kFence || sync.incidental ||
      sync.fence != copy.fence || caller.spot != state.wait.spot ||
      state.stalled_work != pace.work())
    return false;
  Runtime::Get().stream_order().Await(sync.awaits, sync.fence);
  state.wait = {row, nullptr, caller.spot, sync.begin_ns, copy.begin_ns};
  return true;
}

[[gnu::noinline]] void PostSync(const Wait& wait, int64_t end_ns) {
  try {
    wait.timeline->AddSync({wait.stall_begin_ns, end_ns, wait.spot}, wait.begin_ns);
  } catch (const std::bad_alloc&) {
    wait.timeline->AddLost(1);
  }
}

}  // namespace

[[gnu::hot]] void TakeTransfer(const TransferEvent& event, const Caller& caller,
                               const Blocks& blocks) {
  Runtime& runtime = Runtime::Get();
  ThreadState& state = thread_state;
  if (state.uncounted > 0) [[unlikely]]
    return;
  const bool is_sync = event.kind == TransferKind::kSync;
  if (state.stalled_row == nullptr || !ContinueWaitOfCopy(event, caller, state)) {
    const RuleSet allowed = ChargeIfAny(blocks, caller.spot, event);
    is_sync ? TakeSync(event, caller, allowed, runtime, state)
            : TakeCopy(event, caller, allowed, runtime, state);
  }
  if (const HostWait wait = WaitOf(event); wait.stalls || wait.drains)
    TakeWaitOfCopy(event, wait, caller, blocks, state);
  Timeline* timeline = runtime.timeline();
  if (timeline == nullptr) [[likely]]
    return;
  if (is_sync && event.begin_ns != TransferEvent::kUntimed) {
    state.wait.timeline = timeline;
  } else {
    timeline->AddCall(event, caller.spot);
  }
}

[[gnu::hot]] void TakeSyncEnd(int64_t now_ns) {
  Wait& wait = thread_state.wait;
  if (wait.total == nullptr) return;
  std::exchange(wait.total, nullptr)->fetch_add(now_ns - wait.begin_ns, std::memory_order_relaxed);
  if (wait.timeline != nullptr) [[unlikely]]
    PostSync(wait, now_ns);
}

Uncounted::Uncounted() { ++thread_state.uncounted; }
Uncounted::~Uncounted() { --thread_state.uncounted; }

[[gnu::hot]] const LatestCopy& ThisThreadsCopy() { return thread_state.copy; }

void ForgetThisThreadsCopy() { thread_state.copy.spot = kNowhere; }

}  // namespace devguard

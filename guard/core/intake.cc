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
  Wait wait;
  LatestCopy copy;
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
  runtime.ledger().Update(caller.spot, [&](Ledger::Row& row) {
    Count(event, row);
    if (comes_back) {
      ++row.habits.round_trips;
      row.cause = state.download;
    }
    if (!own_upload || event.host == nullptr || Has(allowed, Rule::kRepeatedUpload)) return;
    const absl::string_view data(static_cast<const char*>(event.host), event.bytes);
    row.habits.same_uploads += row.uploads.Repeats(data) ? 1 : 0;
  });
  state.copy = {event, caller.spot, false, comes_back};
  if (event.kind == TransferKind::kDeviceToDevice) return;
  state.download = event.kind == TransferKind::kDeviceToHost ? caller.spot : kNowhere;
  state.download_bytes = event.bytes;
  state.download_work = pace.work();
}

[[gnu::always_inline]] inline void TakeSync(const TransferEvent& event, const Caller& caller,
                                            RuleSet allowed, Runtime& runtime, ThreadState& state) {
  const bool ends_copy = !std::exchange(state.copy.awaited, true) && state.copy.spot == caller.spot;
  const TransferEvent& copy = state.copy.event;
  const bool protects_buffer = runtime.in_flight().any() && runtime.in_flight().Await(event);
  const bool is_upload = ends_copy && copy.kind == TransferKind::kHostToDevice;
  // Waiting for an event is how a pipeline is meant to be paced.
  const bool avoidable = !is_upload && !protects_buffer && !caller.through_library &&
                         event.awaits != TransferEvent::kEvent && !Has(allowed, Rule::kSyncInLoop);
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
  if (!is_upload) pace.OnSync(caller.spot);
}

[[gnu::noinline]] void PostSync(const Wait& wait, int64_t end_ns) {
  try {
    wait.timeline->AddSync({wait.stall_begin_ns, end_ns, wait.spot}, wait.begin_ns);
  } catch (const std::bad_alloc&) {
    wait.timeline->AddLost(1);
  }
}

}  // namespace

[[gnu::hot]] void TakeTransfer(const TransferEvent& event, const Caller& caller, RuleSet allowed) {
  Runtime& runtime = Runtime::Get();
  ThreadState& state = thread_state;
  const bool is_sync = event.kind == TransferKind::kSync;
  is_sync ? TakeSync(event, caller, allowed, runtime, state)
          : TakeCopy(event, caller, allowed, runtime, state);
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

[[gnu::hot]] const LatestCopy& ThisThreadsCopy() { return thread_state.copy; }

}  // namespace devguard

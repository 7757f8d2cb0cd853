#include "cupti_hooks/activity.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "absl/strings/str_cat.h"
#include "cupti_hooks/library.h"
#include "guard/abi/locks.h"
#include "guard/base/clock.h"

namespace devguard {
namespace {

constexpr size_t kBufferBytes = 1 << 20;
constexpr size_t kMaxSpareBuffers = 8;
// A record may be dated a little before its buffer was handed out. This allows for that.
constexpr int64_t kSlackNs = 50'000'000;
constexpr CUpti_ActivityKind kActivities[] = {
    CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY2, CUPTI_ACTIVITY_KIND_MEMSET,
    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL};

struct Buffers {
  Mutex mutex;
  std::map<uint8_t*, int64_t> lent;  // Those that CUPTI has, and since when.
  std::vector<uint8_t*> spare;       // Their pages are already mapped.
};

Buffers& TheBuffers() {
  static auto* const buffers = new Buffers;
  return *buffers;
}

ActivityListener activity_listener;
bool recording = false;
std::atomic<int64_t> clock_offset_ns = 0;

// With no memory left it lends an empty buffer, and CUPTI counts the records as dropped.
void LendBuffer(uint8_t** buffer, size_t* size, size_t* max_records) noexcept {
  alignas(8) static uint8_t empty;
  *buffer = &empty;
  *size = *max_records = 0;
  try {
    Buffers& buffers = TheBuffers();
    const std::lock_guard lock(buffers.mutex);
    buffers.spare.reserve(kMaxSpareBuffers);
    if (buffers.spare.empty()) buffers.spare.push_back(new uint8_t[kBufferBytes]);
    buffers.lent[buffers.spare.back()] = NowNs();
    *buffer = buffers.spare.back();
    *size = kBufferBytes;
    buffers.spare.pop_back();
  } catch (const std::exception& failure) {
    activity_listener.fail(failure.what());
  }
}

void ReadBuffer(CUcontext context, uint32_t stream, uint8_t* buffer, size_t used,
                Timeline& timeline) {
  const Cupti& cupti = *LoadedCupti();
  std::vector<GpuRecord> records;
  size_t lost = 0;
  cupti.ActivityGetNumDroppedRecords(context, stream, &lost);
  for (CUpti_Activity* next = nullptr;
       used > 0 && cupti.ActivityGetNextRecord(buffer, used, &next) == CUPTI_SUCCESS;) {
    const std::optional<GpuRecord> record = ReadActivity(*next, clock_offset_ns);
    if (!record) continue;
    // A forced flush hands over unfinished work without its times.
    const bool finished = record->begin != clock_offset_ns && record->end >= record->begin;
    finished ? records.push_back(*record) : static_cast<void>(++lost);
  }
  timeline.AddRecords(records);
  timeline.AddLost(static_cast<int64_t>(lost));
}

void TakeBufferBack(CUcontext context, uint32_t stream, uint8_t* buffer, size_t /*size*/,
                    size_t used) noexcept {
  if (Timeline* timeline = activity_listener.timeline()) {
    try {
      ReadBuffer(context, stream, buffer, used, *timeline);
    } catch (const std::exception&) {
      timeline->AddLost(static_cast<int64_t>(used / sizeof(CUpti_ActivityKernel9)));
    }
  }
  Buffers& buffers = TheBuffers();
  const std::lock_guard lock(buffers.mutex);
  if (buffers.lent.erase(buffer) == 0) return;  // The buffer is another tool's.
  // LendBuffer has reserved the room, so this cannot throw.
  buffers.spare.size() < kMaxSpareBuffers ? buffers.spare.push_back(buffer) : delete[] buffer;
}

// Returns the time before which all records have arrived. A buffer that CUPTI still has can only
// hold records from after it was handed out.
int64_t FlushActivity(bool last) {
  int64_t horizon = NowNs();
  LoadedCupti()->ActivityFlushAll(last ? CUPTI_ACTIVITY_FLAG_FLUSH_FORCED : 0);
  const std::lock_guard lock(TheBuffers().mutex);
  for (const auto& loan : TheBuffers().lent) horizon = std::min(horizon, loan.second);
  return horizon - kSlackNs;
}

template <typename Record>
GpuRecord Common(const CUpti_Activity& activity, GpuRecord::Type type, int64_t offset_ns) {
  const auto& record = reinterpret_cast<const Record&>(activity);
  GpuRecord read{.type = type,
                 .from_graph = record.graphNodeId != 0,
                 .correlation = record.correlationId,
                 .device = record.deviceId,
                 .stream = record.streamId,
                 .begin = static_cast<int64_t>(record.start) + offset_ns,
                 .end = static_cast<int64_t>(record.end) + offset_ns};
  if constexpr (requires { record.bytes; }) {
    read.bytes = static_cast<int64_t>(record.bytes);
  } else if (record.name != nullptr) {
    read.name = record.name;
  }
  return read;
}

}  // namespace

// Later versions of these records only add fields, so CUDA 12's layouts serve for 13 too.
std::optional<GpuRecord> ReadActivity(const CUpti_Activity& record, int64_t offset_ns) {
  if (record.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
    return Common<CUpti_ActivityKernel9>(record, GpuRecord::kKernel, offset_ns);
  if (record.kind == CUPTI_ACTIVITY_KIND_MEMSET)
    return Common<CUpti_ActivityMemset4>(record, GpuRecord::kMemset, offset_ns);
  if (record.kind == CUPTI_ACTIVITY_KIND_MEMCPY2) {
    GpuRecord peer = Common<CUpti_ActivityMemcpyPtoP4>(record, GpuRecord::kCopy, offset_ns);
    peer.kind = TransferKind::kPeer;
    return peer;
  }
  if (record.kind != CUPTI_ACTIVITY_KIND_MEMCPY) return std::nullopt;
  const auto& copy = reinterpret_cast<const CUpti_ActivityMemcpy5&>(record);
  const auto on_host = [](uint8_t kind) {
    return kind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE || kind == CUPTI_ACTIVITY_MEMORY_KIND_PINNED;
  };
  if (on_host(copy.srcKind) && on_host(copy.dstKind)) return std::nullopt;
  GpuRecord read = Common<CUpti_ActivityMemcpy5>(record, GpuRecord::kCopy, offset_ns);
  read.kind = on_host(copy.srcKind)   ? TransferKind::kHostToDevice
              : on_host(copy.dstKind) ? TransferKind::kDeviceToHost
                                      : TransferKind::kDeviceToDevice;
  read.pageable = copy.srcKind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE ||
                  copy.dstKind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
  return read;
}

absl::Status StartActivity(const ActivityListener& listener, bool after_profiler) {
  if (recording) return absl::OkStatus();
  activity_listener = listener;
  const Cupti& cupti = *LoadedCupti();
  if (after_profiler) {
    // The same clock as CUPTI's own, which a later tool may take for granted.
    cupti.ActivityRegisterTimestampCallback([] {
      return static_cast<uint64_t>(
          std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count());
    });
  }
  CUptiResult result = cupti.ActivityRegisterCallbacks(LendBuffer, TakeBufferBack);
  for (const CUpti_ActivityKind kind : kActivities) {
    if (result == CUPTI_SUCCESS) result = cupti.ActivityEnable(kind);
  }
  uint64_t now = 0;
  if (result == CUPTI_SUCCESS) result = cupti.GetTimestamp(&now);
  clock_offset_ns = NowNs() - static_cast<int64_t>(now);
  recording = true;
  activity_listener.set_source(FlushActivity);
  if (result == CUPTI_SUCCESS) return absl::OkStatus();
  StopActivity();
  return absl::UnavailableError(absl::StrCat("CUPTI refused with ", cupti.Describe(result)));
}

void StopActivity() {
  if (!std::exchange(recording, false)) return;
  for (const CUpti_ActivityKind kind : kActivities) LoadedCupti()->ActivityDisable(kind);
  activity_listener.set_source(nullptr);
  // Flush even if the timeline has closed, or CUPTI would hand these buffers to the next tool.
  FlushActivity(true);
}

}  // namespace devguard

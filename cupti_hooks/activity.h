// CUPTI's records of what the GPU ran, for the timeline. Callers serialize Start and Stop.
#ifndef DEVGUARD_CUPTI_HOOKS_ACTIVITY_H_
#define DEVGUARD_CUPTI_HOOKS_ACTIVITY_H_

#include <cupti_activity.h>

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "guard/timeline/timeline.h"
#include "guard/timeline/timeline_writer.h"

namespace devguard {

struct ActivityListener {
  // These two are called on CUPTI's threads too.
  Timeline* (*timeline)();  // Null if there is none to take the records.
  void (*fail)(const char* cause);
  // Gets the function that flushes CUPTI's buffers when recording starts, and null when it stops.
  void (*set_source)(TimelineWriter::Flush flush);
};

// `after_profiler` takes back the clock that torch.profiler leaves installed.
absl::Status StartActivity(const ActivityListener& listener, bool after_profiler);
void StopActivity();

// `offset_ns` turns CUPTI's times into NowNs()'s. Absent for other kinds of record.
std::optional<GpuRecord> ReadActivity(const CUpti_Activity& record, int64_t offset_ns);

}  // namespace devguard

#endif  // DEVGUARD_CUPTI_HOOKS_ACTIVITY_H_

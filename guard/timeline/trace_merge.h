// Joins the timelines of several processes on one clock.
#ifndef DEVGUARD_GUARD_TIMELINE_TRACE_MERGE_H_
#define DEVGUARD_GUARD_TIMELINE_TRACE_MERGE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace devguard {

// Streams, so the size of the inputs does not matter. Returns why each unreadable one was left out.
absl::StatusOr<std::vector<std::string>> MergeTraces(const std::vector<std::string>& inputs,
                                                     const std::string& output);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TIMELINE_TRACE_MERGE_H_

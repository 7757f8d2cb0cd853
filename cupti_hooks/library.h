// The copy of CUPTI that the framework has loaded. A second one would collide with it.
#ifndef DEVGUARD_CUPTI_HOOKS_LIBRARY_H_
#define DEVGUARD_CUPTI_HOOKS_LIBRARY_H_

#include <cupti_activity.h>
#include <cupti_callbacks.h>
#include <cupti_version.h>

namespace devguard {

// clang-format off
#define DEVGUARD_CUPTI_FUNCTIONS(ROW) \
  ROW(Subscribe) \
  ROW(Unsubscribe) \
  ROW(Finalize) \
  ROW(EnableCallback) \
  ROW(EnableDomain) \
  ROW(GetVersion) \
  ROW(GetResultString) \
  ROW(GetTimestamp) \
  ROW(ActivityEnable) \
  ROW(ActivityDisable) \
  ROW(ActivityRegisterCallbacks) \
  ROW(ActivityFlushAll) \
  ROW(ActivityGetNextRecord) \
  ROW(ActivityGetNumDroppedRecords) \
  ROW(ActivityRegisterTimestampCallback)
// clang-format on

struct Cupti {
#define DEVGUARD_POINTER(name) decltype(&cupti##name) name = nullptr;
  DEVGUARD_CUPTI_FUNCTIONS(DEVGUARD_POINTER)
#undef DEVGUARD_POINTER

  void* handle = nullptr;

  const char* Describe(CUptiResult result) const;
};

// Null if none is loaded.
const Cupti* LoadedCupti();

}  // namespace devguard

#endif  // DEVGUARD_CUPTI_HOOKS_LIBRARY_H_

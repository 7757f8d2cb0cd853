#include "cupti_hooks/subscription.h"

#include <dlfcn.h>
#include <link.h>

#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace devguard {
namespace {

struct Cupti {
  decltype(&cuptiSubscribe) subscribe = nullptr;
  decltype(&cuptiUnsubscribe) unsubscribe = nullptr;
  decltype(&cuptiEnableCallback) enable = nullptr;
  decltype(&cuptiGetResultString) describe = nullptr;

  bool complete() const {
    return subscribe != nullptr && unsubscribe != nullptr && enable != nullptr &&
           describe != nullptr;
  }
};

Cupti cupti;
CUpti_SubscriberHandle subscriber = nullptr;
TransferListener current_listener;

// Only the copy that the framework has loaded: a second one would collide with it.
Cupti FindLoadedCupti() {
  std::string path;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        if (!absl::StrContains(library->dlpi_name, "/libcupti")) return 0;
        *static_cast<std::string*>(found) = library->dlpi_name;
        return 1;
      },
      &path);
  void* handle = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return {};
#define CUPTI_API(name) reinterpret_cast<decltype(&(name))>(dlsym(handle, #name))
  return {CUPTI_API(cuptiSubscribe), CUPTI_API(cuptiUnsubscribe), CUPTI_API(cuptiEnableCallback),
          CUPTI_API(cuptiGetResultString)};
}

void Callback(void* /*user*/, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  if (domain != CUPTI_CB_DOMAIN_DRIVER_API) return;
  try {
    OnDriverCall(id, *static_cast<const CUpti_CallbackData*>(data), current_listener);
  } catch (const std::bad_alloc&) {
    // An exception must not unwind through the driver.
  }
}

}  // namespace

absl::Status SubscribeToCupti(const TransferListener& listener) {
  if (subscriber != nullptr) return absl::OkStatus();
  if (!cupti.complete()) cupti = FindLoadedCupti();
  if (!cupti.complete())
    return absl::UnavailableError("this build of torch has loaded no CUPTI library");

  current_listener = listener;
  CUpti_SubscriberHandle handle = nullptr;
  const CUptiResult result = cupti.subscribe(&handle, Callback, nullptr);
  if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) {
    return absl::UnavailableError("another tool, such as a profiler, holds CUPTI");
  }
  if (result != CUPTI_SUCCESS) {
    const char* name = "an unknown error";
    cupti.describe(result, &name);
    return absl::UnavailableError(absl::StrCat("CUPTI refused with ", name));
  }
  subscriber = handle;
  // An older CUPTI rejects the ids of calls that its CUDA does not have.
  for (const CUpti_CallbackId id : WatchedDriverCalls())
    cupti.enable(1, handle, CUPTI_CB_DOMAIN_DRIVER_API, id);
  return absl::OkStatus();
}

bool UnsubscribeFromCupti() {
  if (subscriber == nullptr) return false;
  cupti.unsubscribe(std::exchange(subscriber, nullptr));
  return true;
}

}  // namespace devguard

#include "cupti_hooks/subscription.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cupti_hooks/library.h"

namespace devguard {
namespace {

CUpti_SubscriberHandle subscriber = nullptr;
DriverListener current_listener;
std::array<std::atomic<bool>, 3> watched_groups;

[[gnu::hot, gnu::flatten]] void Callback(void* /*user*/, CUpti_CallbackDomain domain,
                                         CUpti_CallbackId id, const void* data) {
  if (domain == CUPTI_CB_DOMAIN_DRIVER_API) [[likely]]
    OnDriverCall(id, *static_cast<const CUpti_CallbackData*>(data), current_listener);
}

CUptiResult SubscribeBesideOthers([[maybe_unused]] const Cupti& cupti,
                                  [[maybe_unused]] CUpti_SubscriberHandle* handle) {
#if CUDA_VERSION >= 13020
  CUpti_SubscriberParams params{.structSize = CUpti_SubscriberParams_STRUCT_SIZE,
                                .subscriberName = "devguard",
                                .allowMultipleSubscribers = 1};
  if (void* subscribe = dlsym(cupti.handle, "cuptiSubscribe_v2"))
    return reinterpret_cast<decltype(&cuptiSubscribe_v2)>(subscribe)(handle, Callback, nullptr,
                                                                     &params);
#endif
  return CUPTI_ERROR_NOT_SUPPORTED;
}

}  // namespace

absl::Status SubscribeToCupti(const DriverListener& listener, bool shared) {
  if (subscriber != nullptr) return absl::OkStatus();
  const Cupti* cupti = LoadedCupti();
  if (cupti == nullptr) return absl::UnavailableError("the program had loaded no CUPTI library");
  current_listener = listener;
  CUpti_SubscriberHandle handle = nullptr;
  const CUptiResult result = shared ? SubscribeBesideOthers(*cupti, &handle)
                                    : cupti->Subscribe(&handle, Callback, nullptr);
  if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED)
    return absl::AlreadyExistsError("another tool, such as a profiler, held CUPTI");
  if (result != CUPTI_SUCCESS)
    return absl::UnavailableError(absl::StrCat("CUPTI refused with ", cupti->Describe(result)));
  subscriber = handle;
  return absl::OkStatus();
}

void WatchDriverCalls(CallGroup group, bool on) {
  if (subscriber == nullptr || watched_groups[static_cast<size_t>(group)].exchange(on) == on)
    return;
  // An older CUPTI rejects the ids of calls that its CUDA does not have.
  for (const CUpti_CallbackId id : DriverCallsOf(group))
    LoadedCupti()->EnableCallback(on ? 1 : 0, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, id);
}

bool UnsubscribeFromCupti() {
  if (subscriber == nullptr) return false;
  for (std::atomic<bool>& watched : watched_groups) watched = false;
  LoadedCupti()->Unsubscribe(std::exchange(subscriber, nullptr));
  return true;
}

std::vector<int> GpusWithContext() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return {};
  const auto state_of = reinterpret_cast<decltype(&cuDevicePrimaryCtxGetState)>(
      dlsym(driver, "cuDevicePrimaryCtxGetState"));
  std::vector<int> gpus;
  unsigned flags = 0;
  int active = 0;
  for (CUdevice device = 0; state_of(device, &flags, &active) == CUDA_SUCCESS; ++device) {
    if (active != 0) gpus.push_back(device);
  }
  return gpus;
}

}  // namespace devguard

#include "cupti_hooks/subscription.h"

#include <dlfcn.h>

#include <atomic>
#include <shared_mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cupti_hooks/library.h"
#include "guard/abi/locks.h"

namespace devguard {
namespace {

// CUDA 12.6. An older CUPTI can crash on CUDA graphs when it attaches a second time.
constexpr uint32_t kFirstVersionToDetach = 24;

CUpti_SubscriberHandle subscriber = nullptr;
bool has_subscribed = false;
DriverListener current_listener;
unsigned launch_reasons = 0;

std::atomic<bool> is_detaching = false;
std::atomic<bool> has_detached = false;
// Keeps a late thread from finalizing the next tool's CUPTI.
Turn<std::shared_mutex> detach_mutex;

// While other threads use CUDA, NVIDIA allows cuptiFinalize only at the end of their calls.
[[gnu::cold, gnu::noinline]] void FinalizeAfter(const CUpti_CallbackData& call) {
  if (call.callbackSite != CUPTI_API_EXIT) return;
  const std::shared_lock lock(detach_mutex);
  if (is_detaching && LoadedCupti()->Finalize() == CUPTI_SUCCESS) has_detached = true;
}

[[gnu::hot, gnu::flatten]] void Callback(void* /*user*/, CUpti_CallbackDomain domain,
                                         CUpti_CallbackId id, const void* data) {
  if (domain != CUPTI_CB_DOMAIN_DRIVER_API) [[unlikely]]
    return;
  const auto& call = *static_cast<const CUpti_CallbackData*>(data);
  if (is_detaching.load(std::memory_order_relaxed)) [[unlikely]]
    return FinalizeAfter(call);
  OnDriverCall(id, call, current_listener);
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

// An older CUPTI rejects the ids of calls that its CUDA does not have.
void EnableCalls(CallGroup group, bool on) {
  for (const CUpti_CallbackId id : DriverCallsOf(group))
    LoadedCupti()->EnableCallback(on ? 1 : 0, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, id);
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
  has_subscribed = true;
  return absl::OkStatus();
}

bool IsSubscribedToCupti() { return subscriber != nullptr; }

void WatchTransferCalls() { EnableCalls(CallGroup::kTransfers, true); }

void WatchLaunches(LaunchWatch reason, bool on) {
  if (subscriber == nullptr) return;
  const auto bit = static_cast<unsigned>(reason);
  const bool was_on =
      std::exchange(launch_reasons, on ? launch_reasons | bit : launch_reasons & ~bit) != 0;
  if (was_on != (launch_reasons != 0)) EnableCalls(CallGroup::kLaunches, !was_on);
}

void UnsubscribeFromCupti() {
  if (subscriber == nullptr) return;
  launch_reasons = 0;
  CUpti_SubscriberHandle handle = std::exchange(subscriber, nullptr);
  if (!has_detached.exchange(false)) LoadedCupti()->Unsubscribe(handle);
}

std::string UsedCuptiPath() {
  Dl_info library{};
  if (!has_subscribed || dladdr(reinterpret_cast<void*>(LoadedCupti()->Subscribe), &library) == 0)
    return "";
  return library.dli_fname;
}

void DetachCupti() {
  if (subscriber == nullptr) return;
  uint32_t version = 0;
  LoadedCupti()->GetVersion(&version);
  if (version >= kFirstVersionToDetach) {
    is_detaching = true;
    LoadedCupti()->EnableDomain(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API);
    GpusWithContext();  // Any call to the driver will do.
    const std::lock_guard lock(detach_mutex);
    is_detaching = false;
  }
  UnsubscribeFromCupti();
}

std::vector<int> GpusWithContext() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return {};
  const auto count_of =
      reinterpret_cast<decltype(&cuDeviceGetCount)>(dlsym(driver, "cuDeviceGetCount"));
  const auto state_of = reinterpret_cast<decltype(&cuDevicePrimaryCtxGetState)>(
      dlsym(driver, "cuDevicePrimaryCtxGetState"));
  // compute-sanitizer reports each call that fails, so no GPU past the last is tried.
  int count = 0;
  if (count_of(&count) != CUDA_SUCCESS) return {};
  std::vector<int> gpus;
  for (CUdevice device = 0; device < count; ++device) {
    unsigned flags = 0;
    int active = 0;
    if (state_of(device, &flags, &active) == CUDA_SUCCESS && active != 0) gpus.push_back(device);
  }
  return gpus;
}

}  // namespace devguard

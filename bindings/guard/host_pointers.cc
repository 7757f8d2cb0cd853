#include "bindings/guard/host_pointers.h"

#include <unistd.h>

#include <deque>
#include <map>

#include "bindings/guard/cures.h"
#include "bindings/guard/incident.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/race_queue.h"
#include "bindings/guard/tensors.h"
#include "cupti_hooks/driver_objects.h"
#include "cupti_hooks/subscription.h"
#include "guard/driver/driver.h"
#include "guard/driver/kernel_names.h"
#include "guard/rules/mixed_devices.h"
#include "guard/transfers/step_counter.h"

namespace devguard {

extern const Observer kHostPointers;

namespace {

constexpr size_t kMaxHostPointers = 64;

struct HostPointer {
  uintptr_t begin() const { return reinterpret_cast<uintptr_t>(tensor.data); }
  uintptr_t end() const { return begin() + tensor.extent.end - tensor.extent.begin; }

  TensorFacts tensor;
  std::shared_ptr<void> storage;  // A weak reference.
  ExpressionId taken = kNowhere;
  bool is_old = false;  // An alarm has rung since.
};

struct HostArgument {
  TensorFacts tensor;
  ExpressionId taken;
  const char* kernel;
  ExpressionId launch;
  Scope scope;
  bool is_mapped;
};

struct HostPointers {
  static HostPointers& Get() {
    static auto* const pointers = new HostPointers;
    return *pointers;
  }

  Mutex mutex;
  std::deque<HostPointer> recent;
  std::map<std::pair<ExpressionId, ExpressionId>, HostArgument> found;  // By launch and pointer.
};
std::atomic<bool> has_host_pointers = false;

struct Mapping {
  Fence stream;
  std::vector<void*> ranges;
};
constinit thread_local Mapping* this_launchs_mapping = nullptr;

bool GpuReadsPageableMemory() {
  CUdevice device = 0;
  int reads = 0;
  driver.CtxGetDevice(&device);
  driver.DeviceGetAttribute(&reads, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, device);
  return reads != 0;
}

// CUDA maps whole pages, and each only once.
bool MapPages(const std::vector<HostArgument>& arguments, const Fence& stream) {
  const auto page = static_cast<uintptr_t>(getpagesize());
  std::map<uintptr_t, uintptr_t> ends;
  for (const HostArgument& argument : arguments) {
    const HostPointer pointer{argument.tensor};
    uintptr_t& end = ends[pointer.begin() / page * page];
    end = std::max(end, (pointer.end() + page - 1) / page * page);
  }
  const BesideCaptures beside;
  this_launchs_mapping = new Mapping{stream};
  for (auto at = ends.begin(); at != ends.end();) {
    auto [begin, end] = *at;
    while (++at != ends.end() && at->first <= end) end = std::max(end, at->second);
    void* address = reinterpret_cast<void*>(begin);  // NOLINT(performance-no-int-to-ptr)
    if (driver.MemHostRegister_v2(address, end - begin, CU_MEMHOSTREGISTER_DEVICEMAP) !=
        CUDA_SUCCESS)
      return false;
    this_launchs_mapping->ranges.push_back(address);
  }
  return true;
}

void MapIfOnHost(const KernelLaunch& launch) {
  HostPointers& pointers = HostPointers::Get();
  std::vector<HostArgument> arguments;
  ForEachKernelArgument(launch.kernel, launch.arguments, launch.extra, [&](uintptr_t word) {
    const std::lock_guard lock(pointers.mutex);
    for (const HostPointer& pointer : pointers.recent) {
      if (word < pointer.begin() || word >= pointer.end() ||
          !torch.api.is_alive(pointer.storage.get()) ||
          DriverObjects::Get().HostMemoryAt(word) != Memory::kPageable)
        continue;
      return arguments.push_back({pointer.tensor, pointer.taken});
    }
  });
  const Scope scope = CurrentScope();
  if (arguments.empty() || scope.mode() == Mode::kOff || GpuReadsPageableMemory()) return;
  const bool is_mapped = scope.mode() != Mode::kObserve && !DriverObjects::Get().IsAnyCaptured() &&
                         MapPages(arguments, launch.stream);
  const char* kernel = NameKernel(launch.symbol);
  const ExpressionId expression = CurrentCaller().expression;
  const std::lock_guard lock(pointers.mutex);
  for (const HostArgument& argument : arguments) {
    pointers.found.insert(
        {{expression, argument.taken},
         {argument.tensor, argument.taken, kernel, expression, scope, is_mapped}});
  }
  step_counter.SetAlarm(0, 0);
}

void ReportHostArgument(const HostArgument& argument) {
  Incident incident(Rule::kMixedDevices, argument.launch, nullptr, argument.scope);
  const auto explain = [&] {
    Explanation explanation = ExplainHostArgument(argument.kernel, argument.tensor,
                                                  Runtime::Get().sites().SiteOf(argument.taken));
    explanation.source = StatementText(argument.launch);
    return explanation;
  };
  if (incident.raises()) return incident.FailLater(explain);
  incident.Flag(argument.is_mapped ? "Mapped it into the GPU, and waited for the kernel." : "",
                explain);
}

// A pointer is usually taken for the very next launch, so after two alarms it is dropped.
void CatchUpWithHostPointers(bool ages) {
  if (!has_host_pointers || InsideGuard::Active()) return;
  HostPointers& pointers = HostPointers::Get();
  std::unique_lock lock(pointers.mutex);
  const auto found = std::exchange(pointers.found, {});
  if (ages)
    std::erase_if(pointers.recent,
                  [](HostPointer& pointer) { return std::exchange(pointer.is_old, true); });
  has_host_pointers = !pointers.recent.empty() || !found.empty();
  lock.unlock();
  WatchLaunches(LaunchWatch::kHostPointers, has_host_pointers);
  for (const auto& entry : found)
    ContainAll(Part::kGuard, [&] { ReportHostArgument(entry.second); });
}

}  // namespace

void NoteHostPointer(PyObject* tensor) {
  if (!IsSubscribedToCupti() || InsideGuard::Active()) return;
  const TensorFacts facts = torch.api.describe(Unwrap(tensor));
  if (facts.place.storage == nullptr || facts.bytes == 0) return;
  torch.api.watch(facts.place.storage);
  HostPointer pointer{
      facts, {facts.place.storage, torch.api.unwatch}, CurrentCallerWithGil().expression};
  HostPointers& pointers = HostPointers::Get();
  {
    const std::lock_guard lock(pointers.mutex);
    pointers.recent.push_front(std::move(pointer));
    if (pointers.recent.size() > kMaxHostPointers) pointers.recent.pop_back();
  }
  has_host_pointers = true;
  WatchLaunches(LaunchWatch::kHostPointers, true);
}

void MapHostArguments(const KernelLaunch& launch) {
  if (has_host_pointers.load(std::memory_order_relaxed) && !Uncounted::Active())
    MapIfOnHost(launch);
}

// If the kernel has not ended in time, the memory has to stay mapped.
void UnmapHostArguments() {
  const std::unique_ptr<Mapping> mapping(std::exchange(this_launchs_mapping, nullptr));
  if (!mapping || !AwaitInTime(mapping->stream)) return;
  const BesideCaptures beside;
  for (void* range : mapping->ranges) driver.MemHostUnregister(range);
}

constexpr Observer kHostPointers = {.on_alarm = [] { CatchUpWithHostPointers(true); },
                                    .catch_up = [] { CatchUpWithHostPointers(false); }};

}  // namespace devguard

#include "bindings/transfers.h"

#include "absl/strings/str_cat.h"
#include "bindings/python_layer.h"
#include "bindings/trampolines.h"
#include "cupti_hooks/subscription.h"

namespace devguard {
namespace {

constexpr char kProfilerGap[] = "nothing was counted while torch.profiler had CUPTI";

// Guarded by the GIL.
bool cuda_started = false;
bool profiling = false;

BlockedTime* Record(const TransferEvent& event) {
  Runtime& runtime = Runtime::Get();
  if (runtime.options().mode == Mode::kOff || !runtime.Works(Part::kTransfers)) return nullptr;
  try {
    return &runtime.ledger().Record(CurrentSpot(), event);
  } catch (const std::exception& failure) {
    runtime.Fail(Part::kTransfers, failure.what());
    return nullptr;
  }
}

void NoteGap(absl::string_view reason) { Runtime::Get().NoteGap(Part::kTransfers, reason); }

void Subscribe(absl::string_view when) {
  if (!cuda_started) return;
  if (profiling) return NoteGap(kProfilerGap);
  const absl::Status status = SubscribeToCupti({Record, NoteGap});
  if (!status.ok()) NoteGap(absl::StrCat("nothing was counted", when, ": ", status.message()));
}

// Subscribing any earlier would load the driver into a process that may still fork.
PyObject* AfterCudaStarts(const Call& call) {
  PyObject* result = call.Run();
  if (result != nullptr && !std::exchange(cuda_started, true)) Subscribe("");
  return result;
}

PyObject* BeforeProfiler(const Call& call) {
  profiling = true;
  if (UnsubscribeFromCupti()) NoteGap(kProfilerGap);
  return call.Run();
}

PyObject* AfterProfiler(const Call& call) {
  PyObject* result = call.Run();
  if (std::exchange(profiling, false)) Subscribe(" after torch.profiler");
  return result;
}

}  // namespace

void WatchCudaTransfers() {
  const py::module_ torch = py::module_::import("torch");
  const py::object autograd = torch.attr("_C").attr("_autograd");
  HookIfPresent(torch.attr("_C").ptr(), "_cuda_init", AfterCudaStarts);
  HookIfPresent(autograd.ptr(), "_prepare_profiler", BeforeProfiler);
  HookIfPresent(autograd.ptr(), "_disable_profiler", AfterProfiler);
  profiling = autograd.attr("_profiler_enabled")().cast<bool>();
  cuda_started = torch.attr("cuda").attr("is_initialized")().cast<bool>();
  if (cuda_started) NoteGap("nothing was counted before devguard was imported");
  Subscribe("");
}

void RecordSimulatedTransfer(TransferKind kind, int64_t bytes) {
  Record({kind, bytes, std::nullopt});
}

}  // namespace devguard

#include "guard/import_slots/unseen_calls.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace devguard {
namespace {

// How their names go on after "cuda" or "cu".
constexpr absl::string_view kLedgerFunctions[] = {
    "Memcpy",         "MemPrefetch",       "StreamSynchronize", "EventSynchronize",
    "CtxSynchronize", "DeviceSynchronize", "ThreadSynchronize", "StreamQuery",
    "EventQuery",     "StreamWaitEvent",   "LaunchHostFunc",    "StreamAddCallback",
    "HostAlloc",      "MallocHost",        "MemHostAlloc",      "MemAllocHost",
    "HostRegister",   "MemHostRegister",   "StreamWriteValue",  "StreamBeginCapture"};

constexpr absl::string_view kPartsOfCuda[] = {
    "/libcuda.so", "/libcudart", "/libnvidia-", "/libcublas", "/libcudnn", "/libcufft",
    "/libcufile", "/libcurand", "/libcusolver", "/libcusparse", "/libnccl", "/libnvshmem",
    "/nvshmem_", "/libnvrtc", "/libnvJitLink",
    // torch imports these bindings. _devguard/torch_hooks/cuda_access.py sees them being used.
    "/cuda/bindings/",
    // Profilers.
    "/libcupti", "/libnvperf", "/libproton", "nsight", "compute-sanitizer"};

bool HasAny(absl::string_view path, absl::Span<const absl::string_view> parts) {
  return std::ranges::any_of(parts,
                             [&](absl::string_view part) { return absl::StrContains(path, part); });
}

}  // namespace

bool MattersToLedger(absl::string_view function) {
  return (absl::ConsumePrefix(&function, "cuda") || absl::ConsumePrefix(&function, "cu")) &&
         std::ranges::any_of(kLedgerFunctions, [&](absl::string_view start) {
           return absl::StartsWith(function, start);
         });
}

bool ComesWithCuda(absl::string_view path) { return HasAny(path, kPartsOfCuda); }

bool FindsCudaItself(const LoadedLibrary& library, bool imports_runtime) {
  // These are too large to search, and wait only through the shared runtime.
  if (HasAny(library.path(), {"/libtorch", "/libc10", "/libtriton"})) return false;
  // A library that imports the runtime's function may also name it in an error message. Cython
  // compresses the names of the functions that a module takes from cuda.bindings.
  return library.HasConstant(imports_runtime ? "cuStreamSynchronize" : "StreamSynchronize") ||
         library.HasConstant("cuda.bindings.cy");
}

}  // namespace devguard

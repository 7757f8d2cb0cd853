#include "guard/import_slots/unseen_calls.h"

#include <algorithm>
#include <filesystem>

#include "absl/algorithm/container.h"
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
    "HostRegister",   "MemHostRegister",   "StreamWriteValue",  "StreamBeginCapture",
    "Free",           "MemFree",           "HostUnregister",    "MemHostUnregister"};

constexpr absl::string_view kDriverSyncs[] = {"cuStreamSynchronize", "cuEventSynchronize",
                                              "cuCtxSynchronize"};
constexpr absl::string_view kRuntimeSyncs[] = {"cudaStreamSynchronize", "cudaEventSynchronize",
                                               "cudaDeviceSynchronize"};

// Each image passes through one of these.
constexpr absl::string_view kJpegFunctions[] = {"nvjpegDecode",
                                                "nvjpegDecodeBatched",
                                                "nvjpegDecodeBatchedEx",
                                                "nvjpegDecodeJpeg",
                                                "nvjpegDecodeJpegTransferToDevice",
                                                "nvjpegEncode",
                                                "nvjpegEncodeImage",
                                                "nvjpegEncodeYUV"};

// How their file names begin.
constexpr absl::string_view kPartsOfCuda[] = {
    "libcuda.so", "libcudart", "libnvidia-", "libcublas", "libcudnn", "libcufft", "libcufile",
    "libcurand", "libcusolver", "libcusparse", "libnccl", "libnvshmem", "nvshmem_", "libnvrtc",
    "libnvJitLink", "libnvjpeg.",
    // Profilers.
    "libcupti", "libnvperf", "libproton.", "libToolsInjection"};

constexpr absl::string_view kFoldersOfCuda[] = {
    // torch imports these bindings. _devguard/torch_hooks/cuda_access.py sees them being used.
    "/cuda/bindings/",
    // Profilers.
    "/nsight-compute", "/nsight-systems", "/compute-sanitizer/"};

constexpr absl::string_view kPartsOfTorch[] = {
    "libtorch_cpu.",    "libtorch_cuda.", "libtorch_cuda_linalg.", "libtorch_nvshmem.",
    "libtorch_python.", "libc10.",        "libc10_cuda.",          "libtriton."};

bool StartsWithAny(absl::string_view text, absl::Span<const absl::string_view> starts) {
  return std::ranges::any_of(
      starts, [&](absl::string_view start) { return absl::StartsWith(text, start); });
}

std::string FileName(absl::string_view path) {
  return std::filesystem::path(std::string(path)).filename();
}

}  // namespace

bool MattersToLedger(absl::string_view function) {
  if (absl::StartsWith(function, "nvjpeg")) return absl::c_linear_search(kJpegFunctions, function);
  return (absl::ConsumePrefix(&function, "cuda") || absl::ConsumePrefix(&function, "cu")) &&
         StartsWithAny(function, kLedgerFunctions) && !absl::StrContains(function, "FreeAsync");
}

bool ComesWithCuda(absl::string_view path) {
  return StartsWithAny(FileName(path), kPartsOfCuda) ||
         std::ranges::any_of(kFoldersOfCuda, [&](absl::string_view folder) {
           return absl::StrContains(path, folder);
         });
}

bool IsPartOfTorch(absl::string_view path) { return StartsWithAny(FileName(path), kPartsOfTorch); }

bool FindsCudaItself(const LoadedLibrary& library, bool imports_runtime) {
  // Cython compresses the names of the functions that a module takes from cuda.bindings.
  if (library.HasConstant("cuda.bindings.cy")) return true;
  if (!library.HasConstant("Synchronize")) return false;
  const auto names = [&](absl::string_view function) { return library.HasConstant(function); };
  // A library that imports the runtime's functions may also name them in its error messages.
  return std::ranges::any_of(kDriverSyncs, names) ||
         (!imports_runtime && std::ranges::any_of(kRuntimeSyncs, names));
}

}  // namespace devguard

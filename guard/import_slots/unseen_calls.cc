#include "guard/import_slots/unseen_calls.h"

#include <algorithm>
#include <filesystem>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace devguard {
namespace {

// How their names go on after "cuda" or "cu". Setting a limit also waits, but is left out: Triton
// imports that call, and every compiled program would then need CUPTI.
constexpr absl::string_view kLedgerFunctions[] = {
    // Copies.
    "Memcpy", "MemPrefetch",
    // Waits, and polls.
    "StreamSynchronize", "EventSynchronize", "CtxSynchronize", "DeviceSynchronize",
    "ThreadSynchronize", "StreamQuery", "EventQuery", "HostUnregister", "MemHostUnregister",
    "ArrayDestroy", "MipmappedArrayDestroy",
    // The order of work.
    "EventRecord", "StreamWaitEvent", "CtxRecordEvent", "CtxWaitEvent", "GreenCtxRecordEvent",
    "GreenCtxWaitEvent", "LaunchHostFunc", "StreamAddCallback", "StreamWriteValue",
    "StreamBatchMemOp", "StreamCreate", "StreamBeginCapture", "StreamEndCapture",
    // Pinned and managed memory.
    "HostAlloc", "MallocHost", "MemHostAlloc", "MemAllocHost", "HostRegister", "MemHostRegister",
    "MallocManaged", "MemAllocManaged"};

// These may wait, but their Async forms never do.
constexpr absl::string_view kBlockingFunctions[] = {"Free", "MemFree", "Memset"};

constexpr absl::string_view kSyncs[] = {"cuStreamSynchronize",  "cuEventSynchronize",
                                        "cuCtxSynchronize",     "cudaStreamSynchronize",
                                        "cudaEventSynchronize", "cudaDeviceSynchronize"};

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
  if (!absl::ConsumePrefix(&function, "cuda") && !absl::ConsumePrefix(&function, "cu"))
    return false;
  return StartsWithAny(function, kLedgerFunctions) ||
         (StartsWithAny(function, kBlockingFunctions) && !absl::StrContains(function, "Async"));
}

// Triton looks its launch function up by name, but imports the one that loads a kernel.
bool LaunchesKernels(absl::string_view function) {
  return StartsWithAny(
      function, {"cuLaunchKernel", "cudaLaunchKernel", "__cudaLaunchKernel", "cuModuleLoad"});
}

bool ComesWithCuda(absl::string_view path) {
  return StartsWithAny(FileName(path), kPartsOfCuda) ||
         std::ranges::any_of(kFoldersOfCuda, [&](absl::string_view folder) {
           return absl::StrContains(path, folder);
         });
}

bool IsPartOfTorch(absl::string_view path) { return StartsWithAny(FileName(path), kPartsOfTorch); }

bool FindsCudaItself(const LoadedLibrary& library) {
  // Cython compresses the names of the functions that a module takes from cuda.bindings.
  if (library.HasConstant("cuda.bindings.cy")) return true;
  if (!library.HasConstant("Synchronize")) return false;
  return std::ranges::any_of(kSyncs, [&](absl::string_view function) {
    // A library that imports a function may also name it in an error message.
    bool imported = false;
    library.ForEachImport(
        [&](const Import& import) { imported |= absl::StartsWith(import.name, function); });
    return !imported && library.HasConstant(function);
  });
}

}  // namespace devguard

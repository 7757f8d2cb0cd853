#include "guard/import_slots/patcher.h"

#include <pthread.h>

#include <atomic>
#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "guard/abi/locks.h"
#include "guard/import_slots/loaded_library.h"
#include "guard/import_slots/runtime_calls.h"
#include "guard/import_slots/unseen_calls.h"

namespace devguard {
namespace {

struct Patched {
  Mutex mutex;
  LoadCounts counts;
  std::set<std::pair<uintptr_t, std::string>> libraries;
  std::string beyond_slots;
};

std::atomic<UnseenCall> unseen_call = +[](const char* /*library*/, Unseen /*unseen*/) {};
std::atomic<bool> is_forked_child = false;
std::atomic<bool> has_foreign_kernels = false;

// A forked child cannot use CUDA.
Patched& ThePatched() {
  static auto* const patched = [] {
    pthread_atfork(nullptr, nullptr, [] {
      is_forked_child = true;
      StopRuntimeCalls();
    });
    return new Patched;
  }();
  return *patched;
}

// For a call into a library that waits and copies where no slot shows it.
template <const char* kLibrary, Unseen kUnseen = Unseen::kRecurring>
constexpr auto kBeforeUnseen = [](const auto& run, auto... /*arguments*/) {
  unseen_call.load()(kLibrary, kUnseen);
  return run();
};

// torch sets the stream before each use of cuSOLVER.
constexpr char kSolver[] = "cuSOLVER";
using BeforeSolver = decltype(kBeforeUnseen<kSolver>);

// nvJPEG has a runtime of its own. Importing torchvision loads it, but few programs call it.
constexpr char kJpeg[] = "nvJPEG";
using BeforeJpeg = decltype(kBeforeUnseen<kJpeg>);

// These set up handles and plans with copies of their own, and cuSPARSE reads sizes back.
constexpr char kBlas[] = "cuBLAS";
constexpr char kDnn[] = "cuDNN";
constexpr char kFft[] = "cuFFT";
constexpr char kSparse[] = "cuSPARSE";
template <const char* kLibrary>
using BeforeSetUp = decltype(kBeforeUnseen<kLibrary, Unseen::kPerhaps>);

// The constructor of at::DynamicLibrary, with which torch loads its linear algebra on first use.
// dlopen itself is left alone: it searches from its caller's folder, and a wrapper would be that.
constexpr auto kAroundTorchLoads = [](const auto& run, auto... /*arguments*/) {
  const auto patch = [](bool have_run_unseen) {
    try {
      const std::string newcomer = PatchNewLibraries();
      if (have_run_unseen && !newcomer.empty()) unseen_call.load()(newcomer.c_str(), Unseen::kOnce);
    } catch (const std::exception&) {
      unseen_call.load()("a library of torch's", Unseen::kOnce);
    }
  };
  patch(true);
  run();
  patch(false);
};

const Wrapper* FindWrapper(absl::string_view name) {
  static const Wrapper kOthers[] = {
      Wrapping<int(void*, void*), BeforeSolver, 0>::Named("cusolverDnSetStream"),
      Wrapping<int(void*), BeforeSetUp<kBlas>, 0>::Named("cublasCreate_v2"),
      Wrapping<int(void*), BeforeSetUp<kDnn>, 1>::Named("cudnnCreate"),
      Wrapping<int(int, int), BeforeSetUp<kFft>, 0>::Named("cufftSetAutoAllocation"),
      Wrapping<int(void*, void*), BeforeSetUp<kSparse>, 1>::Named("cusparseSetStream"),
      Wrapping<int(void*, void*, void*, void*, void*, void*), BeforeJpeg, 0>::Named(
          "nvjpegDecodeBatched"),
      Wrapping<int(void*, void*, void*, void*, void*), BeforeJpeg, 0>::Named(
          "nvjpegDecodeJpegTransferToDevice"),
      Wrapping<int(void*, void*, void*, void*, int, int, int, void*), BeforeJpeg, 0>::Named(
          "nvjpegEncodeImage"),
      Wrapping<void(void*, const char*, const char*, bool), decltype(kAroundTorchLoads), 0>::Named(
          "_ZN2at14DynamicLibraryC1EPKcS2_b")};
  for (const Wrapper& wrapper : kOthers) {
    if (wrapper.name == name) return &wrapper;
  }
  return absl::StartsWith(name, "cuda") ? FindRuntimeWrapper(name) : nullptr;
}

// A wrapper has one original, so a slot that leads elsewhere, as to a second runtime, stays as it
// is.
bool PatchSlot(const LoadedLibrary& library, const Import& import, const Wrapper& wrapper) {
  void* target = library.TargetOf(import);
  if (target == wrapper.function) return true;
  if (target == nullptr) return false;
  const std::lock_guard lock(ThePatched().mutex);
  if (*wrapper.original == nullptr) *wrapper.original = target;
  return target == *wrapper.original && library.Redirect(import, wrapper.function);
}

struct CudaUse {
  bool any = false;
  bool beyond_slots = false;
  bool keeps_address = false;
};

CudaUse PatchLibrary(const LoadedLibrary& library, bool is_new) {
  CudaUse use;
  bool launches = false;
  library.ForEachImport([&](const Import& import) {
    launches |= LaunchesKernels(import.name);
    const Wrapper* wrapper = FindWrapper(import.name);
    const bool patched =
        wrapper != nullptr && import.slot != nullptr && PatchSlot(library, import, *wrapper);
    if (!MattersToLedger(import.name)) return;
    use.any = true;
    use.beyond_slots |= !patched && import.slot != nullptr;
    use.keeps_address |= import.is_address;
  });
  // devguard's own code names the driver's functions too.
  if (!is_new || ComesWithCuda(library.path()) || library.Contains(&is_forked_child)) return {};
  if (launches && !absl::StrContains(library.path(), "/torch/lib/") &&
      !IsPartOfTorch(library.path()))
    has_foreign_kernels = true;
  if (!use.beyond_slots && !IsPartOfTorch(library.path()))
    use.beyond_slots = use.keeps_address || FindsCudaItself(library);
  use.any |= use.beyond_slots;
  return use;
}

}  // namespace

void SetUnseenCallListener(UnseenCall listener) { unseen_call = listener; }

// The lock is never held across a call into the loader, whose own lock a library's constructor has
// while it calls a wrapper. Two threads may then patch one library, which does no harm.
std::string PatchNewLibraries() {
  if (is_forked_child) return "";
  Patched& patched = ThePatched();
  const LoadCounts counts = LoadCounts::Now();
  std::unique_lock lock(patched.mutex);
  if (counts == patched.counts) return "";
  // After an unload, a known library may have come back at its old address, with fresh slots.
  const bool repeat = counts.unloaded != patched.counts.unloaded;
  const auto known = patched.libraries;
  lock.unlock();

  std::string newcomer;
  auto gone = known;
  for (LoadedLibrary& library : LoadedLibrary::All()) {
    const std::pair key(library.base(), library.path());
    gone.erase(key);
    const bool is_new = !known.contains(key);
    if (!(is_new || repeat) || !library.Pin()) continue;
    const CudaUse use = PatchLibrary(library, is_new);
    const std::string name =
        key.second.empty() ? "the program" : std::filesystem::path(key.second).filename();
    if (use.any) newcomer = name;
    const std::lock_guard noting(patched.mutex);
    patched.libraries.insert(key);
    if (use.beyond_slots && patched.beyond_slots.empty()) patched.beyond_slots = name;
  }
  lock.lock();
  for (const auto& key : gone) patched.libraries.erase(key);
  patched.counts = counts;
  return newcomer;
}

bool AnyLibraryHasKernels() { return has_foreign_kernels; }

std::string LibraryBeyondSlots() {
  if (is_forked_child) return "";
  const std::lock_guard lock(ThePatched().mutex);
  return ThePatched().beyond_slots;
}

}  // namespace devguard

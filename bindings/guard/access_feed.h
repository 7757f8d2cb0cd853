// Checks what operators, allocations, collectives and other libraries' kernels do with memory
// against the order of the streams. Needs no GIL, unless it says otherwise.
#ifndef DEVGUARD_BINDINGS_GUARD_ACCESS_FEED_H_
#define DEVGUARD_BINDINGS_GUARD_ACCESS_FEED_H_

#include <atomic>
#include <cstdint>

#include "cupti_hooks/driver_calls.h"
#include "guard/abi/accesses.h"
#include "guard/ordering/race.h"

namespace devguard {

// Operators, allocations or both are observed while any reason holds. This needs the GIL, and
// throws.
enum class Observing : uint8_t {
  kForGpuMemory = 1,
  kForCopies = 2,
  kForCapture = 4,
  kForSharedPools = 8,
  kForKeptMemory = 16
};
void ObserveAccesses(Observing reason, bool on);

inline std::atomic<uint64_t> observed_operators = 0;

// What the rules about CUDA graphs are told, from the first capture on.
struct GraphListener {
  void (*on_operator)(const OperatorAccesses& op, const Work& work);
  void (*on_allocation)(AddressRange range, TorchStream stream);
  void (*on_kernel)(const KernelLaunch& launch);
  void (*on_refusal)(CaptureRefusal refusal);
  bool (*make_room)();
};
inline std::atomic<const GraphListener*> graph_listener = nullptr;
void NoteCaptureRefusal(CaptureRefusal refusal);
bool MakeRoom();

TorchStream CurrentStream(int gpu = -1);  // Of the current GPU by default. Throws.
Fence FenceOfStream(TorchStream stream);
Work WorkOfCaller(const char* name, Work::Kind kind, const Caller& caller, int gpu = 0);

// The place of a storage on a GPU. Empty for any other, and for one that has been freed.
AddressRange LocateStorage(void* storage);
AddressRange LocateOperand(const TensorAccess& tensor);  // The same, for an operand on a GPU.

// For an access to host memory. Without a stream, the host itself makes it.
void CheckHostAccess(void* storage, const Use& use, std::optional<Fence> stream);

// These come from CUDA or the simulator.
void NoteOrderForCollective(const Fence& from, const Fence& to);
void CheckKernel(const KernelLaunch& launch);
void AfterKernel();
void NoteAllocation(uintptr_t address, int64_t bytes, TorchStream home, bool is_native);
bool IsInAllocator();
inline uintptr_t (*simulated_address_of)(void* storage) = nullptr;

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_ACCESS_FEED_H_

// What operators and the allocator do with memory. Shared with the parts that are compiled against
// torch, so free of abseil.
#ifndef DEVGUARD_GUARD_ABI_ACCESSES_H_
#define DEVGUARD_GUARD_ABI_ACCESSES_H_

#include <cstddef>
#include <cstdint>

namespace devguard {

struct TorchStream {
  int gpu = -1;  // Negative for the host itself.
  uintptr_t handle = 0;

  friend bool operator==(TorchStream, TorchStream) = default;
};

// One operand, which has elements. Its pointers last for the call that it is given to.
struct TensorAccess {
  void* storage;
  uintptr_t storage_address;
  int64_t storage_bytes;
  int64_t offset_bytes;
  int64_t element_bytes;
  size_t dims;
  const int64_t* sizes;
  const int64_t* strides;
  int64_t dense_bytes;  // 0 if its elements leave gaps or overlap.
  TorchStream stream;   // The one that makes the access. A copy's also touches host memory.
  bool is_on_gpu;
  bool writes;
  bool is_number;   // torch has wrapped a number of Python's in it.
  bool is_partial;  // Only some of its elements are touched, as with an index.
};

struct OperatorAccesses {
  // An asynchronous collective runs on a stream of the backend's, and not on that of its operands.
  enum Kind : uint8_t { kPlain, kAsyncCopy, kCollective, kAsyncCollective };

  const char* name;  // Without its namespace. It lasts as long as the process.
  Kind kind;
  bool is_nested;  // In another of these. It then has no end of its own.
  bool in_backward;
  bool draws;  // Random numbers.
  const TensorAccess* operands;
  size_t count;
};

// Takes over the memory that a storage has let go of, to give it to drop_memory() now or later.
// Called on any thread, perhaps without the GIL. Must not throw.
using ReleaseListener = void (*)(void* storage, void* memory);

// Called on the operator's thread, usually without the GIL. Must not throw.
struct AccessSink {
  void (*begin)(const OperatorAccesses& accesses);
  void (*end)();
  void (*in_allocator)(bool is_inside);
  // `is_native` is true for torch's own caching allocator, whose waits can all be seen.
  void (*allocated)(uintptr_t address, int64_t bytes, TorchStream stream, bool is_native);
  // The GPU is full. Returns whether memory has been given back, so that another try may work.
  bool (*make_room)();
  // c10::cuda::CUDAStream::stream(). Null on the simulator, where a stream's id is its handle.
  void* (*handle_of)(const void* stream);
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ABI_ACCESSES_H_

// What is known of who shares a CPU storage, and of whether they would on a GPU. It decides where a
// repair has to copy, and which writes it has to refuse. See bindings/repair.
#ifndef DEVGUARD_GUARD_HISTORY_ALIASING_H_
#define DEVGUARD_GUARD_HISTORY_ALIASING_H_

#include <cstdint>
#include <optional>

#include "guard/base/sites.h"
#include "guard/policy/policy.h"

namespace devguard {

// Whether the fixed program would have this memory on a GPU.
enum class StandIn : uint8_t {
  kNo,
  kLikely,   // A repair has copied it, or it was computed from a stand-in. The fix may move a copy.
  kCertain,  // A repair has written to it, or it is the state of a module.
};

// On a machine without a GPU: where this memory would be on one that has a GPU.
enum class Meant : uint8_t { kUnknown, kCpu, kGpu };

struct Aliasing {
  StandIn stand_in = StandIn::kNo;
  std::optional<Meant> meant;  // Empty if nothing has seen it being made.
  bool is_meant_pinned = false;

  bool made_by_library = false;     // As the buffers of torch's own layers are.
  bool made_for_parameter = false;  // The expression that made it also made it a parameter.
  bool detached = false;            // An alias has come from the module, as in a state_dict.
  bool wrote_to_array = false;      // An in-place repair has written to `array` through it.

  // A call has asked for it on the host, and has got the same memory.
  bool taken_as_host_copy = false;
  // Why a write would not do what it does in the fixed program, while the memory is shared.
  Obstacle write_obstacle = Obstacle::kNone;
  bool shared_for_good = false;  // By a holder that no count of the storage's users shows.
  ExpressionId repaired_at = kNowhere;
  // The numpy array whose memory it is. The storage keeps that alive while its data is still at
  // `array_data`; share_memory_() moves it.
  void* array = nullptr;
  const void* array_data = nullptr;
  const void* taken_tensor = nullptr;  // The TensorImpl that such a call has returned. Not owned.
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_HISTORY_ALIASING_H_

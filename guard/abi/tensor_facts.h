// Plain descriptions of tensors. The parts that are compiled against the user's torch include
// this header, so it must stay free of abseil and of types with a library-specific layout.
#ifndef DEVGUARD_GUARD_ABI_TENSOR_FACTS_H_
#define DEVGUARD_GUARD_ABI_TENSOR_FACTS_H_

#include <cstdint>

namespace devguard {

struct Device {
  enum Type : int8_t { kCpu, kCuda, kMeta, kOther };

  Type type = kCpu;
  int8_t index = -1;

  bool is_cpu() const { return type == kCpu; }
  bool is_cuda() const { return type == kCuda; }
  friend bool operator==(Device, Device) = default;
};

// Fits in two registers, because every successful call asks for it.
struct Place {
  // Whether its dtype is int32 or int64, by torch's numbers for them.
  bool can_index() const { return dtype == 3 || dtype == 4; }

  void* storage = nullptr;  // Null for tensors without one, such as sparse tensors.
  Device device;
  int8_t dtype = 0;
  bool scalar = false;  // No dimensions.
  bool empty = false;   // No elements.
  bool opaque = false;  // A subclass implements its operators, so its data is out of reach.
  uint8_t element_bytes = 0;
};

// The bytes of its storage that a tensor spans.
struct Extent {
  int64_t begin = 0;
  int64_t end = 0;
  bool has_holes = false;

  static constexpr Extent All() { return {0, INT64_MAX}; }

  // Tensors with holes may interleave, so they only count against one that has none.
  bool Overlaps(Extent other) const {
    return begin < other.end && other.begin < end && !(has_holes && other.has_holes);
  }
};

struct TensorFacts {
  static constexpr int kMaxDims = 8;

  int64_t elements() const { return place.element_bytes > 0 ? bytes / place.element_bytes : bytes; }

  Place place;
  const char* dtype_name = "";  // Static, in Python's spelling.
  int dims = 0;
  int64_t sizes[kMaxDims] = {};
  int64_t bytes = 0;
  Extent extent;
  const void* data = nullptr;  // Of a dense CPU tensor.
  bool pristine = false;       // Known never to have been written to.
  bool trainable_leaf = false;
  bool needs_gradient = false;  // Requires grad, and grad mode is on.
  bool sole_owner = false;      // Nothing else in libtorch refers to it or to its memory.
};

// One argument of an operator that has a device.
struct Operand {
  enum Kind : int8_t { kTensor, kGenerator, kDevice };

  TensorFacts tensor;
  const char* argument = "";  // Its name in the schema.
  int element = -1;           // Its position, if the argument is a list.
  bool written = false;
  bool is_out = false;  // An out= argument, all of which is overwritten.
  Kind kind = kTensor;  // For the others, `tensor` holds only the device.
  Device destination;   // Where a plan wants it.

  Device device() const { return tensor.place.device; }
  bool moves() const { return destination != device(); }
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ABI_TENSOR_FACTS_H_

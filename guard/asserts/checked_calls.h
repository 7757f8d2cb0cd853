// The functions of torch whose CUDA kernels assert on a value, and what they accept.
#ifndef DEVGUARD_GUARD_ASSERTS_CHECKED_CALLS_H_
#define DEVGUARD_GUARD_ASSERTS_CHECKED_CALLS_H_

#include <cstdint>

#include "absl/types/span.h"
#include "guard/abi/elements.h"

namespace devguard {

struct CheckedCall {
  // Arguments count from 0, with a method's tensor first.
  enum Kind : uint8_t {
    kEmbedding,     // (table, indices)
    kEmbeddingBag,  // (table, indices, offsets, ...)
    kClassLoss,     // (scores, labels, ...)
    kOneHot,        // (labels, num_classes)
    kElementwise,   // (tensor, dim, index), with an index for each element.
    kSlices,        // (tensor, dim, index), with an index for each slice.
    kFlat,          // (tensor, index), into the flattened tensor.
    kUnpool,        // (tensor, indices, output_size)
    kSubscript,     // (tensor, key)
    // The rest take floating-point values.
    kBinaryLoss,   // (probabilities, targets)
    kProbability,  // (probabilities)
    kWeights,      // (weights), which are finite and not negative.
  };
  // What a negative index does.
  enum Negatives : uint8_t { kAssert, kWrap, kWrapIfDeterministic };
  static constexpr int kNoArgument = -1;

  // The indices that it accepts into `size` places.
  Bounds IndexBounds(int64_t size) const;

  const char* name;
  Kind kind;
  Negatives negatives = kAssert;
  int ignore_index = kNoArgument;
};

absl::Span<const CheckedCall> CheckedCalls();

// What one call demands of one of its tensors.
struct Demand {
  static constexpr int kNoDim = -1;

  const CheckedCall* call = nullptr;
  Bounds bounds;
  int64_t size = 0;  // How many rows, classes or places there are.
  int dim = kNoDim;
  int argument = 0;  // The one that holds the values.
  int item = 0;      // Their place in a subscript's key.
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ASSERTS_CHECKED_CALLS_H_

// Where a tensor's elements lie, and which values an operator accepts in them. The check kernel
// is compiled from this header too, so it includes nothing.
#ifndef DEVGUARD_GUARD_ABI_ELEMENTS_H_
#define DEVGUARD_GUARD_ABI_ELEMENTS_H_

#ifdef __CUDACC__
#define DEVGUARD_ANYWHERE __device__ inline
#else
#define DEVGUARD_ANYWHERE inline
#endif

namespace devguard {

using Whole = long long;  // The kernel's compiler has no <cstdint>.

enum class ElementType : unsigned char {
  kInt64,
  kInt32,
  kInt16,
  kInt8,
  kUint8,
  kFloat64,
  kFloat32,
  kFloat16,
  kBfloat16,
};

struct Elements {
  static constexpr int kMaxDims = 8;

  const void* data = nullptr;
  Whole count = 0;
  ElementType type = ElementType::kInt64;
  bool is_contiguous = true;
  int dims = 0;
  Whole sizes[kMaxDims] = {};    // 1 where a dimension only repeats its elements.
  Whole strides[kMaxDims] = {};  // In elements.
};

// Both ends are included. NaN is never inside.
struct Bounds {
  double lowest = 0;
  double highest = 0;
  double ignored = 0;  // One more value that is accepted, as for ignore_index.
  bool has_ignored = false;
};

DEVGUARD_ANYWHERE bool IsInside(double value, const Bounds& bounds) {
  return (value >= bounds.lowest && value <= bounds.highest) ||
         (bounds.has_ignored && value == bounds.ignored);
}

DEVGUARD_ANYWHERE bool IsInteger(ElementType type) { return type < ElementType::kFloat64; }

// `position` counts the elements in row-major order.
DEVGUARD_ANYWHERE Whole OffsetOf(const Elements& elements, Whole position) {
  if (elements.is_contiguous) return position;
  Whole offset = 0;
  for (int i = elements.dims - 1; i >= 0; --i) {
    offset += position % elements.sizes[i] * elements.strides[i];
    position /= elements.sizes[i];
  }
  return offset;
}

DEVGUARD_ANYWHERE float FloatWithBits(unsigned bits) {
#ifdef __CUDACC__
  return __uint_as_float(bits);
#else
  return __builtin_bit_cast(float, bits);
#endif
}

DEVGUARD_ANYWHERE float WidenHalf(unsigned bits) {
  const unsigned sign = (bits & 0x8000U) << 16;
  const unsigned magnitude = (bits & 0x7FFFU) << 13;
  if ((bits & 0x7C00U) == 0x7C00U) return FloatWithBits(sign | magnitude | 0x7F800000U);
  // The factor is 2 to the power of 112, the difference between the two exponent biases.
  return FloatWithBits(sign | magnitude) * FloatWithBits(0x77800000U);
}

DEVGUARD_ANYWHERE double ValueAt(const Elements& elements, Whole position) {
  const Whole offset = OffsetOf(elements, position);
  const void* data = elements.data;
  switch (elements.type) {
    case ElementType::kInt64:
      return static_cast<double>(static_cast<const Whole*>(data)[offset]);
    case ElementType::kInt32:
      return static_cast<const int*>(data)[offset];
    case ElementType::kInt16:
      return static_cast<const short*>(data)[offset];
    case ElementType::kInt8:
      return static_cast<const signed char*>(data)[offset];
    case ElementType::kUint8:
      return static_cast<const unsigned char*>(data)[offset];
    case ElementType::kFloat64:
      return static_cast<const double*>(data)[offset];
    case ElementType::kFloat32:
      return static_cast<const float*>(data)[offset];
    default:
      break;
  }
  const unsigned bits = static_cast<const unsigned short*>(data)[offset];
  return elements.type == ElementType::kFloat16 ? WidenHalf(bits) : FloatWithBits(bits << 16);
}

// The elements of one tensor that are out of bounds.
struct Sighting {
  Whole first = 0;  // Positions.
  Whole last = 0;
  double value = 0;  // Of the first.
  Whole exact = 0;   // The same for int64, which a double may round.
};

DEVGUARD_ANYWHERE Sighting SightingAt(const Elements& elements, Whole first, Whole last) {
  const bool is_wide = elements.type == ElementType::kInt64;
  return {first, last, ValueAt(elements, first),
          is_wide ? static_cast<const Whole*>(elements.data)[OffsetOf(elements, first)] : 0};
}

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ABI_ELEMENTS_H_

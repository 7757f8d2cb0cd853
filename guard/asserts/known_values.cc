#include "guard/asserts/known_values.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace devguard {
namespace {

// Without branches, which random labels would defeat.
template <typename T, typename Read>
ValueRange RangeOf(Whole count, const Read& read) {
  T lowest = read(0);
  T highest = lowest;
  bool has_nan = false;
  for (Whole i = 0; i < count; ++i) {
    const T value = read(i);
    lowest = std::min(lowest, value);
    highest = std::max(highest, value);
    if constexpr (std::is_floating_point_v<T>) has_nan |= std::isnan(value);
  }
  T second_lowest = highest;
  T second_highest = lowest;
  for (Whole i = 0; i < count; ++i) {
    const T value = read(i);
    second_lowest = std::min(second_lowest, value == lowest ? highest : value);
    second_highest = std::max(second_highest, value == highest ? lowest : value);
  }
  return {has_nan ? std::numeric_limits<double>::quiet_NaN() : static_cast<double>(lowest),
          static_cast<double>(second_lowest), static_cast<double>(second_highest),
          static_cast<double>(highest)};
}

template <typename T>
ValueRange RangeOfArray(const Elements& elements) {
  const auto* data = static_cast<const T*>(elements.data);
  return RangeOf<T>(elements.count, [data](Whole i) { return data[i]; });
}

bool Covers(Extent outer, Extent inner) {
  if (outer.has_holes)
    return inner.has_holes && outer.begin == inner.begin && outer.end == inner.end;
  return outer.begin <= inner.begin && inner.end <= outer.end;
}

bool Implies(const Bounds& narrow, const Bounds& wide) {
  return narrow.lowest >= wide.lowest && narrow.highest <= wide.highest &&
         (!narrow.has_ignored || IsInside(narrow.ignored, wide));
}

}  // namespace

std::optional<Sighting> FindOutOfBounds(const Elements& elements, const Bounds& bounds) {
  const auto is_fine = [&](Whole i) { return IsInside(ValueAt(elements, i), bounds); };
  Whole first = 0;
  while (first < elements.count && is_fine(first)) ++first;
  if (first == elements.count) return std::nullopt;
  Whole last = elements.count - 1;
  while (last > first && is_fine(last)) --last;
  return SightingAt(elements, first, last);
}

[[gnu::hot, gnu::flatten]] ValueRange ValueRange::Of(const Elements& elements) {
  if (elements.is_contiguous && elements.type == ElementType::kInt64)
    return RangeOfArray<Whole>(elements);
  if (elements.is_contiguous && elements.type == ElementType::kFloat32)
    return RangeOfArray<float>(elements);
  return RangeOf<double>(elements.count, [&](Whole i) { return ValueAt(elements, i); });
}

[[gnu::hot]] bool ValueRange::IsInside(const Bounds& bounds) const {
  const auto is_ignored = [&](double value) {
    return bounds.has_ignored && value == bounds.ignored;
  };
  if (is_ignored(lowest) && is_ignored(highest)) return true;
  return (is_ignored(lowest) ? second_lowest : lowest) >= bounds.lowest &&
         (is_ignored(highest) ? second_highest : highest) <= bounds.highest;
}

[[gnu::hot, gnu::flatten]] bool KnownValues::WasUploaded(Extent extent) const {
  return upload && Covers(upload->extent, extent);
}

[[gnu::hot, gnu::flatten]] bool KnownValues::NeedsNoLook(Extent extent,
                                                         const Bounds& bounds) const {
  if (WasUploaded(extent) && upload->range && upload->range->IsInside(bounds)) return true;
  return std::ranges::any_of(looks_, [&](const Look& look) {
    return Covers(look.extent, extent) && Implies(look.bounds, bounds);
  });
}

[[gnu::hot]] void KnownValues::NoteLook(Extent extent, const Bounds& bounds) {
  looks_[next_look_++ % looks_.size()] = {extent, bounds};
}

}  // namespace devguard

#include "guard/core/sameness.h"

#include <bit>
#include <utility>

#include "absl/hash/hash.h"

namespace devguard {
namespace {

constexpr size_t kProbes = 16;
constexpr size_t kProbeBytes = 32;
constexpr size_t kReadWholeUpTo = kProbes * kProbeBytes;
constexpr int64_t kPatience = 8;

[[gnu::hot]] size_t HashOfSample(absl::string_view data) {
  if (data.size() <= kReadWholeUpTo) return absl::HashOf(data);
  size_t hash = data.size();
  for (size_t i = 0; i < kProbes; ++i) {
    const size_t at = (data.size() - kProbeBytes) * i / (kProbes - 1);
    hash = absl::HashOf(hash, data.substr(at, kProbeBytes));
  }
  return hash;
}

}  // namespace

[[gnu::hot]] bool Sameness::Repeats(absl::string_view data) {
  if (varies_) return false;
  const size_t sample = HashOfSample(data);
  if (std::exchange(sample_, sample) != sample) {
    whole_ = 0;
    varies_ = ++misses_ > kPatience + matches_;
    return false;
  }
  if (data.size() > kReadWholeUpTo && std::has_single_bit(static_cast<uint64_t>(matches_ + 1))) {
    const size_t whole = absl::HashOf(data);
    varies_ = whole_ != 0 && whole_ != whole;
    whole_ = whole;
  }
  ++matches_;
  return !varies_;
}

}  // namespace devguard

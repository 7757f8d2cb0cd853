#include "guard/core/sameness.h"

#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/hash/hash.h"
#include "guard/core/host_memory.h"

namespace devguard {
namespace {

constexpr size_t kProbes = 16;
constexpr size_t kProbeBytes = 32;
constexpr size_t kReadWholeUpTo = kProbes * kProbeBytes;
constexpr int64_t kPatience = 8;

[[gnu::noinline]] size_t HashOfWhole(absl::string_view data) { return absl::HashOf(data); }

size_t HashOfSample(absl::string_view data) {
  if (data.size() <= kReadWholeUpTo) return HashOfWhole(data);
  size_t hash = data.size();
  for (size_t i = 0; i < kProbes; ++i) {
    const size_t at = (data.size() - kProbeBytes) * i / (kProbes - 1);
    // As words, which abseil mixes inline.
    std::array<uint64_t, kProbeBytes / sizeof(uint64_t)> probe{};
    std::memcpy(probe.data(), &data[at], kProbeBytes);
    for (const uint64_t word : probe) hash = absl::HashOf(hash, word);
  }
  return hash;
}

}  // namespace

[[gnu::hot, gnu::flatten]] bool Sameness::Repeats(absl::string_view data) {
  if (busy_.exchange(true, std::memory_order_acquire)) return false;
  // The check is a system call, so a buffer that is uploaded again and again gets it once.
  if (!varies_ && data.data() != readable_ && IsHostReadable(data.data())) readable_ = data.data();
  const bool repeats = !varies_ && data.data() == readable_ && Compare(data);
  busy_.store(false, std::memory_order_release);
  return repeats;
}

inline bool Sameness::Compare(absl::string_view data) {
  const size_t sample = HashOfSample(data);
  if (std::exchange(sample_, sample) != sample) {
    whole_ = 0;
    varies_ = ++misses_ > kPatience + matches_;
    return false;
  }
  if (data.size() > kReadWholeUpTo && std::has_single_bit(static_cast<uint64_t>(matches_ + 1))) {
    const size_t whole = HashOfWhole(data);
    varies_ = whole_ != 0 && whole_ != whole;
    whole_ = whole;
  }
  ++matches_;
  return !varies_;
}

}  // namespace devguard

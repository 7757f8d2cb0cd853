// repeated-upload: one expression uploads the same bytes, or one index, time after time.
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/hash/hash.h"
#include "guard/advice/advice_rule.h"
#include "guard/base/host_memory.h"

namespace devguard {
namespace {

constexpr size_t kProbes = 16;
constexpr size_t kProbeBytes = 32;
constexpr size_t kReadWholeUpTo = kProbes * kProbeBytes;
constexpr int64_t kPatience = 8;
constexpr int64_t kSmallestTableBytes = 4096;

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

// Thread-safe without blocking: a thread that finds another one hashing gets false.
class UploadHashes : public Ledger::RuleState {
 public:
  // Returns whether `data` is what came last. Large blocks are sampled, and read whole only at
  // their 2nd, 4th, 8th... match. Data that keeps changing is soon not read at all, and
  // neither is memory that turns out not to be the host's.
  bool Repeats(absl::string_view data);

 private:
  bool Compare(absl::string_view data);

  std::atomic<bool> busy_ = false;
  const void* readable_ = nullptr;
  size_t sample_ = 0;
  size_t whole_ = 0;
  int64_t matches_ = 0;
  int64_t misses_ = 0;
  bool varies_ = false;
};

[[gnu::hot, gnu::flatten]] bool UploadHashes::Repeats(absl::string_view data) {
  if (busy_.exchange(true, std::memory_order_acquire)) return false;
  // The check is a system call, so a buffer that is uploaded again and again gets it once.
  if (!varies_ && data.data() != readable_ && IsHostReadable(data.data())) readable_ = data.data();
  const bool repeats = !varies_ && data.data() == readable_ && Compare(data);
  busy_.store(false, std::memory_order_release);
  return repeats;
}

inline bool UploadHashes::Compare(absl::string_view data) {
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

[[gnu::hot]] void CountSameUpload(const TransferEvent& copy, const SiteTable& /*sites*/,
                                  const Counter& counter) {
  if (copy.kind != TransferKind::kHostToDevice || copy.host == nullptr ||
      counter.caller.through_library || Has(counter.allowed, Rule::kRepeatedUpload))
    return;
  const absl::string_view data(static_cast<const char*>(copy.host),
                               static_cast<size_t>(copy.bytes));
  if (counter.StateOf<UploadHashes>(Rule::kRepeatedUpload).Repeats(data))
    counter.Add(Rule::kRepeatedUpload);
}

// Nine in ten of the uploads have to be repeats. The first upload is reported with them.
int64_t SameUploads(const Costs& costs) {
  const int64_t repeats = costs.habits.of(Rule::kRepeatedUpload).count;
  return repeats > 0 && repeats * 10 >= costs.of(TransferKind::kHostToDevice).count * 9
             ? repeats + 1
             : 0;
}

int64_t SameUploadsAndIndices(const Costs& costs) {
  return std::max(SameUploads(costs), costs.habits.host_indices);
}

Facts RepeatsOf(const Costs& costs) {
  const Costs::Transfers& uploads = costs.of(TransferKind::kHostToDevice);
  const int64_t same = SameUploads(costs);
  return {{"often", same >= kAdviceRepeats},
          {"always", same >= uploads.count},
          {"is_small", uploads.bytes < kSmallestTableBytes * uploads.count}};
}

}  // namespace

constexpr AdviceRule advice_rules::kRepeatedUpload = {
    .on_copy = CountSameUpload,
    .occurrences = SameUploadsAndIndices,
    .facts = RepeatsOf,
};

}  // namespace devguard

#include "guard/transfers/host_wait.h"

namespace devguard {
namespace {

// CUDA only says that a pageable upload "may" wait. Measured: up to 64 KiB it never does. Larger
// ones share 2 MiB of staging memory, and wait for the stream when that is full.
constexpr int64_t kNeverStagedBytes = 64 << 10;
constexpr int64_t kStagingBytes = 2 << 20;
// A call that takes this long has waited: filling the staging memory is far quicker.
constexpr int64_t kStallNs = 2'000'000;

}  // namespace

[[gnu::hot]] HostWait WaitOf(const TransferEvent& copy) {
  if (copy.memory == Memory::kDevice) return {};
  if (copy.call == TransferEvent::kSynchronous) return {.stalls = true, .drains = true};
  if (copy.memory == Memory::kPinned || copy.memory == Memory::kManaged) return {};
  const bool slow = copy.blocked_ns > kStallNs;
  if (copy.call == TransferEvent::kBatch) return {.stalls = slow};
  const bool pageable = copy.memory == Memory::kPageable;
  if (copy.kind == TransferKind::kDeviceToHost) return {.stalls = pageable || slow, .drains = true};
  return {.stalls =
              (pageable && copy.bytes > kStagingBytes) || (slow && copy.bytes > kNeverStagedBytes)};
}

}  // namespace devguard

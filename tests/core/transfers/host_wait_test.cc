#include "guard/transfers/host_wait.h"

#include <gmock/gmock.h>

namespace devguard {
namespace {

TEST(WaitOf, FollowsCudasRules) {
  constexpr auto kUp = TransferKind::kHostToDevice;
  constexpr auto kDown = TransferKind::kDeviceToHost;
  constexpr int64_t kSecond = 1'000'000'000;
  const struct {
    TransferEvent copy;
    bool stalls;
    bool drains;
  } cases[] = {
      {{.kind = TransferKind::kDeviceToDevice, .call = TransferEvent::kSynchronous}, false, false},
      {{.kind = kUp, .memory = Memory::kPinned, .call = TransferEvent::kSynchronous}, true, true},
      {{.kind = kDown, .bytes = 1 << 30, .memory = Memory::kPinned}, false, false},
      {{.kind = kDown, .bytes = 4, .memory = Memory::kPageable}, true, true},
      {{.kind = kUp, .bytes = 4, .memory = Memory::kPageable, .blocked_ns = kSecond}, false, false},
      {{.kind = kUp, .bytes = 1 << 20, .memory = Memory::kPageable}, false, false},
      {{.kind = kUp, .bytes = 1 << 20, .memory = Memory::kPageable, .blocked_ns = kSecond},
       true,
       false},
      {{.kind = kUp, .bytes = 4 << 20, .memory = Memory::kPageable}, true, false},
      // In doubt it is no sync unless it took long, and no race either.
      {{.kind = kDown, .bytes = 4, .memory = Memory::kUnknownHost}, false, true}};
  for (const auto& row : cases) {
    SCOPED_TRACE(&row - cases);
    EXPECT_EQ(WaitOf(row.copy).stalls, row.stalls);
    EXPECT_EQ(WaitOf(row.copy).drains, row.drains);
  }
}

}  // namespace
}  // namespace devguard

#include "guard/transfers/stream_order.h"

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

class StreamOrderTest : public testing::Test {
 protected:
  static constexpr Fence kDefault{Fence::kBlockingStream, 1, 10};
  static constexpr Fence kBlocking{Fence::kBlockingStream, 2, 10};
  static constexpr Fence kSide{Fence::kNonBlockingStream, 3, 10};
  static constexpr Fence kOtherGpu{Fence::kBlockingStream, 1, 20};
  static constexpr Fence kEvent{Fence::kEvent, 4};

  bool Copy(bool download, const Fence& stream, Extent extent = {0, 8}) {
    return order_.Add({.download = download, .host = {host_, extent}, .gpu = {gpu_, {0, 8}}},
                      stream, IsDead);
  }
  static bool IsDead(void* storage) { return *static_cast<int*>(storage) < 0; }
  bool HostReadRaces() const { return order_.Conflict({host_.get()}).has_value(); }

  StreamOrder order_;
  std::shared_ptr<void> host_ = std::make_shared<int>();
  std::shared_ptr<void> gpu_ = std::make_shared<int>();
};

TEST_F(StreamOrderTest, ASyncCoversItsOwnDeviceOnly) {
  Copy(true, kSide);
  order_.Await(TransferEvent::kDevice, kOtherGpu);
  order_.Await(TransferEvent::kFence, kDefault);
  EXPECT_TRUE(HostReadRaces());
  order_.Await(TransferEvent::kDevice, kDefault);
  EXPECT_FALSE(order_.any());
}

TEST_F(StreamOrderTest, TheDefaultStreamWaitsForBlockingStreams) {
  Copy(true, kBlocking);
  order_.Await(TransferEvent::kFence, kOtherGpu);
  EXPECT_TRUE(HostReadRaces());
  order_.Await(TransferEvent::kFence, kDefault);
  EXPECT_FALSE(HostReadRaces());
}

TEST_F(StreamOrderTest, OrderPassesThroughEventsAndAcrossDevices) {
  Copy(true, kSide);
  order_.Order(kSide, kEvent);
  order_.Order(kEvent, kOtherGpu);
  EXPECT_TRUE(HostReadRaces());
  order_.Await(TransferEvent::kDevice, kOtherGpu);
  EXPECT_FALSE(HostReadRaces());
}

TEST_F(StreamOrderTest, AnEventThatIsRecordedAgainForgetsItsMark) {
  Copy(true, kSide);
  order_.Order(kSide, kEvent);
  order_.Order(kDefault, kEvent);
  order_.Await(TransferEvent::kFence, kEvent);
  EXPECT_TRUE(HostReadRaces());
}

TEST_F(StreamOrderTest, OnlyAWriteRacesWithASource) {
  Copy(false, kDefault);
  EXPECT_FALSE(HostReadRaces());
  EXPECT_FALSE(order_.Conflict({host_.get(), {8, 16}, true}));
  EXPECT_TRUE(order_.Conflict({host_.get(), {4, 16}, true}));
}

TEST_F(StreamOrderTest, AnotherStreamRacesUntilItWaits) {
  Copy(false, kSide);
  const Access on_default{.storage = gpu_.get(), .stream = kDefault};
  EXPECT_FALSE(order_.Conflict({.storage = gpu_.get(), .stream = kSide}));
  EXPECT_TRUE(order_.Conflict(on_default));
  order_.Order(kSide, kEvent);
  order_.Order(kEvent, kDefault);
  EXPECT_FALSE(order_.Conflict(on_default));
}

TEST_F(StreamOrderTest, AThirdStreamStillRacesAndIsWatchedWhileItIsCurrent) {
  constexpr Fence kThird{Fence::kNonBlockingStream, 5, 10};
  Copy(false, kSide);
  order_.Order(kSide, kEvent);
  order_.Order(kEvent, kDefault);
  EXPECT_EQ(order_.pending() & StreamOrder::kOnGpu, 0);
  order_.SetCurrentStream(this, kThird);
  EXPECT_NE(order_.pending() & StreamOrder::kOnGpu, 0);
  EXPECT_TRUE(order_.Conflict({.storage = gpu_.get(), .stream = kThird}));
}

TEST_F(StreamOrderTest, AnEventCoversOnlyTheRowsBeforeIt) {
  Copy(true, kSide, {0, 8});
  order_.Order(kSide, kEvent);
  Copy(true, kSide, {8, 16});
  order_.Await(TransferEvent::kFence, kEvent);
  EXPECT_FALSE(order_.Conflict({host_.get(), {0, 8}}));
  EXPECT_TRUE(order_.Conflict({host_.get(), {8, 16}}));
}

TEST_F(StreamOrderTest, KeepsLiveStoragesAndLetsGoOfDeadOnes) {
  Copy(true, kDefault);
  std::vector<std::weak_ptr<void>> dead;
  for (int i = 0; i < 1000; ++i) {
    const AsyncCopy copy{.download = true, .host = {std::make_shared<int>(-1), {0, 8}}};
    dead.push_back(copy.host.storage);
    order_.Add(copy, kDefault, IsDead);
  }
  EXPECT_TRUE(HostReadRaces());
  EXPECT_TRUE(dead[900].expired());
}

TEST_F(StreamOrderTest, SaysWhenItForgetsButNeedsNoRoomForAdjacentRows) {
  const auto keeps_all = [&](int64_t stride) {
    order_.Clear();
    bool has_all = true;
    for (int64_t row = 0; row < 5000; ++row)
      has_all &= Copy(true, kDefault, {row * stride, row * stride + 8});
    return has_all;
  };
  EXPECT_TRUE(keeps_all(8));
  EXPECT_FALSE(keeps_all(16));
}

TEST_F(StreamOrderTest, OnlyEarlierCopiesAreInDoubt) {
  Copy(true, kDefault, {0, 8});
  order_.Doubt();
  Copy(true, kDefault, {8, 16});
  const auto is_doubtful = [&](Extent extent) {
    return order_.Conflict({host_.get(), extent}).value_or(RacingCopy{}).is_doubtful;
  };
  EXPECT_TRUE(is_doubtful({0, 8}));
  EXPECT_FALSE(is_doubtful({0, 16}));
}

}  // namespace
}  // namespace devguard

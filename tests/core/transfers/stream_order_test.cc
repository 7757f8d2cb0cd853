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

  void Copy(bool download, const Fence& stream) {
    order_.Add({.download = download, .host = {host_, {0, 8}}, .gpu = {gpu_, {0, 8}}}, stream);
  }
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

}  // namespace
}  // namespace devguard

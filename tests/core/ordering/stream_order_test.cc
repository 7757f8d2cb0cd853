#include "guard/ordering/stream_order.h"

#include <gmock/gmock.h>

namespace devguard {
namespace {

class StreamOrderTest : public testing::Test {
 protected:
  static constexpr Fence kDefault{Fence::kBlockingStream, 1, 10};
  static constexpr Fence kBlocking{Fence::kBlockingStream, 2, 10};
  static constexpr Fence kSide{Fence::kNonBlockingStream, 3, 10};
  static constexpr Fence kOtherGpu{Fence::kBlockingStream, 1, 20};
  static constexpr Fence kEvent{Fence::kEvent, 4};
  static constexpr AddressRange kBlock{1024, 2048};

  void Copy(bool download, const Fence& stream, const Region& region = {0, 8}) {
    order_.AddCopy({.download = download, .host = {host_, region}, .gpu = {gpu_, {0, 8}}}, stream,
                   IsDead);
  }
  static bool IsDead(void* storage) { return *static_cast<int*>(storage) < 0; }
  std::optional<Conflict> OnHost(const Region& region, bool writes = false) {
    return order_.FindCopy(host_.get(), region, writes);
  }
  bool HostReadRaces() { return OnHost({0, 8}).has_value(); }
  void Watch() {
    order_.StartWatching(
        [&](void* storage) { return storage == gpu_.get() ? kBlock : AddressRange{}; });
  }
  std::optional<Conflict> OnGpu(const Fence& stream, bool writes, AddressRange block = kBlock) {
    return order_.Touch(block, {{block.begin, block.end}, writes}, stream);
  }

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
  EXPECT_FALSE(OnHost({8, 16}, true));
  EXPECT_TRUE(OnHost({4, 16}, true));
}

TEST_F(StreamOrderTest, AnUploadFromBeforeTheWatchRacesUntilTheStreamWaits) {
  Copy(false, kDefault);
  Watch();
  EXPECT_TRUE(OnGpu(kSide, false));
  order_.Order(kDefault, kEvent);
  order_.Order(kEvent, kSide);
  EXPECT_FALSE(OnGpu(kSide, false));
}

TEST_F(StreamOrderTest, APartOfAFreedBlockKeepsItsReader) {
  Watch();
  order_.Allocate(kBlock, {.expression = 7}, kDefault, true);
  OnGpu(kSide, false);
  constexpr AddressRange kFront{1024, 1536};
  constexpr AddressRange kBack{1536, 2048};
  for (const AddressRange part : {kFront, kBack}) {
    order_.Allocate(part, {}, kDefault, true);
    const std::optional<Maker> freed = OnGpu(kDefault, true, part).value_or(Conflict{}).use.freed;
    EXPECT_EQ(freed.value_or(Maker{}).caller.expression, 7);
  }
}

TEST_F(StreamOrderTest, RecordingTheWrongStreamProtectsNothing) {
  Watch();
  for (const Fence& recorded : {kOtherGpu, kSide}) {
    order_.Clear();
    OnGpu(kSide, false);
    order_.Release(kBlock.begin, recorded);
    order_.Allocate(kBlock, {}, kDefault, true);
    EXPECT_EQ(OnGpu(kDefault, true).has_value(), recorded != kSide);
  }
}

TEST_F(StreamOrderTest, AKernelWritesOnlyABlockThatHoldsNothingYet) {
  Watch();
  order_.Allocate(kBlock, {}, kSide, true);
  for (const bool writes : {true, false}) {
    Use use;
    AddressRange storage;
    EXPECT_FALSE(order_.TouchAt(kBlock.begin + 8, use, kSide, storage));
    EXPECT_EQ(OnGpu(kDefault, false).has_value(), writes);
    order_.Clear();
  }
}

TEST_F(StreamOrderTest, AnEventCoversOnlyTheRowsBeforeIt) {
  Copy(true, kSide, {0, 8});
  order_.Order(kSide, kEvent);
  Copy(true, kSide, {8, 16});
  order_.Await(TransferEvent::kFence, kEvent);
  EXPECT_FALSE(OnHost({0, 8}));
  EXPECT_TRUE(OnHost({8, 16}));
}

TEST_F(StreamOrderTest, KeepsLiveStoragesAndLetsGoOfDeadOnes) {
  Copy(true, kDefault);
  std::vector<std::weak_ptr<void>> dead;
  for (int i = 0; i < 1000; ++i) {
    const AsyncCopy copy{.download = true, .host = {std::make_shared<int>(-1), {0, 8}}};
    dead.push_back(copy.host.storage);
    order_.AddCopy(copy, kDefault, IsDead);
  }
  EXPECT_TRUE(HostReadRaces());
  EXPECT_TRUE(dead[900].expired());
}

TEST_F(StreamOrderTest, ForgetsNoneOfManyRows) {
  for (int64_t row = 0; row < 20'000; ++row) Copy(true, kDefault, {row * 16, row * 16 + 8});
  EXPECT_TRUE(OnHost({0, 8}));
  EXPECT_FALSE(OnHost({8, 16}));
}

TEST_F(StreamOrderTest, OnlyEarlierCopiesAreInDoubt) {
  Copy(true, kDefault, {0, 8});
  order_.Doubt();
  Copy(true, kDefault, {8, 16});
  const auto is_doubtful = [&](const Region& region) {
    return OnHost(region).value_or(Conflict{}).is_doubtful;
  };
  EXPECT_TRUE(is_doubtful({0, 8}));
  EXPECT_FALSE(is_doubtful({0, 16}));
}

}  // namespace
}  // namespace devguard

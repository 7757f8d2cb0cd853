// Synthetic callbacks, built from CUPTI's own structs, so that this layer is tested with no GPU.
#include "cupti_hooks/driver_calls.h"

#include <cupti.h>
#include <gmock/gmock.h>
#include <sys/mman.h>

#include "cupti_hooks/subscription.h"

namespace devguard {
namespace {

std::vector<std::pair<TransferKind, int64_t>> events;
int gaps = 0;
std::vector<std::pair<Fence, Fence>> orderings;

constexpr DriverListener kListener = {
    {[](const TransferEvent& event) { events.emplace_back(event.kind, event.bytes); },
     [](Fence from, Fence to, bool /*replaces*/) { orderings.emplace_back(from, to); }},
    [](int64_t /*now_ns*/) {},
    [](uint32_t /*correlation*/) {},
    [] { ++gaps; }};

class DriverCalls : public testing::Test {
 protected:
  void SetUp() override { events.clear(); }

  static void Make(CUpti_CallbackId id, const void* params, CUresult result = CUDA_SUCCESS) {
    uint64_t scratch = 0;
    CUpti_CallbackData call{};
    call.functionParams = params;
    call.functionReturnValue = &result;
    call.correlationData = &scratch;
    for (const auto site : {CUPTI_API_ENTER, CUPTI_API_EXIT}) {
      call.callbackSite = site;
      OnDriverCall(id, call, kListener);
    }
  }
};

TEST_F(DriverCalls, CountsCopiesThatSucceedAndSyncs) {
  const cuMemcpyDtoHAsync_v2_params copy{.ByteCount = 4};
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2_ptsz, &copy);
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2, &copy, CUDA_ERROR_INVALID_VALUE);
  Make(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, nullptr);
  const cuStreamSynchronize_params sync{};
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize, &sync);
  EXPECT_THAT(events, testing::ElementsAre(std::pair(TransferKind::kDeviceToHost, 4),
                                           std::pair(TransferKind::kSync, 0)));
}

TEST_F(DriverCalls, TellsDeviceAddressesFromHostAddresses) {
  void* reserved = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const auto device = reinterpret_cast<CUdeviceptr>(reserved);
  const auto host = reinterpret_cast<CUdeviceptr>(&gaps);
  for (const cuMemcpyAsync_params copy :
       {cuMemcpyAsync_params{device, host, 1}, {host, device, 2}, {host, host, 3}}) {
    Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpyAsync, &copy);
  }
  munmap(reserved, 4096);
  EXPECT_THAT(events, testing::ElementsAre(std::pair(TransferKind::kHostToDevice, 1),
                                           std::pair(TransferKind::kDeviceToHost, 2)));
}

TEST_F(DriverCalls, ACapturedCopyIsAGapAndNotATransfer) {
  const CUDA_MEMCPY2D shape{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                            .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                            .WidthInBytes = 8,
                            .Height = 3};
  const cuMemcpy2DAsync_v2_params copy{&shape};
  const int gaps_before = gaps;
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2, nullptr);
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpy2DAsync_v2, &copy);
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamEndCapture, nullptr, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpy2DAsync_v2, &copy);
  EXPECT_EQ(gaps, gaps_before + 1);
  EXPECT_THAT(events, testing::ElementsAre(std::pair(TransferKind::kDeviceToDevice, 24)));
}

TEST_F(DriverCalls, AnEventFollowsItsStreamAndAWaitingStreamTheEvent) {
  auto* event = reinterpret_cast<CUevent>(&gaps);
  const cuEventRecordWithFlags_params record{event, CU_STREAM_LEGACY};
  const cuStreamWaitEvent_params wait{CU_STREAM_PER_THREAD, event};
  Make(CUPTI_DRIVER_TRACE_CBID_cuEventRecordWithFlags, &record);
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamWaitEvent, &wait);
  const auto fence = reinterpret_cast<Fence>(event);
  EXPECT_THAT(orderings, testing::ElementsAre(std::pair(0, fence), std::pair(fence, 2)));
}

TEST(Subscription, SaysSoWhenNoCuptiIsLoaded) {
  EXPECT_THAT(std::string(SubscribeToCupti(kListener).message()), testing::HasSubstr("no CUPTI"));
  EXPECT_FALSE(UnsubscribeFromCupti());
}

}  // namespace
}  // namespace devguard

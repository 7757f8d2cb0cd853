// Synthetic callbacks, built from CUPTI's own structs, so that this layer is tested with no GPU.
#include "cupti_hooks/driver_calls.h"

#include <cupti.h>
#include <gmock/gmock.h>
#include <sys/mman.h>

#include "cupti_hooks/driver_objects.h"
#include "cupti_hooks/subscription.h"

namespace devguard {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

struct Heard {
  std::vector<TransferEvent> events;
  std::vector<std::pair<Fence, Fence>> orders;
  std::vector<Fence> reached;
  std::vector<CaptureRefusal> refusals;
  int captured_copies = 0;
  int lost_orders = 0;
  std::string failure;
} heard;

constexpr DriverListener kListener = {
    {[](const TransferEvent& event) { heard.events.push_back(event); },
     [](const Fence& from, const Fence& to) { heard.orders.emplace_back(from, to); },
     [](const Fence& fence) { heard.reached.push_back(fence); }},
    [](int64_t /*now_ns*/) {},
    [](uint32_t /*correlation*/) {},
    [](const KernelLaunch& /*launch*/) {},
    [] {},
    [](bool /*leaves_gpu*/) { ++heard.captured_copies; },
    [] { ++heard.lost_orders; },
    [](const char* cause) { heard.failure = cause; },
    [] {},
    [](CaptureRefusal refusal) { heard.refusals.push_back(refusal); }};

auto Is(TransferKind kind, int64_t bytes, Memory memory = Memory::kDevice) {
  return testing::AllOf(testing::Field(&TransferEvent::kind, kind),
                        testing::Field(&TransferEvent::bytes, bytes),
                        testing::Field(&TransferEvent::memory, memory));
}

class DriverCalls : public testing::Test {
 protected:
  void SetUp() override {
    heard = {};
    DriverObjects::Get().Reset(/*complete=*/true);
  }
  void TearDown() override { munmap(reserved_, 4096); }

  static void Make(CUpti_CallbackId id, const void* params, CUresult result = CUDA_SUCCESS,
                   const DriverListener& listener = kListener) {
    uint64_t scratch = 0;
    CUpti_CallbackData call{};
    call.functionParams = params;
    call.functionReturnValue = &result;
    call.correlationData = &scratch;
    for (const auto site : {CUPTI_API_ENTER, CUPTI_API_EXIT}) {
      call.callbackSite = site;
      OnDriverCall(id, call, listener);
    }
  }

  // The driver reserves a GPU's addresses in the process, and the host cannot read them.
  void* reserved_ = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char buffer_[64] = {};
  CUdeviceptr device_ = reinterpret_cast<CUdeviceptr>(reserved_);
  CUdeviceptr host_ = reinterpret_cast<CUdeviceptr>(buffer_);
  CUstream stream_ = reinterpret_cast<CUstream>(buffer_ + 8);
  CUstream other_stream_ = reinterpret_cast<CUstream>(buffer_ + 16);
  CUevent event_ = reinterpret_cast<CUevent>(buffer_ + 24);
};

TEST_F(DriverCalls, TellsWhatACaptureHasRefused) {
  const cuStreamSynchronize_params sync{};
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize, &sync, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamQuery, &sync, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamQuery, &sync, CUDA_ERROR_NOT_READY);
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize, &sync, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  EXPECT_THAT(heard.refusals, testing::ElementsAre(CaptureRefusal::kWait, CaptureRefusal::kQuery));
}

TEST_F(DriverCalls, CountsCopiesThatSucceedAndSyncs) {
  const cuMemcpyDtoHAsync_v2_params copy{.ByteCount = 4};
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2_ptsz, &copy);
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2, &copy, CUDA_ERROR_INVALID_VALUE);
  const cuLaunchKernel_params launch{};
  Make(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, &launch);
  const cuStreamSynchronize_params sync{};
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize, &sync);
  EXPECT_THAT(heard.events, ElementsAre(Is(TransferKind::kDeviceToHost, 4, Memory::kPageable),
                                        Is(TransferKind::kSync, 0)));
}

TEST_F(DriverCalls, TellsDeviceAddressesFromHostAddresses) {
  for (const cuMemcpyAsync_params copy :
       {cuMemcpyAsync_params{device_, host_, 1}, {host_, device_, 2}, {host_, host_, 3}}) {
    Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpyAsync, &copy);
  }
  // A copy between host buffers moves nothing over the bus, but it waits for its stream.
  EXPECT_THAT(heard.events, ElementsAre(Is(TransferKind::kHostToDevice, 1, Memory::kPageable),
                                        Is(TransferKind::kDeviceToHost, 2, Memory::kPageable),
                                        Is(TransferKind::kSync, 0)));
}

TEST_F(DriverCalls, MemoryIsPinnedUntilItIsUnregisteredWhichIsAHiddenSync) {
  const cuMemHostRegister_v2_params pin{buffer_, sizeof buffer_};
  const cuMemcpyDtoHAsync_v2_params copy{buffer_ + 60, device_, 4};
  const cuMemHostUnregister_params unpin{buffer_};
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemHostRegister_v2, &pin);
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2, &copy);
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemHostUnregister, &unpin);
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2, &copy);
  ASSERT_THAT(heard.events, ElementsAre(Is(TransferKind::kDeviceToHost, 4, Memory::kPinned),
                                        Is(TransferKind::kSync, 0),
                                        Is(TransferKind::kDeviceToHost, 4, Memory::kPageable)));
  EXPECT_TRUE(heard.events[1].incidental);
}

TEST_F(DriverCalls, AMemsetWaitsForMemoryThatWasPinnedUnseen) {
  DriverObjects::Get().MarkIncomplete();
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemsetD8_v2, &device_);
  EXPECT_THAT(heard.events, IsEmpty());
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemsetD8_v2, &host_);
  EXPECT_THAT(heard.events, ElementsAre(Is(TransferKind::kSync, 0)));
}

TEST_F(DriverCalls, FreeingNullWaitsForNothing) {
  const cuMemFree_v2_params free{0};
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemFree_v2, &free);
  EXPECT_THAT(heard.events, IsEmpty());
}

TEST_F(DriverCalls, ABatchCountsEachOfItsCopies) {
  CUdeviceptr targets[] = {device_, host_, device_};
  CUdeviceptr sources[] = {host_, device_, device_};
  size_t sizes[] = {1, 2, 3};
  const cuMemcpyBatchAsync_v2_params batch{targets, sources, sizes, 3};
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpyBatchAsync_v2, &batch);
  EXPECT_THAT(heard.events, ElementsAre(Is(TransferKind::kHostToDevice, 1, Memory::kPageable),
                                        Is(TransferKind::kDeviceToHost, 2, Memory::kPageable),
                                        Is(TransferKind::kDeviceToDevice, 3)));
}

TEST_F(DriverCalls, APrefetchIsACopyOfManagedMemory) {
  const cuMemPrefetchAsync_v2_params prefetch{
      .devPtr = host_, .count = 32, .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE}};
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemPrefetchAsync_v2, &prefetch);
  EXPECT_THAT(heard.events, ElementsAre(Is(TransferKind::kHostToDevice, 32, Memory::kManaged)));
}

TEST_F(DriverCalls, ACaptureCoversTheStreamsThatJoinItAndNoOthers) {
  const CUDA_MEMCPY2D shape{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                            .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                            .WidthInBytes = 8,
                            .Height = 3};
  const cuMemcpy2DAsync_v2_params copy{&shape, other_stream_};
  const cuStreamBeginCapture_v2_params begin{stream_};
  const cuEventRecord_params record{event_, stream_};
  const cuStreamWaitEvent_params join{other_stream_, event_};
  const cuStreamEndCapture_params end{stream_};
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2, &begin);
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpy2DAsync_v2, &copy);
  Make(CUPTI_DRIVER_TRACE_CBID_cuEventRecord, &record);
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamWaitEvent, &join);
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpy2DAsync_v2, &copy);
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamEndCapture, &end, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  Make(CUPTI_DRIVER_TRACE_CBID_cuMemcpy2DAsync_v2, &copy);
  EXPECT_EQ(heard.captured_copies, 1);
  EXPECT_THAT(heard.events, ElementsAre(Is(TransferKind::kDeviceToDevice, 24),
                                        Is(TransferKind::kDeviceToDevice, 24)));
  EXPECT_THAT(heard.orders, IsEmpty());
}

TEST_F(DriverCalls, AnEventFollowsItsStreamAndAWaitingStreamTheEvent) {
  const cuStreamCreate_params create{&stream_, CU_STREAM_NON_BLOCKING};
  const cuEventRecordWithFlags_params record{event_, CU_STREAM_LEGACY};
  const cuStreamWaitEvent_params wait{stream_, event_};
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamCreate, &create);
  Make(CUPTI_DRIVER_TRACE_CBID_cuEventRecordWithFlags, &record);
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamWaitEvent, &wait);
  const Fence event{Fence::kEvent, reinterpret_cast<uintptr_t>(event_)};
  const Fence stream{Fence::kNonBlockingStream, reinterpret_cast<uintptr_t>(stream_)};
  EXPECT_THAT(
      heard.orders,
      ElementsAre(testing::Pair(testing::Field(&Fence::type, Fence::kBlockingStream), event),
                  testing::Pair(event, stream)));
}

TEST_F(DriverCalls, EachUseOfAnExternalEventLosesTheOrder) {
  const auto losses_in_using_it = [&] {
    heard = {};
    const cuEventRecord_params record{event_, stream_};
    const cuStreamWaitEvent_params wait{stream_, event_};
    Make(CUPTI_DRIVER_TRACE_CBID_cuEventRecord, &record);
    Make(CUPTI_DRIVER_TRACE_CBID_cuStreamWaitEvent, &wait);
    Make(CUPTI_DRIVER_TRACE_CBID_cuEventQuery, &event_);
    Make(CUPTI_DRIVER_TRACE_CBID_cuEventSynchronize, &event_);
    return heard.lost_orders;
  };
  const cuEventRecordWithFlags_params record{event_, stream_, CU_EVENT_RECORD_EXTERNAL};
  Make(CUPTI_DRIVER_TRACE_CBID_cuEventRecordWithFlags, &record);
  EXPECT_EQ(losses_in_using_it(), 4);

  event_ = reinterpret_cast<CUevent>(buffer_ + 32);
  EXPECT_EQ(losses_in_using_it(), 0);
  const cuStreamWaitEvent_params wait{stream_, event_, CU_EVENT_WAIT_EXTERNAL};
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamWaitEvent, &wait);
  EXPECT_EQ(losses_in_using_it(), 4);
}

TEST_F(DriverCalls, OnlyAQueryThatSucceedsProvesAnything) {
  const cuEventQuery_params query{event_};
  Make(CUPTI_DRIVER_TRACE_CBID_cuEventQuery, &query, CUDA_ERROR_NOT_READY);
  EXPECT_THAT(heard.reached, IsEmpty());
  Make(CUPTI_DRIVER_TRACE_CBID_cuEventQuery, &query);
  EXPECT_THAT(heard.reached, testing::SizeIs(1));
}

TEST_F(DriverCalls, NoExceptionReachesTheDriver) {
  DriverListener throwing = kListener;
  throwing.transfer = [](const TransferEvent& /*event*/) { throw std::runtime_error("full"); };
  const cuStreamSynchronize_params sync{};
  Make(CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize, &sync, CUDA_SUCCESS, throwing);
  EXPECT_EQ(heard.failure, "full");
}

TEST(Subscription, SaysSoWhenNoCuptiIsLoaded) {
  EXPECT_THAT(std::string(SubscribeToCupti(kListener, /*shared=*/false).message()),
              testing::HasSubstr("no CUPTI"));
}

}  // namespace
}  // namespace devguard

#include "bindings/guard/transfer_feed.h"

#include "bindings/cpython/frames.h"
#include "bindings/guard/access_feed.h"
#include "bindings/guard/host_pointers.h"
#include "cupti_hooks/driver_objects.h"
#include "guard/base/uncounted.h"
#include "guard/process/outputs.h"
#include "guard/process/record_transfer.h"
#include "guard/transfers/expected_copies.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

constinit ExpectedCopies expected_copies;
std::atomic<bool> graphs_copy = false;  // Between devices, so that a budget would count it.

[[gnu::hot]] void Record(const TransferEvent& event) {
  Runtime& runtime = Runtime::Get();
  if (!IsCounting(runtime)) {
    step_counter.OnWait(kNowhere);
    return runtime.stream_order().Clear();
  }
  try {
    Caller caller = CallerOfTransfer();
    if (caller.expression == kNowhere && event.bytes > 0)
      caller = {expected_copies.Take(event.kind, event.bytes), false, true};
    if (event.kind == TransferKind::kSync || event.kind == TransferKind::kDeviceToHost ||
        event.call == TransferEvent::kSynchronous)
      step_counter.OnWait(caller.expression);
    RecordTransfer(
        event, caller,
        open_blocks.load(std::memory_order_relaxed) > 0 ? CoveringBlocks() : ScopeBlocks{});
  } catch (const std::exception& failure) {
    runtime.Fail(Part::kTransfers, failure.what());
  }
}

void RecordOrder(const Fence& from, const Fence& to) {
  step_counter.OnWait(kNowhere);
  StreamOrder& order = Runtime::Get().stream_order();
  order.Order(from, to);
  if (order.is_watching()) NoteOrderForCollective(from, to);
}

void RecordReached(const Fence& fence) {
  // The program does not learn what devguard's own query finds, but the allocator acts on its own.
  if (Uncounted::Active() && !IsInAllocator()) return;
  step_counter.OnWait(kNowhere);
  Runtime::Get().stream_order().Await(TransferEvent::kFence, fence);
}

void RecordLaunch(uint32_t correlation) {
  if (Timeline* timeline = Runtime::Get().timeline())
    timeline->AddLaunch(correlation, CurrentCaller().expression);
}

void BeforeKernel(const KernelLaunch& launch) {
  CheckKernel(launch);
  MapHostArguments(launch);
}

void RecordCapturedCopy(bool leaves_gpu) {
  if (leaves_gpu) graphs_copy = true;
  ForgetThisThreadsCopy();
  Runtime& runtime = Runtime::Get();
  if (runtime.simulated())
    return runtime.NoteGap(Part::kTransfers,
                           "the simulator does not count copies inside CUDA graphs");
  if (runtime.timeline() == nullptr)
    runtime.NoteGap(Part::kTransfers, "copies inside CUDA graphs are only counted with a timeline");
}

void RecordChangeOfSource() {
  constexpr absl::string_view kReason =
      "a thread's call may have gone uncounted while devguard took or gave up CUPTI";
  Runtime& runtime = Runtime::Get();
  if (!IsCounting(runtime)) return;
  try {
    DoubtOrder();
    runtime.NoteGap(Part::kTransfers, kReason);
    // A loader's thread must not fail the very budget whose start has changed the source.
    if (open_blocks > 0 && !CoveringBlocks().empty())
      runtime.outages().Interrupt(Part::kTransfers, kReason);
  } catch (const std::exception& failure) {
    runtime.Fail(Part::kTransfers, failure.what());
  }
}

}  // namespace

void DoubtOrder() {
  step_counter.OnWait(kNowhere);
  Runtime::Get().stream_order().Doubt();
}

const DriverListener& CudaListener() {
  static constexpr DriverListener kListener = {
      {Record, RecordOrder, RecordReached},
      RecordSyncEnd,
      RecordLaunch,
      BeforeKernel,
      [] {
        UnmapHostArguments();
        AfterKernel();
      },
      RecordCapturedCopy,
      DoubtOrder,
      [](const char* cause) { Runtime::Get().Fail(Part::kTransfers, cause); },
      RecordChangeOfSource,
      NoteCaptureRefusal};
  return kListener;
}

const DriverListener& ListenerBetweenSources() {
  static constexpr DriverListener kListener = {
      {[](const TransferEvent& /*event*/) { RecordChangeOfSource(); }, RecordOrder, RecordReached},
      [](int64_t /*now_ns*/) {},
      [](uint32_t /*correlation*/) {},
      [](const KernelLaunch& /*launch*/) {},
      [] {},
      RecordCapturedCopy,
      DoubtOrder,
      [](const char* cause) { Runtime::Get().Fail(Part::kTransfers, cause); },
      RecordChangeOfSource,
      NoteCaptureRefusal};
  return kListener;
}

void NoteGraphReplay() {
  if (!graphs_copy.load(std::memory_order_relaxed) || open_blocks == 0) return;
  for (const auto& block : CoveringBlocks()) block->has_replayed_copies = true;
}

void ExpectCopy(bool upload, int64_t bytes) {
  expected_copies.Add(upload ? TransferKind::kHostToDevice : TransferKind::kDeviceToHost, bytes,
                      CurrentCallerWithGil().expression);
}

const SimulatorSink& SinkForSimulator() {
  static constexpr SimulatorSink kSink = {
      {[](const TransferEvent& event) {
         if (DriverObjects::Get().IsCaptured(event.fence.handle))
           return RecordCapturedCopy(event.kind != TransferKind::kDeviceToDevice);
         if (IsCounting(Runtime::Get())) OpenTimeline();
         Record(event);
       },
       [](const Fence& from, const Fence& to) {
         if (!DriverObjects::Get().SpreadCapture(from, to)) RecordOrder(from, to);
       },
       RecordReached},
      [](uintptr_t address, int64_t bytes, const Fence& stream) {
        NoteAllocation(address, bytes, {static_cast<int>(stream.device) - 1, stream.handle}, true);
      },
      [](uintptr_t address, const Fence& stream) {
        Runtime::Get().stream_order().Release(static_cast<int64_t>(address), stream);
      },
      [](const Fence& stream, bool begins) {
        DriverObjects& objects = DriverObjects::Get();
        begins ? objects.BeginCapture(stream.handle) : objects.EndCapture(stream.handle);
      },
      NoteCaptureRefusal,
      MakeRoom,
      &simulated_address_of};
  return kSink;
}

}  // namespace devguard

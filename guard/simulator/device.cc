#include "guard/simulator/device.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <limits>

#include "guard/compat/torch_versions.h"
#include "guard/simulator/captures.h"
#include "guard/simulator/ddp_timer.h"
#include "guard/simulator/generator.h"
#include "guard/simulator/memory.h"
#include "guard/simulator/ordinals.h"
#include "guard/simulator/streams.h"

namespace devguard::simulator {
namespace {

Fence EventFence(void* event) { return {Fence::kEvent, reinterpret_cast<uintptr_t>(event)}; }

void Await(const Fence& fence, TransferEvent::Awaits what = TransferEvent::kFence) {
  event_sink.transfer({.kind = TransferKind::kSync, .fence = fence, .awaits = what});
}

void AwaitDevice(c10::DeviceIndex index) {
  CheckDeviceWait();
  Await(FenceOf(MakeStream({c10::kCUDA, index}, 0)), TransferEvent::kDevice);
}

void AwaitStream(const c10::Stream& stream) {
  CheckStreamCall(stream, CaptureRefusal::kWait);
  Await(FenceOf(stream));
}

class DeviceGuardImpl final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {c10::kCUDA, current_index}; }
  void setDevice(c10::Device device) const override { current_index = Resolve(device).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  // torch 2.6 lets neither this nor exchangeStream throw, so they cannot check the device.
  c10::Stream getStream(c10::Device device) const noexcept override {
    const c10::DeviceIndex index = device.has_index() ? device.index() : current_index;
    return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, index}, CurrentStreamId(index));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return MakeStream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    // As in torch, each GPU has a pool, so the 33rd stream is the first again.
    constexpr c10::StreamId kPool = 32;
    static std::array<std::atomic<c10::StreamId>, std::numeric_limits<c10::DeviceIndex>::max()>
        taken;
    const c10::DeviceIndex gpu = Resolve(device).index();
    return MakeStream(device, 1 + gpu * kPool + taken[gpu]++ % kPool);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(),
                       std::exchange(CurrentStreamId(stream.device_index()), stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    CheckStreamCall(stream, CaptureRefusal::kQuery);
    event_sink.reached(FenceOf(stream));
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override { AwaitStream(stream); }
  void synchronizeDevice(c10::DeviceIndex index) const override { AwaitDevice(index); }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    RecordStream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new int;
    FollowRecord(stream, *event);
    event_sink.order(FenceOf(stream), EventFence(*event));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<int*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    FollowWait(event, stream);
    event_sink.order(EventFence(event), FenceOf(stream));
  }
  bool queryEvent(void* event) const override {
    CheckEventCall(event, CaptureRefusal::kQuery);
    event_sink.reached(EventFence(event));
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event == nullptr) return;
    CheckEventCall(event, CaptureRefusal::kWait);
    Await(EventFence(event));
  }
  // A time measured on the host would be mistaken for GPU time.
  double elapsedTime(void* /*start*/, void* /*end*/, c10::DeviceIndex /*index*/) const override {
    return std::numeric_limits<double>::quiet_NaN();
  }
};

// Inherits "no cuDNN", which steers torch to operators that the CPU has too.
struct Hooks final : compat::AvailableCudaHooks {
  void init() const override {}
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return used; }
  int getNumGPUs() const override { return device_count; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex current_device() const override { return current_index; }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }
  void deviceSynchronize(c10::DeviceIndex index) const override { AwaitDevice(index); }
  std::string showConfig() const override { return "  - CUDA simulated by devguard\n"; }

  bool isPinnedPtr(const void* data) const override { return IsPinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return PinnedAllocator(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return DeviceAllocator(); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return DefaultGenerator(Resolve({c10::kCUDA, index}));
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return NewGenerator({c10::kCUDA, index});
  }
};
static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));

}  // namespace

void InstallDevices(int count, const SimulatorSink& sink) {
  SetDeviceCount(count);
  event_sink = sink;
  *sink.address_of = [](void* storage) {
    return AddressOf(*static_cast<c10::StorageImpl*>(storage));
  };
  for (c10::DeviceIndex index = 0; index < device_count; ++index)
    SetDefaultGenerator(NewGenerator({c10::kCUDA, index}));
  ReplaceDdpTimer();
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)] = new DeviceGuardImpl;
  c10::SetAllocator(c10::kCUDA, DeviceAllocator(), std::numeric_limits<uint8_t>::max());
  // torch creates its hooks once, perhaps before this library was loaded, and has no setter.
  // The hooks object has no fields, so ours can be constructed over it.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

void EmitCopy(c10::Device device, TransferKind kind, int64_t bytes, const void* host,
              Memory memory) {
  const bool crosses = kind == TransferKind::kHostToDevice || kind == TransferKind::kDeviceToHost;
  event_sink.transfer(
      {kind, bytes, CurrentFence(device), crosses ? memory : Memory::kDevice, host});
}

void EmitSync(c10::Device device) { AwaitStream(CurrentStream(device)); }

void EmitOrder(c10::Device from, c10::Device to) {
  event_sink.order(CurrentFence(from), CurrentFence(to));
}

}  // namespace devguard::simulator

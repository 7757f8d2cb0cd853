#include "bindings/guard/access_feed.h"

#include <dlfcn.h>

#include "bindings/cpython/frames.h"
#include "bindings/guard/race_queue.h"
#include "bindings/guard/tensors.h"
#include "cupti_hooks/driver_objects.h"
#include "guard/base/threads.h"
#include "guard/driver/driver.h"
#include "guard/driver/kernel_names.h"

namespace devguard {
namespace {

struct PlacedUse {
  AddressRange storage;
  Use use;
};

// An asynchronous collective records an event on the current stream, and has a stream of its own
// wait for that. Only then is it known where its accesses belong.
struct Collective {
  std::vector<PlacedUse> uses;
  Fence current;
  std::optional<Fence> event;
};

struct Running {
  bool has_operator = false;
  bool writes_allocations = false;
  bool is_in_allocator = false;
  Work work;
  // Kept while an operator runs, because looking up the fence asks the driver.
  TorchStream stream;
  Fence fence;
  Collective* collective = nullptr;
  std::optional<Fence> stray_stream;  // Of a kernel that has been made to wait for another.
};
constinit thread_local Running running;

unsigned observing = 0;

template <typename Task>
void Feeding(const Task& task) noexcept {
  Runtime& runtime = Runtime::Get();
  if (!runtime.Works(Part::kSilentFaults)) return;
  try {
    task(runtime.stream_order());
  } catch (const std::exception& failure) {
    runtime.Fail(Part::kSilentFaults, failure.what());
  }
}

Fence FenceWhileRunning(TorchStream stream, Running& now) {
  if (!now.has_operator) return FenceOfStream(stream);
  if (std::exchange(now.stream, stream) != stream) now.fence = FenceOfStream(stream);
  return now.fence;
}

// Such work only goes into a graph, whose replays are not checked for races.
bool IsBeingCaptured(const Fence& stream) { return DriverObjects::Get().IsCaptured(stream.handle); }

// From here on the missing wait counts as made, so that it gives one finding and not many. There
// are two exceptions. Each freed tensor needs a cure of its own. And another thread may have
// announced an access that it has not launched yet, which the wait has then missed.
[[gnu::cold]] Race::Outcome Settle(const Race& race, StreamOrder& order) {
  const Fence mark = MarkStream(race.earlier.stream);
  const Race::Outcome outcome = RespondToRace(race);
  const Work& earlier = race.earlier.use.work;
  const bool is_one_thread = earlier.thread == race.later.work.thread || earlier.in_backward ||
                             race.later.work.in_backward;
  if (is_one_thread && !race.earlier.use.freed) {
    order.Order(mark, race.stream.value_or(Fence{}));
  } else {
    order.Forget(race.storage, race.earlier.use);
  }
  return outcome;
}

[[gnu::hot]] void CheckGpuAccess(const PlacedUse& placed, const Fence& stream, StreamOrder& order) {
  while (const std::optional<Conflict> earlier = order.Touch(placed.storage, placed.use, stream))
    Settle({*earlier, placed.use, stream, placed.storage}, order);
}

Region RegionOf(const TensorAccess& tensor, int64_t storage_begin) {
  const int64_t begin = storage_begin + tensor.offset_bytes;
  Region region = tensor.dense_bytes > 0
                      ? Region(begin, begin + tensor.dense_bytes)
                      : Region(begin, tensor.element_bytes, {tensor.sizes, tensor.dims},
                               {tensor.strides, tensor.dims});
  return tensor.is_partial ? region.Partly() : region;
}

AddressRange RangeOf(void* storage, uintptr_t address, int64_t bytes) {
  const auto begin = static_cast<int64_t>(
      simulated_address_of != nullptr ? simulated_address_of(storage) : address);
  return begin == 0 ? AddressRange{} : AddressRange{begin, begin + bytes};
}

void CheckOperands(const OperatorAccesses& op, Work work, Running& now, StreamOrder& order) {
  const unsigned pending = order.pending();
  TorchStream known;
  std::optional<Fence> stream;
  for (const TensorAccess& tensor : absl::MakeSpan(op.operands, op.count)) {
    if ((pending & (tensor.is_on_gpu ? StreamOrder::kGpuMemory
                                     : StreamOrder::kUpload | StreamOrder::kDownload)) == 0)
      continue;
    if (std::exchange(known, tensor.stream) != tensor.stream)
      stream = known.gpu >= 0 ? std::optional(FenceWhileRunning(known, now)) : std::nullopt;
    if (stream && IsBeingCaptured(*stream)) continue;
    work.gpu = static_cast<int8_t>(known.gpu);
    if (!tensor.is_on_gpu) {
      CheckHostAccess(tensor.storage, {RegionOf(tensor, 0), tensor.writes, work}, stream);
      continue;
    }
    const AddressRange storage = LocateOperand(tensor);
    PlacedUse placed{storage, {RegionOf(tensor, storage.begin), tensor.writes, work}};
    // A storage may have been shrunk under its tensors.
    if (!stream || placed.use.region.end() > storage.end) continue;
    if (op.kind != OperatorAccesses::kAsyncCollective) {
      CheckGpuAccess(placed, *stream, order);
      continue;
    }
    if (now.collective == nullptr) now.collective = new Collective{.current = *stream};
    now.collective->uses.push_back(std::move(placed));
  }
}

[[gnu::hot]] void BeginOperator(const OperatorAccesses& op) {
  Running& now = running;
  now.has_operator |= !op.is_nested;
  if (Uncounted::Active()) return;
  observed_operators.store(observed_operators.load(std::memory_order_relaxed) + 1,
                           std::memory_order_relaxed);
  Feeding([&](StreamOrder& order) {
    constexpr Work::Kind kKinds[] = {Work::kOperator, Work::kAsyncCopy, Work::kCollective,
                                     Work::kCollective};
    // No Python has run since the outer operator began, which spares a walk up the stack.
    const bool has_caller = op.is_nested && now.has_operator;
    Work work =
        WorkOfCaller(op.name, kKinds[op.kind], has_caller ? now.work.caller : CurrentCaller());
    work.in_backward = op.in_backward;
    if (!op.is_nested) {
      now.work = work;
      now.writes_allocations = work.kind != Work::kCollective;
    }
    CheckOperands(op, work, now, order);
    if (const GraphListener* graphs = graph_listener) graphs->on_operator(op, work);
  });
}

[[gnu::hot]] void EndOperator() {
  Running& now = running;
  now.has_operator = now.writes_allocations = false;
  now.stream = {};
  delete std::exchange(now.collective, nullptr);
}

// c10::cuda::CUDAStream::stream(), which a CPU build of torch lacks.
auto FindHandleGetter() {
  void* library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* getter =
      library != nullptr ? dlsym(library, "_ZNK3c104cuda10CUDAStream6streamEv") : nullptr;
  if (getter == nullptr) throw std::runtime_error("this torch does not give its streams' handles");
  return reinterpret_cast<decltype(AccessSink::handle_of)>(getter);
}

const AccessSink& Sink() {
  static const AccessSink sink = {
      BeginOperator,  EndOperator, [](bool is_inside) { running.is_in_allocator = is_inside; },
      NoteAllocation, MakeRoom,    Runtime::Get().simulated() ? nullptr : FindHandleGetter()};
  return sink;
}

}  // namespace

[[gnu::hot]] TorchStream CurrentStream(int gpu) { return torch.api.current_stream(gpu, &Sink()); }

void ObserveAccesses(Observing reason, bool on) {
  const auto bit = static_cast<unsigned>(reason);
  if (((observing & bit) != 0) == on) return;
  const AccessSink* sink = &Sink();
  observing ^= bit;
  const auto sink_for = [sink](auto... reasons) {
    return (observing & (static_cast<unsigned>(reasons) | ...)) != 0 ? sink : nullptr;
  };
  using enum Observing;
  ErrorText error;
  // The simulator reports its allocations itself.
  if ((!Runtime::Get().simulated() &&
       !torch.api.observe_allocations(sink_for(kForGpuMemory, kForCapture, kForKeptMemory),
                                      &error)) ||
      !torch.api.observe_operators(
          sink_for(kForGpuMemory, kForCopies, kForCapture, kForSharedPools), &error))
    throw std::runtime_error(error.text);
}

[[gnu::hot]] Fence FenceOfStream(TorchStream stream) {
  if (Runtime::Get().simulated()) {
    return {stream.handle == 0 ? Fence::kBlockingStream : Fence::kNonBlockingStream, stream.handle,
            static_cast<uintptr_t>(stream.gpu) + 1};
  }
  return DriverObjects::Get().StreamFence(stream.handle,
                                          reinterpret_cast<uintptr_t>(ContextFor(stream.gpu)));
}

[[gnu::hot]] Work WorkOfCaller(const char* name, Work::Kind kind, const Caller& caller, int gpu) {
  return {.caller = caller,
          .kind = kind,
          .gpu = static_cast<int8_t>(gpu),
          .thread = ThisThreadsId(),
          .name = name,
          .time_ns = Runtime::Get().timeline() != nullptr ? NowNs() : 0};
}

AddressRange LocateStorage(void* storage) {
  const GpuStorage place = torch.api.describe_storage(storage);
  return place.bytes > 0 ? RangeOf(storage, place.address, place.bytes) : AddressRange{};
}

AddressRange LocateOperand(const TensorAccess& tensor) {
  return RangeOf(tensor.storage, tensor.storage_address, tensor.storage_bytes);
}

void NoteCaptureRefusal(CaptureRefusal refusal) {
  if (const GraphListener* graphs = graph_listener)
    Feeding([&](StreamOrder& /*order*/) { graphs->on_refusal(refusal); });
}

bool MakeRoom() {
  const GraphListener* graphs = graph_listener;
  return graphs != nullptr && graphs->make_room();
}

void CheckHostAccess(void* storage, const Use& use, std::optional<Fence> stream) {
  StreamOrder& order = Runtime::Get().stream_order();
  while (const auto copy = order.FindCopy(storage, use.region, use.writes, stream)) {
    // It stays, so that a strict block later on does not vouch for the buffer either.
    if (copy->is_doubtful) return static_cast<void>(RespondToRace({*copy, use, stream}));
    const Fence mark = MarkStream(copy->stream);
    if (RespondToRace({*copy, use, stream}) != Race::kWaited) return order.ForgetCopies(storage);
    order.Await(TransferEvent::kFence, mark);
  }
}

void NoteOrderForCollective(const Fence& from, const Fence& to) {
  Collective* collective = running.collective;
  if (collective == nullptr) return;
  if (from == collective->current) collective->event = to;
  if (from != collective->event) return;
  const std::unique_ptr<Collective> placed(std::exchange(running.collective, nullptr));
  Feeding([&](StreamOrder& order) {
    for (const PlacedUse& use : placed->uses) CheckGpuAccess(use, to, order);
  });
}

[[gnu::hot]] void NoteAllocation(uintptr_t address, int64_t bytes, TorchStream home,
                                 bool is_native) {
  Feeding([&](StreamOrder& order) {
    const auto begin = static_cast<int64_t>(address);
    const AddressRange range{begin, begin + bytes};
    if (const GraphListener* graphs = graph_listener) graphs->on_allocation(range, home);
    if (!order.is_watching()) return;
    Running& now = running;
    now.work.gpu = static_cast<int8_t>(home.gpu);
    const Fence stream = FenceWhileRunning(home, now);
    const bool is_captured = IsBeingCaptured(stream);
    order.Allocate(range, now.writes_allocations ? now.work.caller : CurrentCaller(), stream,
                   is_native && !is_captured);
    // It is the operator's result or its workspace, and no kernel has been launched on it yet.
    if (now.writes_allocations && !is_captured && !Uncounted::Active())
      CheckGpuAccess({range, {{range.begin, range.end}, true, now.work}}, stream, order);
  });
}

bool IsInAllocator() { return running.is_in_allocator; }

void CheckKernel(const KernelLaunch& launch) {
  Feeding([&](StreamOrder& order) {
    if (running.has_operator || Uncounted::Active()) return;
    if (const GraphListener* graphs = graph_listener) graphs->on_kernel(launch);
    if (!order.is_watching() || IsBeingCaptured(launch.stream)) return;
    const TorchStream current = CurrentStream();
    Use use{.work = WorkOfCaller(NameKernel(launch.symbol), Work::kKernel, CurrentCaller(),
                                 current.gpu)};
    use.work.in_backward = torch.api.in_backward();
    ForEachKernelArgument(launch.kernel, launch.arguments, launch.extra, [&](uintptr_t word) {
      AddressRange storage;
      while (const auto earlier =
                 order.TouchAt(static_cast<int64_t>(word), use, launch.stream, storage)) {
        const bool strays = launch.stream.type == Fence::kBlockingStream &&
                            FenceOfStream(current) == earlier->stream;
        if (Settle({*earlier, use, launch.stream, storage, strays}, order) == Race::kWaited &&
            strays)
          running.stray_stream = launch.stream;
      }
    });
  });
}

// What it writes is unknown, and its caller goes on to use that on the current stream.
void AfterKernel() {
  const std::optional<Fence> stream = std::exchange(running.stray_stream, std::nullopt);
  if (!stream) return;
  Feeding([&](StreamOrder& order) {
    const Fence mark = MarkStream(*stream);
    if (AwaitInTime(*stream)) order.Order(mark, FenceOfStream(CurrentStream()));
  });
}

}  // namespace devguard

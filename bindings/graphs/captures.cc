#include "bindings/graphs/captures.h"

#include "absl/container/btree_map.h"
#include "bindings/cpython/frames.h"
#include "bindings/guard/origin_lookup.h"
#include "cupti_hooks/driver_objects.h"
#include "guard/base/threads.h"
#include "guard/driver/driver.h"
#include "guard/driver/kernel_names.h"
#include "guard/process/runtime.h"

namespace devguard {
namespace {

constexpr int64_t kLargestHostValue = 256;  // In bytes.

Capture* FindCapture(absl::FunctionRef<bool(const Capture&)> is_wanted) {
  const auto found = std::ranges::find_if(OpenCaptures(), is_wanted);
  return found == OpenCaptures().end() ? nullptr : &*found;
}

Capture* CaptureOfThisThread() {
  return FindCapture([](const Capture& capture) { return capture.thread == ThisThreadsId(); });
}

// The body of a conditional node is captured on a stream of its own.
Capture* CaptureFrom(uintptr_t origin) {
  if (origin == 0) return nullptr;
  Capture* capture = FindCapture([&](const Capture& other) { return other.stream == origin; });
  return capture != nullptr ? capture : CaptureOfThisThread();
}

// Also inside a library, where the user's line is the same for all calls.
SiteId InnermostLine() {
  const SiteTable& sites = Runtime::Get().sites();
  const Expression& expression = sites.expression(CallerOfTransfer().expression);
  return expression.library != kNowhere ? sites.expression(expression.library).site
                                        : expression.site;
}

void NoteSilentFault(Capture& capture, CaptureFault::Kind kind, Work work) {
  work.caller = CallerOfTransfer();
  const auto is_same = [&](const CaptureFault& other) {
    return other.kind == kind && other.work.caller.expression == work.caller.expression;
  };
  if (std::ranges::none_of(capture.silent_faults, is_same))
    capture.silent_faults.push_back({kind, {}, work, capture.thread != ThisThreadsId()});
}

void AddGpuInput(Capture& capture, void* storage, AddressRange range, ExpressionId use,
                 bool writes) {
  if (capture.block_addresses.contains(range.begin)) return;
  GraphTable& table = GraphTable::Get();
  int position = capture.graph.PositionOf(storage);
  if (position < 0) {
    if (!torch.api.owns_memory(storage)) return;
    position = static_cast<int>(capture.graph.inputs.size());
    GraphInput& input = table.Watch(
        capture.graph, {.storage = storage, .use = use, .bytes = range.end - range.begin});
    if (const PoolBlock* block = table.pools.BlockAt(range.begin)) input.block = *block;
  }
  GraphInput& input = capture.graph.inputs[position];
  input.writes |= writes;
  if (writes && input.block) table.pools.Exempt(range.begin);
}

// Null if it is too large to compare, or cannot change.
GraphInput* AddHostValue(Capture& capture, const TensorAccess& tensor, ExpressionId use) {
  if (tensor.is_number || tensor.writes || tensor.dense_bytes == 0 ||
      tensor.dense_bytes > kLargestHostValue)
    return nullptr;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto* data = reinterpret_cast<const char*>(tensor.storage_address + tensor.offset_bytes);
  return &GraphTable::Get().Watch(capture.graph, {.storage = tensor.storage,
                                                  .kind = GraphInput::kUnrelated,
                                                  .use = use,
                                                  .offset = tensor.offset_bytes,
                                                  .value = std::string(data, tensor.dense_bytes)});
}

void AddHostOperand(Capture& capture, const TensorAccess& tensor, bool is_copied,
                    ExpressionId use) {
  if (!is_copied) {
    GraphInput* input = AddHostValue(capture, tensor, use);
    if (input != nullptr && input->kind >= GraphInput::kHostValue)
      input->kind = GraphInput::kHostValue, input->is_operand = true;
  } else if (torch.api.owns_memory(tensor.storage)) {
    GraphInput& input =
        GraphTable::Get().Watch(capture.graph, {.storage = tensor.storage, .use = use});
    input.kind = GraphInput::kHostMemory;
    input.bytes = tensor.storage_bytes;
    input.writes |= tensor.writes;
  }
}

// Programs also read CPU tensors to choose sizes or to log. Only a read on a kernel's own line is
// taken to have gone into the kernel.
void SettleHostReads(Capture& capture) {
  if (capture.host_reads.empty() || capture.thread != ThisThreadsId()) return;
  const SiteId line = InnermostLine();
  for (const auto& [position, read_on] : std::exchange(capture.host_reads, {})) {
    GraphInput& input = capture.graph.inputs[position];
    if (read_on == line && input.kind == GraphInput::kUnrelated)
      input.kind = GraphInput::kHostValue;
  }
}

void OnHostOperator(absl::Span<const TensorAccess> operands, bool draws, const Work& work) {
  Capture* capture = CaptureOfThisThread();
  if (capture == nullptr) return;
  if (draws) return NoteSilentFault(*capture, CaptureFault::kHostDraw, work);
  for (const TensorAccess& tensor : operands) {
    if (AddHostValue(*capture, tensor, work.caller.expression) != nullptr)
      capture->host_reads.emplace_back(capture->graph.PositionOf(tensor.storage), InnermostLine());
  }
}

// Other threads may have work of their own, but not on the tensors that the capture has made.
void OnOutsideOperator(absl::Span<const TensorAccess> operands, const Work& work) {
  const auto is_concerned = [&](const Capture& capture) {
    return capture.thread == ThisThreadsId() ||
           std::ranges::any_of(operands, [&](const TensorAccess& tensor) {
             return tensor.is_on_gpu &&
                    capture.block_addresses.contains(LocateOperand(tensor).begin);
           });
  };
  if (Capture* capture = FindCapture(is_concerned))
    NoteSilentFault(*capture, CaptureFault::kLeftOut, work);
}

bool CallsBlas(std::string_view name) {
  return name.ends_with("mm") || name.ends_with("mv") || name == "_addmm_activation";
}

}  // namespace

void CaptureOperator(const OperatorAccesses& op, const Work& work) {
  if (!DriverObjects::Get().IsAnyCaptured() || op.count == 0) return;
  const auto operands = absl::MakeSpan(op.operands, op.count);
  const auto* on_gpu = std::ranges::find_if(operands, &TensorAccess::is_on_gpu);
  const uintptr_t stream = on_gpu != operands.end() ? on_gpu->stream.handle : 0;
  const uintptr_t origin = DriverObjects::Get().CaptureOf(stream);
  const std::lock_guard lock(GraphTable::Get().mutex);
  if (on_gpu == operands.end()) return OnHostOperator(operands, op.draws, work);
  if (origin == 0) return op.is_nested ? void() : OnOutsideOperator(operands, work);
  Capture* capture = CaptureFrom(origin);
  if (capture == nullptr) return;
  SettleHostReads(*capture);
  if (stream != capture->stream) capture->side_work[stream] = work;
  if (CallsBlas(op.name)) capture->graph.blas_streams.try_emplace(stream, work.caller.expression);
  for (const TensorAccess& tensor : operands) {
    if (tensor.is_on_gpu) {
      AddGpuInput(*capture, tensor.storage, LocateOperand(tensor), work.caller.expression,
                  tensor.writes);
    } else {
      AddHostOperand(*capture, tensor, op.kind == OperatorAccesses::kAsyncCopy,
                     work.caller.expression);
    }
  }
}

void CaptureAllocation(AddressRange range, TorchStream stream) {
  const uintptr_t origin = DriverObjects::Get().CaptureOf(stream.handle);
  if (origin == 0) return;
  const ExpressionId made = CurrentCaller().expression;
  const std::lock_guard lock(GraphTable::Get().mutex);
  if (Capture* capture = CaptureFrom(origin)) {
    capture->blocks.push_back({range, made});
    capture->block_addresses.insert(range.begin);
  }
}

void CaptureKernel(const KernelLaunch& launch) {
  if (!DriverObjects::Get().IsAnyCaptured()) return;
  const uintptr_t origin = DriverObjects::Get().CaptureOf(launch.stream.handle);
  const Work work =
      WorkOfCaller(origin == 0 ? NameKernel(launch.symbol) : "", Work::kKernel, CurrentCaller());
  absl::InlinedVector<int64_t, 16> words;
  if (origin != 0) {
    ForEachKernelArgument(launch.kernel, launch.arguments, launch.extra,
                          [&](uintptr_t word) { words.push_back(static_cast<int64_t>(word)); });
  }
  const std::lock_guard lock(GraphTable::Get().mutex);
  Capture* capture = origin != 0 ? CaptureFrom(origin) : CaptureOfThisThread();
  if (capture == nullptr) return;
  if (origin == 0) return NoteSilentFault(*capture, CaptureFault::kLeftOut, work);
  for (const int64_t word : words) capture->kernel_words.try_emplace(word, work.caller.expression);
}

void NoteCaptureFailure(CaptureFault fault) {
  fault.work.caller = CallerOfTransfer();
  const std::lock_guard lock(GraphTable::Get().mutex);
  Capture* own = CaptureOfThisThread();
  for (Capture& capture : OpenCaptures()) {
    if (capture.failure || (own != nullptr && own != &capture)) continue;
    fault.is_other_thread = own == nullptr && !torch.api.in_backward();
    capture.failure = fault;
  }
}

void CompleteGraph(Capture& capture, PoolId pool) {
  GraphTable& table = GraphTable::Get();
  Graph& graph = capture.graph;
  {
    const std::lock_guard lock(table.mutex);
    if (!capture.kernel_words.empty()) {
      const absl::btree_map<int64_t, ExpressionId> words(capture.kernel_words.begin(),
                                                         capture.kernel_words.end());
      origins->ForEach([&](void* storage, ExpressionId /*made*/) {
        const AddressRange range = LocateStorage(storage);
        const auto word = words.lower_bound(range.begin);
        if (word != words.end() && word->first < range.end)
          AddGpuInput(capture, storage, range, word->second, false);
      });
    }
    // Newer releases of torch give the graph the pinned memory that was allocated in its capture.
    for (GraphInput& input : graph.inputs) {
      if (input.kind == GraphInput::kHostMemory &&
          capture.new_host_storages.contains(input.storage))
        input.kind = GraphInput::kUnrelated;
    }
    graph.pool = pool;
    table.pools.Add(graph.id, pool, capture.blocks);
  }
  capture.owners.AddSlotsTo(graph);
  graph.is_complete = true;
}

}  // namespace devguard

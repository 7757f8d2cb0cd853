// mixed-devices and missing-device: a move that would have copied in the fixed program still does.
// Before the first repair that cannot be known, so this notes which memory has come to be shared.
// See bindings/repair/stand_ins.h and guarded_writes.h. Needs the GIL.
#include "bindings/rules/host_snapshots.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/repair/meant_devices.h"
#include "bindings/repair/operators.h"
#include "bindings/repair/references.h"
#include "bindings/repair/stand_ins.h"

namespace devguard {
namespace {

bool IsCalledByTorch() {
  const Frame caller = Frame::Innermost();
  return caller.address() != nullptr && caller.kind() == CodeKind::kFramework;
}

// A call of torch.ops passes through one frame of torch's. A dispatch mode only forwards another
// call, whose device object it has replaced.
bool IsOutsideCallOfOps(const Call& call) {
  if (call.hook().access != Hook::kUnknown) return false;
  const Stack stack = Stack::Capture();
  return stack.frames.size() > 1 && stack.frames[1].kind() != CodeKind::kFramework &&
         absl::c_none_of(stack.frames, [](const Frame& frame) {
           return Utf8(py::handle(frame.code()).attr("co_name")) == "__torch_dispatch__";
         });
}

// The call's first tensor, if the result has its memory.
PyObject* SourceOfAlias(const Call& call, PyObject* result) {
  if (result == nullptr || !IsTensor(result) || InsideGuard::Active()) return nullptr;
  PyObject* source = FirstTensorArgument(call);
  void* storage = source != nullptr ? PlaceOf(source).storage : nullptr;
  return storage != nullptr && storage == PlaceOf(result).storage ? source : nullptr;
}

void NoteHostCopy(const Call& call, PyObject* source, PyObject* result) {
  const Sharing sharing = torch.api.sharing(Unwrap(result));
  const bool is_alone = sharing.users == 1;
  const bool is_temporary = source != result || LastingReferences(call, source) <= 1;
  // Only libtorch holds a gradient.
  if (is_alone && is_temporary && !sharing.is_referenced) return;
  Aliasing& aliasing = OriginFor(PlaceOf(result)).aliasing;
  aliasing.taken_as_host_copy = true;
  // Any other tensor on the memory shows in the count of its users.
  if (!is_temporary && (is_alone || aliasing.taken_tensor == nullptr))
    aliasing.taken_tensor = Unwrap(result);
}

[[gnu::noinline]] PyObject* KeepApart(const Call& call, PyObject* source, PyObject* result) {
  bool copies = false;
  const bool judged = ContainOrRaise(Part::kOrigins, [&] {
    const Place place = PlaceOf(result);
    const bool stands_in = IsStandIn(place);
    if (!stands_in && !place.device.is_cpu()) return;
    // torch's own moves are of the state itself. After Module.cpu(), a state_dict is a snapshot.
    if (IsCalledByTorch() && !IsOutsideCallOfOps(call)) {
      if (!stands_in && absl::string_view(call.hook().name) == "cpu")
        OriginFor(place).aliasing.taken_as_host_copy = true;
      return;
    }
    if (!AsksForRealDevice(call, source)) return;
    copies = stands_in;
    if (!stands_in) NoteHostCopy(call, source, result);
  });
  if (judged && !copies) return result;
  PyObject* copy = judged ? PyObject_CallMethod(result, "clone", nullptr) : nullptr;
  Py_DECREF(result);
  if (copy == nullptr) return nullptr;
  ContainAll(Part::kOrigins, [&] { ClearStandIn(PlaceOf(copy)); });
  return copy;
}

// As in np.from_dlpack(x, device="cpu"). With copy=, the caller has settled the matter itself.
bool ExportsToHost(const Call& call) {
  constexpr int kDlpackCpu = 1;
  bool to_host = false;
  bool is_settled = false;
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    if (position.keyword == nullptr || argument == Py_None) return;
    const std::string keyword = Utf8(position.keyword);
    is_settled |= keyword == "copy";
    if (keyword == "dl_device" && PyTuple_Check(argument) && PyTuple_GET_SIZE(argument) > 0)
      to_host = py::int_(kDlpackCpu).equal(py::handle(PyTuple_GET_ITEM(argument, 0)));
  });
  return to_host && !is_settled;
}

PyObject* GuardExport(const Call& call) {
  PyObject* source = call.positional().empty() ? nullptr : call.positional().front();
  if (source == nullptr || !IsTensor(source) || !IsOnHost(source) || InsideGuard::Active())
    return call.Run();
  py::object exported;
  const bool judged = ContainOrRaise(Part::kOrigins, [&] {
    const Place place = PlaceOf(source);
    if (place.storage == nullptr || place.opaque || !ExportsToHost(call)) return;
    const InsideGuard inside;
    const bool stands_in = IsStandIn(place);
    // The capsule gets a tensor of its own, so that it counts among the users of the memory.
    exported = py::handle(source).attr(stands_in ? "clone" : "detach")();
    if (stands_in) {
      ClearStandIn(PlaceOf(exported.ptr()));
    } else {
      OriginFor(place).aliasing.taken_as_host_copy = true;
    }
  });
  if (!judged) return nullptr;
  return exported ? call.RunWithFirst(exported.ptr()) : call.Run();
}

template <void (*kNote)(PyObject* source, Origin& origin)>
PyObject* NoteHostAlias(const Call& call) {
  PyObject* result = GuardOperator(call);
  PyObject* source = SourceOfAlias(call, result);
  if (source != nullptr && DeviceOf(source).is_cpu())
    ContainAll(Part::kOrigins, [&] { kNote(source, OriginFor(PlaceOf(source))); });
  return result;
}

void NoteDetached(PyObject* source, Origin& origin) {
  origin.aliasing.detached |= PyObject_TypeCheck(source, torch.parameter) || IsCalledByTorch();
}

bool IsWithin(ExpressionId inner, ExpressionId outer) {
  const SiteTable& sites = Runtime::Get().sites();
  const auto begin = [&](ExpressionId id) {
    return std::pair(sites.SiteOf(id).line, sites.expression(id).column);
  };
  const auto end = [&](ExpressionId id) {
    return std::pair(sites.expression(id).end_line, sites.expression(id).end_column);
  };
  return inner != kNowhere && sites.SiteOf(inner).file == sites.SiteOf(outer).file &&
         begin(outer) <= begin(inner) && end(inner) <= end(outer);
}

void NoteParameter(PyObject* /*source*/, Origin& origin) {
  // A second parameter on this memory would follow the first to a GPU, if that is moved earlier.
  origin.aliasing.detached |= origin.aliasing.made_for_parameter;
  origin.aliasing.made_for_parameter = IsWithin(origin.made, CurrentCallerWithGil().expression);
}

void HookAliases() {
  std::vector<Hook*> hooks =
      HookPrivate(PrivateFunction::kMakeSubclass, NoteHostAlias<NoteParameter>);
  hooks.push_back(&HookRequired(TensorBaseType(), "detach", NoteHostAlias<NoteDetached>));
  for (const char* method : {"to", "cpu", "cuda", "type", "type_as"})
    hooks.push_back(&HookRequired(TensorBaseType(), method, GuardMove));
  for (const char* function : {"as_tensor", "asarray"})
    hooks.push_back(&HookRequired(TorchModule(), function, GuardMove));
  for (Hook* hook : hooks) hook->plain = hook->sees_host_results = true;
  HookPrivate(PrivateFunction::kExportTensor, GuardExport);
}

}  // namespace

[[gnu::hot]] PyObject* GuardMove(const Call& call) {
  PyObject* result = GuardOperator(call);
  PyObject* source = SourceOfAlias(call, result);
  // Without a GPU, bindings/rules/no_gpu.cc has made the copy already.
  return source == nullptr || DevicesAreFollowed() ? result : KeepApart(call, source, result);
}

extern constexpr Observer kHostSnapshots = {.install = HookAliases};

}  // namespace devguard

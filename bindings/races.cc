#include "bindings/races.h"

#include "bindings/evidence.h"
#include "bindings/incident.h"
#include "bindings/success_path.h"
#include "bindings/tensors.h"
#include "bindings/transfers.h"

namespace devguard {
namespace {

struct Race {
  AsyncCopy copy;
  bool writes;
};

// A program that has asked, and been told that the GPU is done, need not wait.
PyObject* AfterQuery(const Call& call) {
  PyObject* result = call.Run();
  if (result == Py_True) Runtime::Get().in_flight().Clear();
  return result;
}

// Only now, so that a program with no such copies pays nothing for these hooks.
void HookQueriesAndReaders(bool download) {
  static bool queries = false;
  static bool readers = false;
  if (!std::exchange(queries, true)) {
    const py::object torch_c = py::module_::import("torch._C");
    for (const char* type : {"Event", "Stream", "_CudaEventBase", "_CudaStreamBase"}) {
      HookIfPresent(py::getattr(torch_c, type, py::none()).ptr(), "query", AfterQuery);
    }
  }
  if (!download || std::exchange(readers, true)) return;
  for (const char* name : {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}) {
    const py::object method = py::getattr(reinterpret_cast<PyObject*>(torch.tensor_base), name);
    if (PyMethodDef* definition = DefinitionOf(method.ptr())) {
      HookDefinition(*definition, name, [](const Call& call) { return call.Run(); }).access =
          Hook::kExports;
    }
  }
}

bool IsWritten(const Call& call, Call::Position position) {
  if (position.keyword != nullptr)
    return PyUnicode_CompareWithASCIIString(position.keyword, "out") == 0;
  const bool is_method = call.self() != nullptr && IsTensor(call.self());
  return call.hook().access == Hook::kWrites &&
         position.index == (is_method ? Call::Position::kSelf : 0);
}

// `tensor[key] = value` writes only to what `key` selects.
std::optional<Extent> AssignedExtent(const Call& call) {
  const Inside inside;
  const auto part =
      py::reinterpret_steal<py::object>(PyObject_GetItem(call.self(), call.positional().front()));
  PyErr_Clear();
  if (!part || PlaceOf(part.ptr()).storage != PlaceOf(call.self()).storage) return std::nullopt;
  return torch.api.describe(Unwrap(part.ptr())).extent;
}

struct Survey {
  std::optional<Race> race;
  bool writes_anything = false;
};

Survey FindRace(const Call& call) {
  const InFlight& in_flight = Runtime::Get().in_flight();
  Survey survey;
  bool on_gpu = false;
  bool scalar = false;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    const Place place = PlaceOf(tensor);
    const bool writes = IsWritten(call, position);
    on_gpu |= place.device.is_cuda();
    survey.writes_anything |= writes;
    if (!place.device.is_cpu() || survey.race ||
        !in_flight.Conflict(place.storage, Extent::All(), writes))
      return;
    const bool assigns = writes && call.hook().convention == Hook::kSetItem;
    const std::optional<Extent> extent =
        assigns ? AssignedExtent(call) : torch.api.describe(Unwrap(tensor)).extent;
    if (std::optional<AsyncCopy> copy =
            extent ? in_flight.Conflict(place.storage, *extent, writes) : std::nullopt) {
      survey.race = {*std::move(copy), writes};
      scalar = place.scalar && call.hook().name != absl::string_view("copy_");
    }
  });
  // What goes to or from the GPU queues up behind the copy. Only a scalar is read by the host.
  if (on_gpu && !scalar) survey.race.reset();
  return survey;
}

// Whether a pure call has read the buffer, rather than made a view or another copy to the GPU.
bool HasRead(const Call& call, PyObject* result, const Race& race) {
  bool read = false;
  ForEachTensor<1>(result, [&](PyObject* tensor) {
    const Place place = PlaceOf(tensor);
    read |= place.storage != race.copy.storage.get() && !place.empty &&
            !(call.hook().copies && place.device.is_cuda());
  });
  return read;
}

// Returns whether the copy has been waited for. Throws an Interruption in strict mode.
bool RespondToRace(const Race& race) {
  Incident incident(Rule::kAsyncRace, race.copy.spot);
  incident.ObstructIfCapturing();
  if (incident.repair()) {
    const Inside inside;
    py::module_::import("torch.cuda").attr("synchronize")(int{race.copy.device.index});
  }
  Runtime::Get().in_flight().Forget(race.copy.storage.get());
  incident.Flag(incident.repair() ? "Waited for the copy." : "", [&] {
    const Stack& stack = incident.stack();
    return ExplainRace(race.copy.download, race.writes, Runtime::Get().sites().SiteOf(stack.spot),
                       CollectCopyEvidence(race.copy.spot, kNowhere), ExcerptBefore(stack));
  });
  return incident.repair();
}

}  // namespace

void WatchInFlight(AsyncCopy copy, void* storage, Fence stream) {
  if (!Runtime::Get().Works(Part::kSilentFaults)) return;
  HookQueriesAndReaders(copy.download);
  WatchOrdering();
  alerts |= copy.download ? kDownloadInFlight : kUploadInFlight;
  torch.api.watch(storage);
  copy.storage = {storage, torch.api.unwatch};
  Runtime::Get().in_flight().Add(std::move(copy), stream);
}

PyObject* GuardInFlight(const Call& call) {
  const InFlight& in_flight = Runtime::Get().in_flight();
  if (!in_flight.any_download()) alerts &= ~kDownloadInFlight;
  if (!in_flight.any())
    alerts &= ~kUploadInFlight;
  else
    alerts |= kUploadInFlight;
  const Handler handler = call.hook().handler;
  if (!in_flight.any() || Inside::Active()) return handler(call);
  try {
    Survey survey;
    Contain(Part::kSilentFaults, [&] { survey = FindRace(call); });
    if (!survey.race) return handler(call);
    bool waited = false;
    const auto respond = [&] {
      Contain(Part::kSilentFaults, [&] { waited = RespondToRace(*survey.race); });
    };
    if (survey.writes_anything || call.hook().random || call.hook().access == Hook::kExports) {
      respond();
      return handler(call);
    }
    // Only its result shows whether a call was a view. It is pure, so it can run again.
    auto result = py::reinterpret_steal<py::object>(handler(call));
    const std::optional<Error> error = result ? std::nullopt : std::optional(Error::Take());
    if (error ? error->Is(PyExc_IndexError) || error->Is(PyExc_RuntimeError)
              : HasRead(call, result.ptr(), *survey.race))
      respond();
    if (waited) return handler(call);
    return error ? error->Restore() : result.release().ptr();
  } catch (const Interruption& interruption) {
    return interruption.error.Restore();
  }
}

}  // namespace devguard

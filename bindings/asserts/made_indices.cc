#include "bindings/asserts/made_indices.h"

#include "bindings/asserts/call_arguments.h"
#include "bindings/asserts/uploads.h"

namespace devguard {
namespace {

struct IndexMaker {
  enum Kind : uint8_t {
    kPositions,        // Along a dimension.
    kValuesPositions,  // The same, as the second of two results.
    kCoordinates,      // A result for each dimension.
    kInterval,         // (end) or (begin, end), with the end left out.
  };

  const char* name;
  Kind kind;
  int dim_argument = 1;
  bool defaults_to_last_dim = false;  // If not, to the flattened tensor.
  const char* begin_keyword = "";
  const char* end_keyword = "";
};

constexpr IndexMaker kIndexMakers[] = {
    {"argmax", IndexMaker::kPositions},
    {"argmin", IndexMaker::kPositions},
    {"argsort", IndexMaker::kPositions, 1, true},
    {"max", IndexMaker::kValuesPositions},
    {"min", IndexMaker::kValuesPositions},
    {"sort", IndexMaker::kValuesPositions, 1, true},
    {"topk", IndexMaker::kValuesPositions, 2, true},
    {"nonzero", IndexMaker::kCoordinates},
    {"where", IndexMaker::kCoordinates},
    {.name = "arange",
     .kind = IndexMaker::kInterval,
     .begin_keyword = "start",
     .end_keyword = "end"},
    {.name = "randint",
     .kind = IndexMaker::kInterval,
     .begin_keyword = "low",
     .end_keyword = "high"},
    {.name = "randperm", .kind = IndexMaker::kInterval, .end_keyword = "n"},
};

[[gnu::hot]] void NoteInterval(PyObject* indices, int64_t begin, int64_t end) {
  Readable readable;
  // Without a version, a later write would go unnoticed.
  if (IsTensor(indices) && DeviceOf(indices).is_cuda() && PlaceOf(indices).can_index() &&
      torch.api.make_readable(Unwrap(indices), &readable) &&
      readable.version != Readable::kNoVersion && begin < end) {
    KnownValuesOf(indices, readable)
        ->NoteLook(readable.extent, {static_cast<double>(begin), static_cast<double>(end - 1)});
  }
}

void NoteGivenInterval(const CallArguments& arguments, const IndexMaker& maker, PyObject* result) {
  PyObject* first = arguments.Get(0, maker.begin_keyword);
  PyObject* second = arguments.Get(1, maker.end_keyword);
  const bool has_begin =
      first != nullptr && second != nullptr && !PyTuple_Check(second) && !PyList_Check(second);
  const std::optional<int64_t> begin = has_begin ? WholeNumber(first) : 0;
  const std::optional<int64_t> end = WholeNumber(has_begin || first == nullptr ? second : first);
  if (begin && end) NoteInterval(result, *begin, *end);
}

}  // namespace

[[gnu::hot]] void NoteMadeIndices(const Call& call, PyObject* result) {
  const IndexMaker& maker = kIndexMakers[call.hook().row];
  const CallArguments arguments(call);
  if (maker.kind == IndexMaker::kInterval) return NoteGivenInterval(arguments, maker, result);
  PyObject* input = arguments.Get(0, "input");
  if (input == nullptr || !IsTensor(input) || !DeviceOf(input).is_cuda() ||
      PyTuple_Check(result) == (maker.kind == IndexMaker::kPositions))
    return;
  const TensorFacts facts = torch.api.describe(Unwrap(input));
  if (facts.place.storage == nullptr || facts.dims == 0 || facts.dims > TensorFacts::kMaxDims)
    return;
  if (maker.kind == IndexMaker::kCoordinates) {
    for (int i = 0; i < std::min<Py_ssize_t>(facts.dims, PyTuple_GET_SIZE(result)); ++i)
      NoteInterval(PyTuple_GET_ITEM(result, i), 0, facts.sizes[i]);
    return;
  }
  if (maker.kind == IndexMaker::kValuesPositions && PyTuple_GET_SIZE(result) != 2) return;
  PyObject* given = arguments.Get(maker.dim_argument, "dim");
  const std::optional<int64_t> dim =
      given == nullptr && maker.defaults_to_last_dim ? -1 : WholeNumber(given);
  const bool has_dim = dim && *dim >= -facts.dims && *dim < facts.dims;
  NoteInterval(maker.kind == IndexMaker::kPositions ? result : PyTuple_GET_ITEM(result, 1), 0,
               has_dim ? facts.sizes[(*dim + facts.dims) % facts.dims] : facts.elements());
}

void HookIndexMakers(Interceptor interceptor) {
  for (const py::object& owner : OperatorNamespaces()) {
    for (const IndexMaker& maker : kIndexMakers) {
      if (Hook* hook = HookIfPresent(owner.ptr(), maker.name, interceptor))
        hook->row = static_cast<uint8_t>(&maker - kIndexMakers);
    }
  }
}

}  // namespace devguard

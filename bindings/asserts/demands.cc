#include "bindings/asserts/demands.h"

#include <limits>
#include <optional>

#include "bindings/asserts/call_arguments.h"
#include "bindings/asserts/values.h"
#include "bindings/guard/tensors.h"

namespace devguard {
namespace {

using Kind = CheckedCall::Kind;

constexpr int64_t kMaxListItems = 1 << 16;

// Of a tensor that has elements of its own.
[[gnu::hot, gnu::flatten]] std::optional<TensorFacts> DenseFacts(PyObject* object) {
  if (object == nullptr || !IsTensor(object)) return std::nullopt;
  const TensorFacts facts = torch.api.describe(Unwrap(object));
  if (facts.place.storage == nullptr || facts.place.empty || facts.dims > TensorFacts::kMaxDims)
    return std::nullopt;
  return facts;
}

bool HasLabelForEachSample(const TensorFacts& scores, const TensorFacts& labels) {
  if (scores.dims == 1) return labels.elements() == 1;
  return labels.dims == scores.dims - 1 && labels.sizes[0] == scores.sizes[0] &&
         std::equal(labels.sizes + 1, labels.sizes + labels.dims, scores.sizes + 2);
}

// In the dimensions that are not indexed, the index may be no larger than the tensor.
bool FitsElementwise(const TensorFacts& tensor, const TensorFacts& index, int64_t dim) {
  for (int i = 0; i < tensor.dims && index.dims == tensor.dims; ++i) {
    if (i != dim && index.sizes[i] > tensor.sizes[i]) return false;
  }
  return index.dims == tensor.dims;
}

// For a call with one tensor of indices.
[[gnu::hot]] Demands IndexDemands(const CallArguments& arguments, const CheckedCall& row,
                                  const TensorFacts& tensor) {
  const bool has_dim = row.kind == Kind::kElementwise || row.kind == Kind::kSlices;
  Demand demand{.call = &row, .argument = has_dim ? 2 : 1};
  PyObject* values =
      arguments.Get(demand.argument, row.kind == Kind::kClassLoss ? "target" : "index");
  const std::optional<TensorFacts> index = DenseFacts(values);
  if (!index || !index->place.can_index() || tensor.dims == 0) return {};
  bool is_valid = true;
  if (has_dim) {
    const int64_t dim = WholeNumber(arguments.Get(1, "dim")).value_or(tensor.dims);
    if (dim < -tensor.dims || dim >= tensor.dims) return {};
    demand.dim = static_cast<int>(dim < 0 ? dim + tensor.dims : dim);
    demand.size = tensor.sizes[demand.dim];
    is_valid =
        row.kind == Kind::kSlices ? index->dims <= 1 : FitsElementwise(tensor, *index, demand.dim);
  } else if (row.kind == Kind::kClassLoss) {
    demand.size = tensor.sizes[tensor.dims > 1 ? 1 : 0];
    is_valid =
        index->place.element_bytes == sizeof(int64_t) && HasLabelForEachSample(tensor, *index);
  } else if (row.kind == Kind::kFlat) {
    demand.size = tensor.elements();
  } else if (row.kind == Kind::kUnpool) {
    PyObject* sizes = arguments.Get(2, "output_size");
    if (sizes == nullptr || !(PyList_Check(sizes) || PyTuple_Check(sizes))) return {};
    demand.size = 1;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(sizes); ++i)
      demand.size *= WholeNumber(PySequence_Fast_GET_ITEM(sizes, i)).value_or(0);
  } else {
    demand.size = tensor.sizes[0];
    // With include_last_offset, the last indices may belong to no bag.
    is_valid = tensor.dims == 2 &&
               (row.kind == Kind::kEmbedding || arguments.Get(7, "include_last_offset") != Py_True);
  }
  demand.bounds = row.IndexBounds(demand.size);
  if (row.ignore_index != CheckedCall::kNoArgument) {
    const std::optional<int64_t> ignored =
        WholeNumber(arguments.Get(row.ignore_index, "ignore_index"));
    is_valid &= ignored.has_value();
    demand.bounds.has_ignored = true;
    demand.bounds.ignored = static_cast<double>(ignored.value_or(0));
  }
  if (!is_valid || demand.size <= 0) return {};
  return {{values, demand}};
}

Demands OneHotDemands(const CallArguments& arguments, const CheckedCall& row, PyObject* labels) {
  PyObject* given = arguments.Get(1, "num_classes");
  const int64_t classes = given == nullptr ? -1 : WholeNumber(given).value_or(0);
  const Place place = PlaceOf(labels);
  if (classes == 0 || classes < -1 || !place.can_index()) return {};
  return {{labels, {&row, row.IndexBounds(classes > 0 ? classes : INT64_MAX), classes}}};
}

bool IsSequence(PyObject* item) { return PyList_CheckExact(item) || PyTuple_CheckExact(item); }

// Whether it certainly selects something from a dimension of that size.
bool SelectsSomething(PyObject* slice, int64_t size) {
  const auto* parts = reinterpret_cast<PySliceObject*>(slice);
  for (PyObject* part : {parts->start, parts->stop, parts->step}) {
    if (part != Py_None && !WholeNumber(part)) return false;
  }
  if (WholeNumber(parts->step).value_or(1) <= 0) return false;
  Py_ssize_t start = 0;
  Py_ssize_t stop = 0;
  Py_ssize_t step = 0;
  PySlice_Unpack(slice, &start, &stop, &step);
  return PySlice_AdjustIndices(size, &start, &stop, step) > 0;
}

// Gives up on a key with a mask in it, which may select nothing.
[[gnu::hot]] Demands SubscriptDemands(PyObject* key, bool is_spread, const CheckedCall& row,
                                      const TensorFacts& tensor) {
  const absl::Span<PyObject* const> items =
      is_spread ? absl::MakeSpan(PySequence_Fast_ITEMS(key), PySequence_Fast_GET_SIZE(key))
                : absl::MakeSpan(&key, 1);
  const int64_t named_dims = std::ranges::count_if(
      items, [](PyObject* item) { return item != Py_None && item != Py_Ellipsis; });
  if (named_dims > tensor.dims || std::ranges::count(items, Py_Ellipsis) > 1) return {};
  Demands demands;
  int dim = 0;
  for (int position = 0; position < std::ssize(items); ++position) {
    PyObject* item = items[position];
    if (item == Py_Ellipsis) dim += tensor.dims - static_cast<int>(named_dims);
    if (item == Py_Ellipsis || item == Py_None) continue;
    const int64_t size = tensor.sizes[dim++];
    if (const std::optional<int64_t> number = WholeNumber(item)) {
      if (*number < -size || *number >= size) return {};
    } else if (PySlice_Check(item)) {
      if (!SelectsSomething(item, size)) return {};
    } else if (PyRange_Check(item) && is_spread) {
      if (PyObject_IsTrue(item) != 1) return {};
    } else {
      const Values values(item, kMaxListItems);
      // torch takes a nested list that stands alone for a tuple.
      if (!values.can_be_read() || values.elements().type > ElementType::kInt32 ||
          (!is_spread && IsSequence(item) && values.elements().dims > 1))
        return {};
      // torch reads a single number to the host, and checks it there.
      if (values.elements().dims > 0)
        demands.push_back({item, {&row, row.IndexBounds(size), size, dim - 1, 1, position}});
    }
  }
  return demands;
}

}  // namespace

[[gnu::hot]] Demands DemandsOf(const Call& call, const CheckedCall& row) {
  const bool is_operator = call.hook().convention != Hook::kTupleAndDict;
  if (row.kind == Kind::kSubscript && is_operator && IsBasicKey(call.positional().front()))
    return {};
  const CallArguments arguments(call);
  PyObject* first = arguments.Get(0, "input");
  if (first == nullptr || !IsTensor(first) || !DeviceOf(first).is_cuda()) return {};
  const std::optional<TensorFacts> tensor = DenseFacts(first);
  if (!tensor) return {};
  constexpr Bounds kUnit{0, 1};
  switch (row.kind) {
    case Kind::kOneHot:
      return OneHotDemands(arguments, row, first);
    case Kind::kSubscript: {
      PyObject* key = arguments.Get(1, "indices");
      if (key == nullptr || (!is_operator && !IsSequence(key))) return {};
      return SubscriptDemands(key, !is_operator || PyTuple_Check(key), row, *tensor);
    }
    case Kind::kBinaryLoss: {
      PyObject* targets = arguments.Get(1, "target");
      const std::optional<TensorFacts> target = DenseFacts(targets);
      if (!target || target->place.dtype != tensor->place.dtype) return {};
      return {{first, {&row, kUnit}}, {targets, {.call = &row, .bounds = kUnit, .argument = 1}}};
    }
    case Kind::kProbability:  // Given `p`, the tensor only lends its shape.
      return arguments.Get(1, "p") == nullptr ? Demands{{first, {&row, kUnit}}} : Demands{};
    case Kind::kWeights:
      if (tensor->dims > 2) return {};
      return {{first, {&row, {0, std::numeric_limits<double>::max()}}}};
    default:
      return IndexDemands(arguments, row, *tensor);
  }
}

}  // namespace devguard

#include "bindings/asserts/uploads.h"

#include "absl/container/flat_hash_set.h"
#include "bindings/guard/origin_lookup.h"
#include "guard/process/runtime.h"

namespace devguard {
namespace {

// Past this, a launch of the check kernel costs less than the host's scan.
constexpr int64_t kMostScanned = 4096;

absl::flat_hash_set<ExpressionId>* wanted_uploads = nullptr;

// As far as the origin shows, nothing but one copy from the host has written to the storage.
bool IsFreshUpload(const Origin& origin, const Readable& readable) {
  if (readable.version > 0) return false;
  if (origin.moves) return !origin.moves->back().discarded && origin.moves->back().source.is_cpu();
  return origin.is_from_host_data;
}

[[gnu::hot]] void Keep(PyObject* tensor, ExpressionId expression,
                       const std::optional<ValueRange>& range) {
  Readable target;
  if (!torch.api.make_readable(Unwrap(tensor), &target) || target.extent.has_holes) return;
  auto known = std::make_shared<KnownValues>(target.version, target.elements.type);
  known->upload = {expression, target.extent, range};
  OriginFor(PlaceOf(tensor)).values = std::move(known);
}

}  // namespace

[[gnu::hot]] bool ChecksValues() {
  const Options& options = Runtime::Get().options();
  return options.suppress.empty() || !options.Suppresses(Rule::kDeviceAssert, "");
}

[[gnu::hot]] void NoteUpload(PyObject* data, PyObject* tensor, const Caller& caller) {
  const bool is_wanted = wanted_uploads != nullptr && wanted_uploads->contains(caller.expression);
  if ((!is_wanted && !PlaceOf(tensor).can_index()) || !ChecksValues()) return;
  const Values values(data, kMostScanned);
  const bool is_read =
      values.can_be_read() && values.device().is_cpu() && values.elements().count <= kMostScanned;
  Keep(tensor, caller.expression,
       is_read ? std::optional(ValueRange::Of(values.elements())) : std::nullopt);
}

void NoteCastToIndex(PyObject* source, PyObject* result) {
  Readable readable;
  if (!ChecksValues() || !DeviceOf(source).is_cuda() ||
      !torch.api.make_readable(Unwrap(source), &readable))
    return;
  const std::shared_ptr<KnownValues> known = KnownValuesOf(source, readable);
  if (known->upload && known->WasUploaded(readable.extent))
    Keep(result, known->upload->expression, known->upload->range);
}

[[gnu::hot]] std::shared_ptr<KnownValues> KnownValuesOf(PyObject* tensor,
                                                        const Readable& readable) {
  Origin& origin = OriginFor(PlaceOf(tensor));
  if (origin.values && origin.values->Describes(readable.version, readable.elements.type))
    return origin.values;
  const bool is_first = !origin.values;
  origin.values = std::make_shared<KnownValues>(readable.version, readable.elements.type);
  if (is_first && IsFreshUpload(origin, readable)) {
    const int64_t bytes = torch.api.describe_storage(PlaceOf(tensor).storage).bytes;
    origin.values->upload = {origin.made, {0, bytes}, std::nullopt};
  }
  return origin.values;
}

void WantRangesOf(ExpressionId upload) {
  if (wanted_uploads == nullptr) wanted_uploads = new absl::flat_hash_set<ExpressionId>;
  wanted_uploads->insert(upload);
}

}  // namespace devguard

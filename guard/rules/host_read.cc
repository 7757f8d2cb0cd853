#include "guard/rules/host_read.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "guard/base/format.h"

namespace devguard {
namespace {

// Every step that the tensor needs, so that the fix does not just lead to the next error.
std::string ToHost(const std::string& tensor, bool detach, const std::string& dtype) {
  return absl::StrCat(tensor, detach ? ".detach()" : "", NumpyLacks(dtype) ? ".float()" : "",
                      ".cpu().numpy()");
}

std::string Converted(const Excerpt& statement, const HostValue& value) {
  if (!value.sequence) return ToHost(statement.Receiver(value.tensor), value.detach, value.dtype);
  return absl::StrFormat("[%s for t in %s]", ToHost("t", value.detach, value.dtype),
                         statement.Text(value.tensor));
}

}  // namespace

Explanation ExplainHostRead(const TensorFacts& tensor, const History& history,
                            const std::string& reader, const HostReadEvidence& evidence) {
  Explanation explanation;
  explanation.origin = history.made;
  explanation.message =
      absl::StrFormat("%s (%s) is on %s, but %s can only read host memory.",
                      evidence.name.empty() ? "A tensor" : evidence.name, Describe(tensor),
                      DeviceName(tensor.place.device), reader.empty() ? "numpy" : reader);
  if (history.made) absl::StrAppend(&explanation.message, "\n", Provenance(history), ".");
  if (evidence.statement) explanation.source = evidence.statement->text;
  if (tensor.needs_gradient && evidence.goes_back_to_torch) {
    absl::StrAppend(
        &explanation.message,
        "\nThe result becomes a tensor again, and a host copy would cut its gradient.\n"
        "Compute it with torch's own functions, or detach() the input if no gradient is wanted.");
    return explanation;
  }
  if (!evidence.statement || evidence.values.empty()) {
    absl::StrAppend(&explanation.message, "\nIt needs ",
                    ToHost("", tensor.needs_gradient, tensor.dtype_name), " before it gets there.");
    return explanation;
  }
  // From the right, so that the offsets of earlier pieces stay valid.
  Excerpt fixed = evidence.returned.value_or(*evidence.statement);
  for (size_t i = evidence.values.size(); i-- > 0;) {
    fixed.text = fixed.With(evidence.values[i].whole, Converted(fixed, evidence.values[i]));
  }
  explanation.hint = fixed.text;
  explanation.edit = fixed.Replace();
  return explanation;
}

}  // namespace devguard

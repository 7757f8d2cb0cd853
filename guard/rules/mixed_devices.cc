#include "guard/rules/mixed_devices.h"

#include "absl/strings/str_format.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

// For a stray that the source does not name. Users never write the schemas' `self` and `other`.
std::string NameInSchema(const Operand& operand) {
  const absl::string_view argument = operand.argument;
  if (argument.empty()) return "a tensor";
  if (argument == "self") return operand.element < 0 ? "its first operand" : "one of its tensors";
  if (argument == "other") return "its other operand";
  return absl::StrFormat("the argument '%s'", argument);
}

}  // namespace

Explanation ExplainStray(const Stray& stray, const Cure& cure) {
  const Operand& operand = stray.operand;
  const std::string destination = DeviceName(operand.destination);
  const std::string anchor = cure.Name("anchor");
  const std::string wanted =
      !stray.has_anchor ? absl::StrFormat("%s() reads '%s' on the", stray.op, operand.argument)
      : anchor.empty()  ? stray.op + "() runs on"
                        : anchor + " is on";
  Explanation explanation = cure.Below(absl::StrFormat(
      "%s %s, but %s (%s) is on %s.", wanted, destination,
      cure.Name("stray", NameInSchema(operand)), cure.Name("description", Describe(operand.tensor)),
      DeviceName(operand.device())));
  explanation.origin = stray.provenance.made;
  return explanation;
}

Explanation ExplainHostArgument(const char* kernel, const TensorFacts& tensor, const Site& taken) {
  return {
      .message = absl::StrFormat(
          "The kernel %s is given the address of a tensor (%s) that is on cpu.\nIt was taken at "
          "%s. The GPU cannot reach that memory, so move the tensor first.",
          kernel, Describe(tensor), FileAndLine(taken.file, taken.line))};
}

Explanation ExplainArrayOperand(const TensorFacts& tensor, const Cure& cure) {
  return cure.Below(absl::StrFormat(
      "%s is on %s, but %s is a numpy array in host memory.", cure.Name("anchor", "The tensor"),
      DeviceName(tensor.place.device), cure.Name("stray", "the other operand")));
}

}  // namespace devguard

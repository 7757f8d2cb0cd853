#include "guard/rules/mixed_devices.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

struct Cure {
  std::string cause;  // Continues "It was made at ... and".
  std::string hint;
  std::optional<Edit> edit;
};
using MaybeCure = std::optional<Cure>;

struct Case {
  const Stray& stray;
  const StrayEvidence& evidence;

  bool to_host() const { return stray.operand.destination.is_cpu(); }
  std::string Move(const std::string& device) const {
    if (to_host()) return ".cpu()";
    return absl::StrCat(".to(", device.empty() ? Literal() : device, ")");
  }
  std::string Literal() const {
    return absl::StrCat("\"", DeviceName(stray.operand.destination), "\"");
  }
  // The call that chose the device, if the user wrote it and not a library below that line.
  const SourceCall* Placed() const {
    const bool own = evidence.placed && evidence.placed->function == stray.history.placed_by;
    return own ? &*evidence.placed : nullptr;
  }
};

constexpr absl::string_view kFactories[] = {"arange",
                                            "as_tensor",
                                            "asarray",
                                            "empty",
                                            "eye",
                                            "full",
                                            "linspace",
                                            "logspace",
                                            "ones",
                                            "rand",
                                            "randint",
                                            "randn",
                                            "randperm",
                                            "tensor",
                                            "zeros",
                                            "tril_indices",
                                            "triu_indices",
                                            "hann_window",
                                            "hamming_window",
                                            "blackman_window",
                                            "bartlett_window",
                                            "kaiser_window"};

constexpr std::pair<absl::string_view, absl::string_view> kLegacyTypes[] = {
    {"LongTensor", "long"},         {"IntTensor", "int"},       {"ShortTensor", "short"},
    {"FloatTensor", "float"},       {"DoubleTensor", "double"}, {"HalfTensor", "half"},
    {"BFloat16Tensor", "bfloat16"}, {"BoolTensor", "bool"},     {"ByteTensor", "byte"},
    {"CharTensor", "char"}};

MaybeCure KeepDiscardedMove(const Case& c) {
  const auto& call = c.evidence.discarded;
  if (!call || !call->receiver) return std::nullopt;
  const Excerpt& excerpt = call->excerpt;
  const std::string variable = excerpt.Text(*call->receiver);
  if (variable != c.evidence.reference) return std::nullopt;
  return Cure{absl::StrFormat("was not moved at %s: .%s() returns a copy, which was thrown away",
                              FileAndLine(excerpt.file, excerpt.line), call->function),
              excerpt.With(call->whole, absl::StrCat(variable, " = ", excerpt.Text(call->whole))),
              excerpt.Replace()};
}

MaybeCure RegisterContainer(const Case& c) {
  constexpr std::pair<Holder, const char*> kContainers[] = {
      {Holder::kPlainList, "ModuleList"},
      {Holder::kPlainDict, "ModuleDict"},
      {Holder::kParameterList, "ParameterList"},
      {Holder::kParameterDict, "ParameterDict"}};
  for (const auto& [holder, container] : kContainers) {
    if (c.evidence.holder != holder) continue;
    const std::string cause =
        absl::StrCat("sits in a plain ", absl::EndsWith(container, "List") ? "list" : "dict",
                     ", which .to() and .parameters() do not see");
    const auto& assignment = c.evidence.assignment;
    if (!assignment) {
      return Cure{
          cause, absl::StrFormat("%1$s = nn.%2$s(%1$s)", c.evidence.reference, container), {}};
    }
    const Excerpt& excerpt = assignment->excerpt;
    return Cure{
        cause,
        excerpt.With(assignment->value, absl::StrFormat("%s.%s(%s)", c.evidence.nn, container,
                                                        excerpt.Text(assignment->value))),
        excerpt.Replace()};
  }
  return std::nullopt;
}

MaybeCure RegisterNestedContainers(const Case& c) {
  const Holder holder = c.evidence.holder;
  if (holder != Holder::kListOfLists && holder != Holder::kNestedContainer) return std::nullopt;
  const std::string cause =
      "sits in nested plain containers, which .to() and .parameters() do not see.\n"
      "Each level has to be an nn.ModuleList or an nn.ModuleDict";
  const auto& assignment = c.evidence.assignment;
  if (holder != Holder::kListOfLists || !assignment) return Cure{cause};
  const Excerpt& excerpt = assignment->excerpt;
  return Cure{cause,
              excerpt.With(assignment->value,
                           absl::StrFormat("%1$s.ModuleList(map(%1$s.ModuleList, %2$s))",
                                           c.evidence.nn, excerpt.Text(assignment->value))),
              excerpt.Replace()};
}

// Moving it would keep the stale value.
MaybeCure RecomputeAttribute(const Case& c) {
  if (c.evidence.holder != Holder::kDerivedAttribute) return std::nullopt;
  return Cure{
      "is only brought up to date when its module is called.\n"
      "Call the module, or use torch.nn.utils.parametrize, which computes it on every access"};
}

MaybeCure RegisterBuffer(const Case& c) {
  const auto& assignment = c.evidence.assignment;
  if (c.evidence.holder != Holder::kPlainAttribute || c.to_host()) return std::nullopt;
  if (!assignment || !assignment->in_constructor) return std::nullopt;
  const size_t dot = assignment->target.rfind('.');
  return Cure{"is a plain attribute, so .to(\"cuda\") left it behind",
              absl::StrFormat("%s.register_buffer(\"%s\", %s)", assignment->target.substr(0, dot),
                              assignment->target.substr(dot + 1),
                              assignment->excerpt.Text(assignment->value)),
              assignment->excerpt.Replace()};
}

MaybeCure MoveModule(const Case& c) {
  if (c.evidence.holder != Holder::kModuleState || c.to_host()) return std::nullopt;
  const std::string cause = "belongs to a module that was left there";
  // A later .cpu() would undo a move at the assignment.
  if (const auto& assignment = c.evidence.assignment; assignment && !c.stray.history.moved) {
    const Excerpt& excerpt = assignment->excerpt;
    return Cure{cause,
                excerpt.With(assignment->value,
                             excerpt.Receiver(assignment->value) + c.Move(assignment->device)),
                excerpt.Replace()};
  }
  const std::string& module = c.evidence.reference;
  if (module.empty() || !c.evidence.before) return Cure{cause, "model" + c.Move(""), {}};
  return Cure{cause, module + c.Move(c.evidence.device), c.evidence.before->InsertBefore()};
}

MaybeCure ReplaceLegacyCast(const Case& c) {
  const SourceCall* call = c.Placed();
  if (call == nullptr || call->function != "type" || !call->receiver || call->arguments.empty()) {
    return std::nullopt;
  }
  const Excerpt& excerpt = call->excerpt;
  const std::string type = excerpt.Text(call->arguments.front());
  for (const auto& [legacy, method] : kLegacyTypes) {
    if (!absl::StrContains(type, legacy) || c.to_host()) continue;
    return Cure{absl::StrFormat("left the GPU because %s is a CPU type", type),
                excerpt.With(call->whole,
                             absl::StrCat(excerpt.Receiver(*call->receiver), ".", method, "()")),
                excerpt.Replace()};
  }
  return std::nullopt;
}

MaybeCure PlaceFactory(const Case& c) {
  const SourceCall* call = c.Placed();
  if (call == nullptr || call->arguments.empty() || c.to_host()) return std::nullopt;
  if (std::find(std::begin(kFactories), std::end(kFactories), call->function) ==
      std::end(kFactories)) {
    return std::nullopt;
  }
  // These fix the device themselves, or may hide one that does.
  for (const std::string& keyword : call->keywords) {
    if (keyword == "device" || keyword == "generator" || keyword == "pin_memory" ||
        keyword == "out" || keyword == "**") {
      return std::nullopt;
    }
  }
  return Cure{absl::StrFormat("comes from a call of %s() with no device", call->function),
              call->excerpt.With(call->whole, call->Spell("device", call->device)),
              call->excerpt.Replace()};
}

// `parameter = parameter.to(...)` would make a non-leaf that the optimizer does not hold.
MaybeCure MoveParameter(const Case& c) {
  if (c.evidence.holder != Holder::kLooseParameter || !c.evidence.before) return std::nullopt;
  return Cure{
      "",
      absl::StrFormat("%1$s.data = %1$s.data%2$s", c.evidence.reference, c.Move(c.evidence.device)),
      c.evidence.before->InsertBefore()};
}

MaybeCure MoveVariable(const Case& c) {
  if (!c.evidence.before || c.evidence.reference.empty()) return std::nullopt;
  const std::string& name = c.evidence.reference;
  const std::string move = c.Move(c.evidence.device);
  std::string value;
  switch (c.evidence.holder) {
    case Holder::kVariable:
    case Holder::kPlainAttribute:
      value = name + move;
      break;
    case Holder::kTensorList:
      value = absl::StrFormat("[t%s for t in %s]", move, name);
      break;
    case Holder::kTensorTuple:
      value = absl::StrFormat("tuple(t%s for t in %s)", move, name);
      break;
    case Holder::kTensorDict:
      value = absl::StrFormat("{k: t%s for k, t in %s.items()}", move, name);
      break;
    default:
      return std::nullopt;
  }
  return Cure{"", absl::StrCat(name, " = ", value), c.evidence.before->InsertBefore()};
}

MaybeCure MoveOperand(const Case& c) {
  const auto& statement = c.evidence.statement;
  const auto& operand = c.evidence.operand;
  // A write to a moved copy would be lost.
  if (!statement || !operand || c.stray.operand.written) return std::nullopt;
  return Cure{"",
              statement->With(*operand, statement->Receiver(*operand) + c.Move(c.evidence.device)),
              statement->Replace()};
}

// Loading puts each state tensor on its parameter's device.
MaybeCure ReloadOptimizer(const Case& c) {
  if (c.evidence.holder != Holder::kOptimizerState) return std::nullopt;
  const auto& before = c.evidence.before;
  return Cure{"stayed behind when the model was moved after the optimizer had its state",
              absl::StrFormat("%1$s.load_state_dict(%1$s.state_dict())", c.evidence.reference),
              before ? std::optional(before->InsertBefore()) : std::nullopt};
}

// For a stray that the site cannot name, such as a gradient.
MaybeCure MoveAtOrigin(const Case& c) {
  const SourceCall* call = c.Placed();
  if (call == nullptr) return std::nullopt;
  return Cure{
      "", call->excerpt.With(call->whole, call->excerpt.Text(call->whole) + c.Move(call->device)),
      call->excerpt.Replace()};
}

// The first cure that applies wins, so those that mend the cause come before those that mend a
// symptom.
constexpr MaybeCure (*kCures[])(const Case&) = {
    RecomputeAttribute, KeepDiscardedMove, RegisterContainer, RegisterNestedContainers,
    RegisterBuffer,     MoveModule,        ReloadOptimizer,   ReplaceLegacyCast,
    PlaceFactory,       MoveParameter,     MoveVariable,      MoveOperand,
    MoveAtOrigin};

Cure FindCure(const Case& c) {
  for (const auto cure : kCures) {
    if (MaybeCure found = cure(c)) return *std::move(found);
  }
  const std::string name = c.evidence.name.empty() ? "tensor" : c.evidence.name;
  return {"", absl::StrCat(name, " = ", name, c.Move(c.evidence.device)), {}};
}

std::string Conflict(const Case& c) {
  const Operand& operand = c.stray.operand;
  const std::string name = c.evidence.name.empty()
                               ? absl::StrFormat("the argument '%s'", operand.argument)
                               : c.evidence.name;
  const std::string stray = absl::StrFormat("%s (%s) is on %s.", name, Describe(operand.tensor),
                                            DeviceName(operand.device()));
  const std::string destination = DeviceName(operand.destination);
  if (!c.stray.has_anchor) {
    return absl::StrFormat("%s() reads '%s' on the %s, but %s", c.stray.op, operand.argument,
                           destination, stray);
  }
  if (c.evidence.anchor.empty()) {
    return absl::StrFormat("%s() runs on %s, but %s", c.stray.op, destination, stray);
  }
  return absl::StrFormat("%s is on %s, but %s", c.evidence.anchor, destination, stray);
}

}  // namespace

Explanation ExplainStray(const Stray& stray, const StrayEvidence& evidence) {
  const Case c{stray, evidence};
  Cure cure = FindCure(c);
  Explanation explanation;
  explanation.message = Conflict(c);
  std::string story = Provenance(stray.history);
  if (!cure.cause.empty()) absl::StrAppend(&story, story.empty() ? "It " : " and ", cure.cause);
  if (!story.empty()) absl::StrAppend(&explanation.message, "\n", story, ".");
  if (evidence.statement) explanation.source = evidence.statement->text;
  explanation.hint = std::move(cure.hint);
  explanation.edit = std::move(cure.edit);
  explanation.origin = stray.history.made;
  return explanation;
}

Explanation ExplainArrayOperand(const TensorFacts& tensor, const StrayEvidence& evidence) {
  const auto on_device = [&](const std::string& array) {
    return absl::StrFormat("torch.as_tensor(%s, device=%s)", array,
                           evidence.device.empty() ? "tensor.device" : evidence.device);
  };
  Explanation explanation;
  explanation.message = absl::StrFormat(
      "%s is on %s, but %s is a numpy array in host memory.",
      evidence.anchor.empty() ? "The tensor" : evidence.anchor, DeviceName(tensor.place.device),
      evidence.name.empty() ? "the other operand" : evidence.name);
  explanation.hint = on_device("array");
  if (const auto& statement = evidence.statement) {
    explanation.source = statement->text;
    if (evidence.operand) {
      explanation.hint =
          statement->With(*evidence.operand, on_device(statement->Text(*evidence.operand)));
      explanation.edit = statement->Replace();
    }
  }
  return explanation;
}

}  // namespace devguard

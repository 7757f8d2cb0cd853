#include "guard/rules/mixed_devices.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

struct Mend {
  std::string cause;  // Continues "It was made at ... and".
  std::string hint;
  std::optional<Edit> edit;
};
using MaybeCure = std::optional<Mend>;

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

constexpr const char* kLeftBehind = "is a plain attribute, so .to(\"cuda\") left it behind";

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
  return Mend{absl::StrFormat("was not moved at %s: .%s() returns a copy, which was thrown away",
                              FileAndLine(excerpt.file, excerpt.line), call->function),
              excerpt.With(call->whole, absl::StrCat(variable, " = ", excerpt.Text(call->whole))),
              excerpt.Replace()};
}

// A program may hide layers on purpose, as it does a frozen teacher. Registering them would change
// their mode and the checkpoint's keys, so that is only offered for layers that are training.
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
    if (!c.evidence.is_training)
      return Mend{
          absl::StrCat(cause, ".\nIf it is meant to be trained and saved, use an nn.", container)};
    if (!assignment) return Mend{absl::StrCat(cause, ".\nWrap that in an nn.", container)};
    const Excerpt& excerpt = assignment->excerpt;
    return Mend{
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
      "To be trained and saved, each level has to be an nn.ModuleList or an nn.ModuleDict";
  const auto& assignment = c.evidence.assignment;
  if (holder != Holder::kListOfLists || !assignment || !c.evidence.is_training) return Mend{cause};
  const Excerpt& excerpt = assignment->excerpt;
  return Mend{cause,
              excerpt.With(assignment->value,
                           absl::StrFormat("%1$s.ModuleList(map(%1$s.ModuleList, %2$s))",
                                           c.evidence.nn, excerpt.Text(assignment->value))),
              excerpt.Replace()};
}

// Moving it would keep the stale value.
MaybeCure RecomputeAttribute(const Case& c) {
  if (c.evidence.holder != Holder::kDerivedAttribute) return std::nullopt;
  return Mend{
      "is only brought up to date when its module is called.\n"
      "Call the module, or use torch.nn.utils.parametrize, which computes it on every access"};
}

// A buffer that is not persistent stays out of state_dict(), so older checkpoints still load.
template <bool kPersistent>
MaybeCure RegisterBuffer(const Case& c) {
  const auto& assignment = c.evidence.assignment;
  if (c.evidence.holder != Holder::kPlainAttribute || c.to_host()) return std::nullopt;
  if (!assignment || !assignment->in_constructor) return std::nullopt;
  // Module.to() would replace a buffer by a non-leaf, which never trains.
  if (c.stray.operand.tensor.needs_gradient) return std::nullopt;
  const Excerpt& excerpt = assignment->excerpt;
  const Piece& value = assignment->value;
  const size_t dot = assignment->target.rfind('.');
  // Parentheses around the value stay, and so does a comment after it.
  const size_t begin = excerpt.text.find_first_not_of(" \t", excerpt.text.find('=') + 1);
  const size_t end = begin < value.begin && excerpt.text[begin] == '('
                         ? excerpt.text.find(')', value.end) + 1
                         : value.end;
  return Mend{kLeftBehind,
              excerpt.With({0, end}, absl::StrFormat("%s.register_buffer(\"%s\", %s%s)",
                                                     assignment->target.substr(0, dot),
                                                     assignment->target.substr(dot + 1),
                                                     excerpt.Text({begin, end}),
                                                     kPersistent ? "" : ", persistent=False")),
              excerpt.Replace()};
}

std::string ModuleLeftBehind(const Case& c) {
  const std::string& name = c.evidence.reference;
  return absl::StrFormat("belongs to %s, which was not moved to %s",
                         name.empty() ? "a module" : name, DeviceName(c.stray.operand.destination));
}

MaybeCure MoveModuleWhereBuilt(const Case& c) {
  const auto& assignment = c.evidence.assignment;
  // A later .cpu() would undo a move at the assignment.
  if (c.evidence.holder != Holder::kModuleState || c.to_host() || !assignment ||
      c.stray.history.moved)
    return std::nullopt;
  const Excerpt& excerpt = assignment->excerpt;
  return Mend{ModuleLeftBehind(c),
              excerpt.With(assignment->value,
                           excerpt.Receiver(assignment->value) + c.Move(assignment->device)),
              excerpt.Replace()};
}

MaybeCure MoveModule(const Case& c) {
  if (c.evidence.holder != Holder::kModuleState || c.to_host()) return std::nullopt;
  const std::string& module = c.evidence.reference;
  if (module.empty() || !c.evidence.before) return Mend{ModuleLeftBehind(c)};
  return Mend{ModuleLeftBehind(c), module + c.Move(c.evidence.device),
              c.evidence.before->InsertBefore()};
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
    return Mend{absl::StrFormat("left the GPU because %s is a CPU type", type),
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
  // It follows a device that was the CPU when it ran, as in a cache from before a move.
  if (call->Keyword("device") == call->device) return std::nullopt;
  // These fix the device themselves, or may hide one that does.
  for (const std::string& keyword : call->keywords) {
    if ((keyword == "device" && absl::StartsWith(call->function, "rand")) ||
        keyword == "generator" || keyword == "pin_memory" || keyword == "out" || keyword == "**") {
      return std::nullopt;
    }
  }
  std::string placed = call->Spell("device", call->device);
  // The GPU would draw other numbers.
  if (absl::StartsWith(call->function, "rand")) {
    const std::string needs_gradient = call->Keyword("requires_grad");
    placed = call->Spell("requires_grad", "") + c.Move(call->device);
    if (!needs_gradient.empty())
      absl::StrAppend(&placed, ".requires_grad_(", needs_gradient == "True" ? "" : needs_gradient,
                      ")");
  }
  return Mend{absl::StrFormat("comes from a call of %s() with %s device", call->function,
                              call->Keyword("device").empty() ? "no" : "the wrong"),
              call->excerpt.With(call->whole, placed), call->excerpt.Replace()};
}

// `parameter = parameter.to(...)` would make a non-leaf that the optimizer does not hold.
MaybeCure MoveParameter(const Case& c) {
  if (c.evidence.holder != Holder::kLooseParameter || !c.evidence.before) return std::nullopt;
  return Mend{
      "",
      absl::StrFormat("%1$s.data = %1$s.data%2$s", c.evidence.reference, c.Move(c.evidence.device)),
      c.evidence.before->InsertBefore()};
}

// Empty if one statement cannot move what the variable holds.
std::string Rebinding(const std::string& name, Holder holder, const std::string& move) {
  switch (holder) {
    case Holder::kVariable:
    case Holder::kPlainAttribute:
      return absl::StrFormat("%1$s = %1$s%2$s", name, move);
    case Holder::kTensorList:
      return absl::StrFormat("%1$s = [t%2$s for t in %1$s]", name, move);
    case Holder::kTensorTuple:
      return absl::StrFormat("%1$s = tuple(t%2$s for t in %1$s)", name, move);
    case Holder::kNamedTuple:
      return absl::StrFormat("%1$s = %1$s._make(t%2$s for t in %1$s)", name, move);
    case Holder::kMixedDict:
      return absl::StrFormat(
          "%1$s = {k: v%2$s if hasattr(v, \"to\") else v for k, v in %1$s.items()}", name, move);
    case Holder::kTensorDict:
      return absl::StrFormat("%1$s = {k: t%2$s for k, t in %1$s.items()}", name, move);
    case Holder::kPlainList:
      return absl::StrFormat("%1$s = [m%2$s for m in %1$s]", name, move);
    case Holder::kPlainDict:
      return absl::StrFormat("%1$s = {k: m%2$s for k, m in %1$s.items()}", name, move);
    case Holder::kListOfLists:
      return absl::StrFormat("%1$s = [[m%2$s for m in row] for row in %1$s]", name, move);
    default:
      return "";
  }
}

MaybeCure MoveVariable(const Case& c) {
  if (!c.evidence.before || c.evidence.reference.empty()) return std::nullopt;
  const std::string hint =
      Rebinding(c.evidence.reference, c.evidence.holder, c.Move(c.evidence.device));
  if (hint.empty()) return std::nullopt;
  return Mend{"", hint, c.evidence.before->InsertBefore()};
}

// `values` are in source order.
std::string MoveEach(Excerpt excerpt, const std::vector<Piece>& values, const std::string& move) {
  // From the right, so that the offsets of earlier pieces stay valid.
  for (size_t i = values.size(); i-- > 0;)
    excerpt.text = excerpt.With(values[i], excerpt.Receiver(values[i]) + move);
  return std::move(excerpt.text);
}

Mend MoveAtEntry(const Case& c, const Entry& entry) {
  const Excerpt& excerpt = entry.excerpt;
  const std::string move = c.Move(entry.device);
  const std::string place = FileAndLine(excerpt.file, entry.line);
  const std::optional<Site>& made = c.stray.history.made;
  const bool made_there = made && made->file == excerpt.file && made->line == entry.line;
  const std::string cause =
      made_there
          ? "is never moved"
          : absl::StrFormat("goes back to %s at %s, which is never moved", entry.name, place);
  const Edit replace = excerpt.Replace();
  const Edit insert = excerpt.InsertBefore();
  if (entry.kind == Entry::kVariable)
    return {cause, Rebinding(entry.name, entry.holder, move), insert};
  if (entry.kind == Entry::kStaleCache)
    return {absl::StrFormat("is in a cache that %s filled before it was moved", entry.name),
            entry.name + ".train().eval()", insert};
  if (entry.kind == Entry::kArgument && entry.call) {
    return {absl::StrFormat("is there because %s() at %s was not given the GPU as its device",
                            entry.call->function, place),
            excerpt.With(entry.call->whole, entry.call->Spell("device", entry.device)), replace};
  }
  if (entry.kind == Entry::kWrongMove && entry.replaced) {
    return {made_there
                ? "stays there"
                : absl::StrFormat("goes back to %s, which %s puts on the CPU", entry.name, place),
            excerpt.With(*entry.replaced, excerpt.Receiver(entry.values.front()) + move), replace};
  }
  const std::string fixed = MoveEach(excerpt, entry.values, move);
  if (entry.kind == Entry::kTrace) {
    return {absl::StrFormat("belongs to %s, which was traced on the CPU at %s", entry.name, place),
            fixed, replace};
  }
  return {cause, fixed, replace};
}

MaybeCure MoveOperand(const Case& c) {
  const auto& statement = c.evidence.statement;
  const auto& operand = c.evidence.operand;
  // A write to a moved copy would be lost.
  if (!statement || !operand || c.stray.operand.written) return std::nullopt;
  return Mend{"",
              statement->With(*operand, statement->Receiver(*operand) + c.Move(c.evidence.device)),
              statement->Replace()};
}

// Loading puts each state tensor on its parameter's device.
MaybeCure ReloadOptimizer(const Case& c) {
  if (c.evidence.holder != Holder::kOptimizerState) return std::nullopt;
  const auto& before = c.evidence.before;
  const std::string cause =
      "stayed behind when the model was moved after the optimizer had its state";
  if (!before)
    return Mend{cause + ".\nLoading its own state_dict() into the optimizer moves that state"};
  return Mend{cause,
              absl::StrFormat("%1$s.load_state_dict(%1$s.state_dict())", c.evidence.reference),
              before->InsertBefore()};
}

// For a stray that the site cannot name, such as a gradient.
MaybeCure MoveAtOrigin(const Case& c) {
  const SourceCall* call = c.Placed();
  if (call == nullptr || c.stray.operand.tensor.needs_gradient) return std::nullopt;
  return Mend{
      "", call->excerpt.With(call->whole, call->excerpt.Text(call->whole) + c.Move(call->device)),
      call->excerpt.Replace()};
}

// What sits in a plain container can be registered with its module, or moved where it is.
std::vector<Mend> CureContainer(const Case& c) {
  MaybeCure registering = RegisterContainer(c);
  if (!registering) registering = RegisterNestedContainers(c);
  if (!registering) return {};
  const Holder holder = c.evidence.holder;
  const bool is_parameter = holder == Holder::kParameterList || holder == Holder::kParameterDict;
  MaybeCure moving = is_parameter ? MoveOperand(c) : MoveVariable(c);
  if (!moving || c.to_host()) return {*registering};
  if (c.evidence.is_training) return {*registering, *moving};
  moving->cause = registering->cause;
  return {*moving};
}

std::vector<Mend> MoveAttributeWhereUsed(const Case& c) {
  std::vector<Mend> cures;
  for (const MaybeCure& cure : {MoveVariable(c), MoveOperand(c)}) {
    if (cure) cures.push_back({kLeftBehind, cure->hint, cure->edit});
  }
  return cures;
}

// The other operand has to come to the CPU, before the fork.
Mend KeepAnchorOnHost(const Case& c) {
  Mend cure{absl::StrCat("has to stay there, since a forked worker cannot use CUDA.\nBring ",
                         c.evidence.anchor.empty() ? "the other operand" : c.evidence.anchor,
                         " to the CPU before the workers start")};
  if (const auto& assignment = c.evidence.assignment) {
    const Excerpt& excerpt = assignment->excerpt;
    cure.hint = excerpt.With(assignment->value, excerpt.Receiver(assignment->value) + ".cpu()");
    cure.edit = excerpt.Replace();
  }
  return cure;
}

// For state that a module or an optimizer holds.
constexpr MaybeCure (*kStateCures[])(const Case&) = {RecomputeAttribute,   RegisterBuffer<false>,
                                                     RegisterBuffer<true>, MoveModuleWhereBuilt,
                                                     MoveModule,           ReloadOptimizer};

bool IsPlainData(Holder holder) {
  return holder <= Holder::kTensorDict || holder == Holder::kLooseParameter ||
         holder == Holder::kPlainAttribute;
}

// The best first: those that mend the cause come before those that mend a symptom.
std::vector<Mend> FindCures(const Case& c) {
  if (c.evidence.is_forked) return {KeepAnchorOnHost(c)};
  if (c.evidence.buffer_would_be_overwritten) return MoveAttributeWhereUsed(c);
  std::vector<Mend> cures;
  const auto add = [&](MaybeCure cure) {
    const auto is_same = [&](const Mend& known) { return known.hint == cure->hint; };
    if (cure && std::none_of(cures.begin(), cures.end(), is_same))
      cures.push_back(*std::move(cure));
  };
  add(KeepDiscardedMove(c));
  for (const Mend& cure : CureContainer(c)) add(cure);
  for (const auto cure : kStateCures) add(cure(c));
  // Moving one tensor of a layer would keep that layer from training.
  if (!IsPlainData(c.evidence.holder)) return cures;
  // Other lines may need the variable on the GPU.
  if (c.to_host()) add(MoveOperand(c));
  add(ReplaceLegacyCast(c));
  const std::vector<Entry>& entries = c.evidence.entries;
  if (entries.empty() || !entries.front().leads) add(PlaceFactory(c));
  for (const Entry& entry : entries) add(MoveAtEntry(c, entry));
  for (const auto cure : {PlaceFactory, MoveParameter, MoveVariable, MoveOperand, MoveAtOrigin})
    add(cure(c));
  return cures;
}

// For a stray that the source does not name. Users never write the schemas' `self` and `other`.
std::string NameInSchema(const Operand& operand) {
  const absl::string_view argument = operand.argument;
  if (argument.empty()) return "a tensor";
  if (argument == "self") return operand.element < 0 ? "its first operand" : "one of its tensors";
  if (argument == "other") return "its other operand";
  return absl::StrFormat("the argument '%s'", argument);
}

std::string Conflict(const Case& c) {
  const Operand& operand = c.stray.operand;
  const std::string name = c.evidence.name.empty() ? NameInSchema(operand) : c.evidence.name;
  const std::string description =
      c.evidence.description.empty() ? Describe(operand.tensor) : c.evidence.description;
  const std::string stray =
      absl::StrFormat("%s (%s) is on %s.", name, description, DeviceName(operand.device()));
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
  std::vector<Mend> cures = FindCures(c);
  Mend cure = cures.empty() ? Mend{} : std::move(cures.front());
  Explanation explanation;
  explanation.message = Conflict(c);
  std::string story = Provenance(stray.history);
  if (!cure.cause.empty()) absl::StrAppend(&story, story.empty() ? "It " : " and ", cure.cause);
  if (!story.empty()) absl::StrAppend(&explanation.message, "\n", story, ".");
  if (evidence.statement) explanation.source = evidence.statement->text;
  explanation.hint = std::move(cure.hint);
  explanation.edit = std::move(cure.edit);
  explanation.origin = stray.history.made;
  for (size_t i = 1; i < cures.size(); ++i)
    explanation.lesser_fixes.push_back({cures[i].hint, cures[i].edit});
  return explanation;
}

Explanation ExplainWriteToArray(const Stray& target, const StrayEvidence& evidence,
                                const std::vector<Piece>& gpu_arguments) {
  Explanation explanation;
  explanation.message =
      absl::StrCat(Conflict({target, evidence}),
                   "\nIt shares its memory with an array, which a write to a copy on the "
                   "GPU would not reach.");
  explanation.origin = target.history.made;
  if (!evidence.statement) return explanation;
  explanation.source = evidence.statement->text;
  if (gpu_arguments.empty()) return explanation;
  explanation.hint = MoveEach(*evidence.statement, gpu_arguments, ".cpu()");
  explanation.edit = evidence.statement->Replace();
  return explanation;
}

Explanation PreferCureOfIndexed(Explanation index, Explanation indexed) {
  if (!indexed.edit) return index;
  // The first sentence of each states the same conflict.
  const size_t story = std::min(indexed.message.find('\n'), indexed.message.size());
  indexed.message =
      index.message.substr(0, index.message.find('\n')) + indexed.message.substr(story);
  absl::StrReplaceAll({{"\nIt ", "\nThe indexed tensor "}}, &indexed.message);
  indexed.lesser_fixes.push_back({index.hint, index.edit});
  indexed.lesser_fixes.insert(indexed.lesser_fixes.end(), index.lesser_fixes.begin(),
                              index.lesser_fixes.end());
  return indexed;
}

Explanation ExplainArrayOperand(const TensorFacts& tensor, const StrayEvidence& evidence) {
  const auto on_device = [&](const std::string& array) {
    return absl::StrFormat("%s.as_tensor(%s, device=%s)", evidence.torch, array, evidence.device);
  };
  Explanation explanation;
  explanation.message = absl::StrFormat(
      "%s is on %s, but %s is a numpy array in host memory.",
      evidence.anchor.empty() ? "The tensor" : evidence.anchor, DeviceName(tensor.place.device),
      evidence.name.empty() ? "the other operand" : evidence.name);
  if (const auto& statement = evidence.statement) {
    explanation.source = statement->text;
    if (evidence.operand && !evidence.torch.empty()) {
      explanation.hint =
          statement->With(*evidence.operand, on_device(statement->Text(*evidence.operand)));
      explanation.edit = statement->Replace();
    }
  }
  return explanation;
}

}  // namespace devguard

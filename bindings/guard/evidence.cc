#include "bindings/guard/evidence.h"

#include "bindings/guard/cures.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/tensors.h"
#include "guard/base/format.h"
#include "guard/fix/text_edits.h"
#include "guard/rules/cpu_argument.h"
#include "guard/rules/missing_device.h"

namespace devguard {
namespace {

// Fills the structs of the two evidence.h files in guard/ from the dataclasses of the same names.
struct Reader {
#define FIELD(name) Read(object.attr(#name), value.name)

  template <typename T>
  static void Read(py::handle object, T& value) {
    if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(object.cast<int>());
    } else {
      value = object.cast<T>();
    }
  }
  static void Read(py::handle object, std::string& value) { value = Utf8(object); }
  template <typename T>
  static void Read(py::handle object, std::optional<T>& value) {
    if (!object.is_none()) Read(object, value.emplace());
  }
  template <typename T>
  static void Read(py::handle object, std::vector<T>& value) {
    for (const py::handle item : object) Read(item, value.emplace_back());
  }
  static void Read(py::handle object, Piece& value) { FIELD(begin), FIELD(end), FIELD(primary); }
  static void Read(py::handle object, Excerpt& value) {
    FIELD(file), FIELD(line), FIELD(last_line), FIELD(text);
  }
  static void Read(py::handle object, SourceCall& value) {
    FIELD(excerpt), FIELD(whole), FIELD(callee), FIELD(function), FIELD(receiver), FIELD(arguments),
        FIELD(keywords), FIELD(device);
  }
  static void Read(py::handle object, SourceAssignment& value) {
    FIELD(excerpt), FIELD(target), FIELD(value), FIELD(in_constructor), FIELD(device);
  }
  static void Read(py::handle object, Entry& value) {
    FIELD(kind), FIELD(excerpt), FIELD(name), FIELD(device), FIELD(values), FIELD(replaced),
        FIELD(call);
    FIELD(holder), FIELD(line), FIELD(leads);
  }
  static void Read(py::handle object, StrayEvidence& value) {
    FIELD(entries), FIELD(torch), FIELD(description), FIELD(is_training),
        FIELD(buffer_would_be_overwritten), FIELD(is_forked);
    FIELD(statement), FIELD(before), FIELD(operand), FIELD(holder), FIELD(name), FIELD(reference);
    FIELD(anchor), FIELD(device), FIELD(nn), FIELD(assignment), FIELD(placed), FIELD(discarded);
  }
  static void Read(py::handle object, CallEvidence& value) {
    FIELD(statement), FIELD(call), FIELD(earlier), FIELD(literal), FIELD(literal_piece),
        FIELD(default_device), FIELD(calls_torch);
  }
  static void Read(py::handle object, CopyEvidence& value) {
    FIELD(statement), FIELD(call), FIELD(receiver_call), FIELD(rebound);
  }
  static void Read(py::handle object, Edit& value) {
    FIELD(file), FIELD(line), FIELD(last_line), FIELD(insert);
  }
  static void Read(py::handle object, Explanation& value) {
    FIELD(source), FIELD(message), FIELD(hint), FIELD(edit);
  }
  static void Read(py::handle object, HostValue& value) {
    FIELD(whole), FIELD(tensor), FIELD(sequence), FIELD(detach), FIELD(dtype);
  }
  static void Read(py::handle object, HostReadEvidence& value) {
    FIELD(statement), FIELD(name), FIELD(goes_back_to_torch), FIELD(returned), FIELD(values);
  }

#undef FIELD
};

// `ask` calls into Python.
template <typename Evidence>
Evidence CollectFrom(absl::FunctionRef<py::object()> ask) {
  Evidence evidence{};
  const bool collected = TryExplaining([&] {
    const InsideGuard inside;
    Reader::Read(ask(), evidence);
  });
  return collected ? evidence : Evidence{};
}

template <typename Evidence, typename Signature, typename... Arguments>
Evidence Collect(const Callback<Signature>& callback, const Stack& stack,
                 const Arguments&... arguments) {
  if (stack.to_site == 0) return {};
  return CollectFrom<Evidence>(
      [&] { return callback(ToPython(stack), stack.to_site - 1, arguments...); });
}

py::object ToPython(ExpressionId id) { return SpanOf(id); }
using devguard::ToPython;

ExpressionId DiscardedMove(const Origin& origin, Device destination) {
  if (!origin.moves) return kNowhere;
  const Move& last = origin.moves->back();
  return last.discarded && last.target == destination ? last.expression : kNowhere;
}

}  // namespace

StrayEvidence CollectStrayEvidence(const Stack& stack, const Suspect& stray, py::handle anchor,
                                   Device destination) {
  const Origin* known = FindOrigin(stray.place);
  const Origin origin = known == nullptr ? Origin{} : *known;
  return Collect<StrayEvidence>(python.stray_evidence, stack, stray.value, ToPython(stray.position),
                                anchor, DeviceName(destination), ToPython(origin.placed),
                                ToPython(DiscardedMove(origin, destination)), ToPython(origin.made),
                                stray.written);
}

std::vector<Piece> CollectGpuArguments(const Stack& stack,
                                       const std::vector<Call::Position>& positions) {
  if (stack.to_site != 1) return {};
  return CollectFrom<std::vector<Piece>>([&] {
    py::list wanted;
    for (const Call::Position position : positions) wanted.append(ToPython(position));
    return python.gpu_arguments(ToPython(stack.frames.front()), wanted);
  });
}

Explanation ExplainTensor(const Stack& stack, const char* function, const char* argument,
                          const Suspect& stray, py::handle anchor, Device destination) {
  Operand operand{torch.api.describe(Unwrap(stray.value.ptr())), argument};
  operand.destination = destination;
  Suspect located = stray;
  located.place = operand.tensor.place;
  const StrayEvidence evidence = CollectStrayEvidence(stack, located, anchor, destination);
  return ExplainStray(
      {function, operand, !anchor.is_none(), HistoryOf(located.place, stack.expression)}, evidence);
}

Explanation ExplainTensorInTraceback(py::handle frames, size_t site, const char* function,
                                     py::handle stray, Device destination) {
  const InsideGuard inside;
  Operand operand{torch.api.describe(Unwrap(stray.ptr())), ""};
  operand.destination = destination;
  const Origin* known = FindOrigin(operand.tensor.place);
  const Origin origin = known == nullptr ? Origin{} : *known;
  StrayEvidence evidence;
  Reader::Read(
      python.stray_evidence(frames, site, stray, py::str(), py::none(), DeviceName(destination),
                            ToPython(origin.placed), ToPython(DiscardedMove(origin, destination)),
                            ToPython(origin.made), false),
      evidence);
  return ExplainStray({function, operand, true, HistoryOf(operand.tensor.place, kNowhere)},
                      evidence);
}

void AddEdits(Rule rule, const Site& site, Explanation& explanation) {
  if (!explanation.edits.empty()) return;
  const auto read = [](const Edit& edit) {
    std::vector<std::string> lines;
    TryExplaining([&] {
      const InsideGuard inside;
      for (const py::bytes& line :
           python.editable_lines(Text(edit.file), edit.line, edit.last_line))
        lines.emplace_back(line);
    });
    return lines;
  };
  DeriveEdits(rule, site, read, explanation);
}

Explanation ReadExplanation(py::handle hint) {
  Explanation explanation;
  Reader::Read(hint, explanation);
  return explanation;
}

Explanation ExplainFault(const Stack& stack, const CallFault& fault) {
  const auto evidence =
      Collect<CallEvidence>(python.call_evidence, stack, fault.earlier_function(), fault.literal());
  return fault.rule() == Rule::kCpuArgument ? ExplainCpuArgument(fault, evidence)
                                            : ExplainMissingDevice(fault, evidence);
}

HostReadEvidence CollectHostReadEvidence(const Stack& stack, py::handle tensor) {
  return Collect<HostReadEvidence>(python.host_read_evidence, stack, tensor);
}

CopyEvidence CollectCopyEvidence(ExpressionId expression) {
  return CollectFrom<CopyEvidence>([&] { return python.copy_evidence(ToPython(expression)); });
}

Explanation CollectExplanation(const Stack& stack, py::handle explain) {
  return Collect<Explanation>(python.adapter_hint, stack, explain);
}

std::optional<Excerpt> ExcerptBefore(const Stack& stack) {
  return Collect<std::optional<Excerpt>>(python.excerpt_before, stack);
}

std::string SourceAtSite(const Stack& stack) { return StatementText(stack.expression); }

}  // namespace devguard

#include "bindings/evidence.h"

#include "bindings/tensors.h"
#include "bindings/tracking.h"
#include "guard/core/words.h"

namespace devguard {
namespace {

// Fills the structs of guard/core/evidence.h from the dataclasses of the same names.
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
  static void Read(py::handle object, std::string& value) {
    value = py::bytes(object.attr("encode")("utf-8", "replace"));
  }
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
  static void Read(py::handle object, StrayEvidence& value) {
    FIELD(statement), FIELD(before), FIELD(operand), FIELD(holder), FIELD(name), FIELD(reference);
    FIELD(anchor), FIELD(device), FIELD(nn), FIELD(assignment), FIELD(placed), FIELD(discarded);
  }
  static void Read(py::handle object, CallEvidence& value) {
    FIELD(statement), FIELD(call), FIELD(earlier), FIELD(literal), FIELD(literal_piece);
  }
  static void Read(py::handle object, CopyEvidence& value) {
    FIELD(statement), FIELD(use), FIELD(whole), FIELD(tensor), FIELD(other), FIELD(loop),
        FIELD(iterated);
    FIELD(call), FIELD(receiver_call), FIELD(rebindable), FIELD(assignment), FIELD(cause);
    FIELD(chained), FIELD(stays_in_torch), FIELD(loader);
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
    FIELD(statement), FIELD(name), FIELD(values);
  }

#undef FIELD
};

template <typename Evidence, typename... Arguments>
Evidence Collect(const char* module, const char* function, const Stack& stack,
                 const Arguments&... arguments) {
  Evidence evidence;
  const bool collected = stack.to_site > 0 && TryExplaining([&] {
                           const Inside inside;
                           Reader::Read(PythonFunction(module, function)(
                                            ToPython(stack), stack.to_site - 1, arguments...),
                                        evidence);
                         });
  return collected ? evidence : Evidence{};
}

py::object ToPython(SpotId id) {
  if (id == kNowhere) return py::none();
  const SiteTable& sites = Runtime::Get().sites();
  const Spot& spot = sites.spot(id);
  const Site& site = sites.site(spot.site);
  return py::make_tuple(site.file, site.line, spot.end_line, spot.column, spot.end_column);
}

SpotId DiscardedMove(const Origin& origin, Device destination) {
  if (!origin.moves) return kNowhere;
  const Move& last = origin.moves->back();
  return last.discarded && last.target == destination ? last.spot : kNowhere;
}

}  // namespace

StrayEvidence CollectStrayEvidence(const Stack& stack, const Suspect& stray, py::handle anchor,
                                   Device destination) {
  const Origin* known = FindOrigin(stray.place);
  const Origin origin = known == nullptr ? Origin{} : *known;
  const py::object position = stray.position.keyword != nullptr
                                  ? py::reinterpret_borrow<py::object>(stray.position.keyword)
                                  : py::int_(stray.position.index);
  return Collect<StrayEvidence>("stray_evidence", "collect", stack, stray.value, position, anchor,
                                DeviceName(destination), ToPython(origin.placed),
                                ToPython(DiscardedMove(origin, destination)));
}

Explanation ExplainTensor(const Stack& stack, const char* function, const char* argument,
                          const Suspect& stray, py::handle anchor, Device destination) {
  Operand operand{torch.api.describe(Unwrap(stray.value.ptr())), argument};
  operand.destination = destination;
  Suspect located = stray;
  located.place = operand.tensor.place;
  const StrayEvidence evidence = CollectStrayEvidence(stack, located, anchor, destination);
  return ExplainStray({function, operand, !anchor.is_none(), HistoryOf(located.place, stack.spot)},
                      evidence);
}

Explanation ExplainFault(const Stack& stack, const CallFault& fault) {
  return ExplainCall(fault, Collect<CallEvidence>("call_evidence", "collect", stack,
                                                  fault.earlier_function(), fault.literal()));
}

HostReadEvidence CollectHostReadEvidence(const Stack& stack, py::handle tensor) {
  return Collect<HostReadEvidence>("host_evidence", "collect", stack, tensor);
}

CopyEvidence CollectCopyEvidence(SpotId spot, SpotId cause) {
  CopyEvidence evidence;
  const bool collected = TryExplaining([&] {
    const Inside inside;
    Reader::Read(PythonFunction("copy_evidence", "collect")(ToPython(spot), ToPython(cause)),
                 evidence);
  });
  return collected ? evidence : CopyEvidence{};
}

Explanation CollectExplanation(const Stack& stack, py::handle explain) {
  return Collect<Explanation>("adapters.incidents", "explain_at", stack, explain);
}

std::optional<Excerpt> ExcerptBefore(const Stack& stack) {
  return Collect<std::optional<Excerpt>>("copy_evidence", "excerpt_before", stack);
}

std::string SourceAtSite(const Stack& stack) {
  return Collect<std::string>("source", "statement_text", stack);
}

}  // namespace devguard

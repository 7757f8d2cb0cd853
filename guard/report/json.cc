// The report's format. Each type lists its fields once, for writing and for reading.
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "guard/report/report.h"
#include "guard/timeline/trace_file.h"

namespace devguard {
namespace {

using Json = nlohmann::ordered_json;

#define FIELD(name) field(#name, value.name)
#define FIELDS_OF(Type)     \
  template <typename Field> \
  void Fields(Type& value, const Field& field)

FIELDS_OF(Site) { FIELD(file), FIELD(line), FIELD(function); }
FIELDS_OF(Edit) { FIELD(file), FIELD(line), FIELD(last_line), FIELD(insert); }
FIELDS_OF(Fix) { FIELD(hint), FIELD(edit); }
FIELDS_OF(TextEdit) {
  FIELD(file), FIELD(line), FIELD(column), FIELD(end_line), FIELD(end_column), FIELD(text),
      FIELD(source), FIELD(safe), FIELD(proved);
}
FIELDS_OF(Gap) { FIELD(part), FIELD(reason); }
FIELDS_OF(Witness) { FIELD(process), FIELD(rank), FIELD(gpu), FIELD(task), FIELD(count); }
FIELDS_OF(Process) {
  FIELD(host), FIELD(pid), FIELD(rank), FIELD(worker), FIELD(gpu), FIELD(bytes),
      FIELD(blocked_seconds);
}
FIELDS_OF(CloseUpSpan) { FIELD(lane), FIELD(begin_seconds), FIELD(seconds), FIELD(place); }
FIELDS_OF(TimelineSummary) { FIELD(file), FIELD(records), FIELD(lost_records), FIELD(picture); }
FIELDS_OF(MemoryLine) { FIELD(site), FIELD(bytes), FIELD(tensors), FIELD(allocated_bytes); }
FIELDS_OF(MemorySample) {
  FIELD(seconds), FIELD(step), FIELD(allocated_bytes), FIELD(reserved_bytes);
}
FIELDS_OF(MemorySummary) { FIELD(peak_bytes), FIELD(lines), FIELD(lines_step), FIELD(samples); }
FIELDS_OF(Explanation) {
  FIELD(origin), FIELD(source), FIELD(message), FIELD(hint), FIELD(edit), FIELD(outcome),
      FIELD(known);
  FIELD(inside), FIELD(further_fixes), FIELD(cause), FIELD(edits), FIELD(alternatives);
  FIELD(other_site);
}
FIELDS_OF(Finding) {
  FIELD(rule), FIELD(action), FIELD(site);
  Fields(value.explanation, field);
  FIELD(count), FIELD(bytes), FIELD(cost_seconds), FIELD(saving_seconds), FIELD(lost_seconds);
  FIELD(witnesses);
}
FIELDS_OF(LibraryLine) {
  FIELD(site), FIELD(count), FIELD(bytes), FIELD(blocked_seconds), FIELD(lost_seconds);
}
FIELDS_OF(Transfer) {
  FIELD(site), FIELD(kind), FIELD(count), FIELD(bytes), FIELD(blocked_seconds), FIELD(gpu_seconds);
  FIELD(kernel_wait_seconds), FIELD(copy_seconds), FIELD(idle_seconds);
  FIELD(lost_seconds), FIELD(in_loop), FIELD(in_training), FIELD(inside);
}
FIELDS_OF(Report) {
  FIELD(mode), FIELD(simulated), FIELD(run_seconds), FIELD(processes), FIELD(transfers);
  FIELD(steps), FIELD(timeline), FIELD(memory), FIELD(unavailable);
  FIELD(findings);  // Findings come last, so that more can be appended to a saved report.
}

#undef FIELDS_OF
#undef FIELD

constexpr std::pair<const char* (*)(Rule), int> Spellings(Rule /*type*/) {
  return {RuleName, kRuleCount};
}
constexpr std::pair<const char* (*)(Action), int> Spellings(Action /*type*/) {
  return {ActionName, 3};
}
constexpr std::pair<const char* (*)(Mode), int> Spellings(Mode /*type*/) { return {ModeName, 4}; }
constexpr std::pair<const char* (*)(TransferKind), int> Spellings(TransferKind /*type*/) {
  return {TransferKindName, kTransferKinds};
}

template <typename T>
concept Plain = std::is_arithmetic_v<T> || std::is_same_v<T, std::string>;

template <typename T>
Json Write(const T& value) {
  if constexpr (Plain<T>) {
    return value;
  } else if constexpr (std::is_enum_v<T>) {
    return Spellings(value).first(value);
  } else if constexpr (requires { value.has_value(); }) {
    return value ? Write(*value) : Json();
  } else if constexpr (requires { value.begin(); }) {
    Json array = Json::array();
    for (const auto& item : value) array.push_back(Write(item));
    return array;
  } else {
    Json object = Json::object();
    if constexpr (std::is_same_v<T, Report>) object["schema"] = Report::kSchema;
    Fields(const_cast<T&>(value),
           [&](const char* name, const auto& member) { object[name] = Write(member); });
    if constexpr (std::is_same_v<T, Finding>) {
      object["severity"] = value.Severity();
      object["ranks"] = value.Ranks();
    }
    return object;
  }
}

// A field that is absent keeps its default, so that older reports stay readable.
template <typename T>
void Read(const Json& json, T& value) {
  if constexpr (Plain<T>) {
    value = json.get<T>();
  } else if constexpr (std::is_enum_v<T>) {
    const auto [name, count] = Spellings(value);
    int index = 0;
    while (index < count && json.get<std::string>() != name(static_cast<T>(index))) ++index;
    if (index == count) throw std::invalid_argument("the name " + json.dump() + " is unknown");
    value = static_cast<T>(index);
  } else if constexpr (requires { value.has_value(); }) {
    if (!json.is_null()) Read(json, value.emplace());
  } else if constexpr (requires { value.begin(); }) {
    for (const Json& item : json.get_ref<const Json::array_t&>()) Read(item, value.emplace_back());
  } else {
    if constexpr (std::is_same_v<T, Finding> || std::is_same_v<T, Transfer>)
      json.at("site"), json.at(std::is_same_v<T, Finding> ? "rule" : "kind");
    if (!json.is_object())
      throw std::invalid_argument(
          absl::StrCat("an object was expected in place of a ", json.type_name()));
    Fields(value, [&](const char* name, auto& member) {
      if (const auto found = json.find(name); found != json.end()) Read(*found, member);
    });
    if constexpr (std::is_same_v<T, Finding>)
      value.explanation.is_silent =
          value.rule == Rule::kGraphCapture && json.value("severity", "") == "warning";
  }
}

// A guess at why text is not JSON: a report starts with its schema.
absl::Status Unparsable(absl::string_view text) {
  if (text.find_first_not_of(" \t\r\n") == absl::string_view::npos)
    return absl::DataLossError("it is empty");
  const bool ours = text.substr(0, 32).find("\"schema\"") != absl::string_view::npos;
  return absl::DataLossError(ours ? "the report is truncated or damaged"
                                  : "it is not a devguard report");
}

}  // namespace

std::string JsonString(absl::string_view text) {
  return Json(std::string(text))
      .dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

std::string ToJson(const Report& report) {
  return Write(report).dump(1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

std::string ToJson(const Finding& finding) {
  return Write(finding).dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

Explanation ExplanationFromJson(absl::string_view text) {
  Explanation explanation;
  Read(Json::parse(text.begin(), text.end()), explanation);
  return explanation;
}

absl::StatusOr<Report> FromJson(absl::string_view text) {
  // Copying a value recurses, so depth is limited first.
  constexpr int kMaxDepth = 16;
  bool too_deep = false;
  const auto watch = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    return !(too_deep |= depth > kMaxDepth);
  };
  const Json json = Json::parse(text.begin(), text.end(), watch, /*allow_exceptions=*/false);
  if (json.is_discarded() && !too_deep) return Unparsable(text);
  if (too_deep || !json.is_object() || !json.contains("findings") || !json.contains("transfers") ||
      !json.value("schema", Json()).is_number_integer()) {
    return absl::InvalidArgumentError("it is not a devguard report");
  }
  if (json["schema"] > Report::kSchema) {
    return absl::FailedPreconditionError(absl::StrCat("it has schema ", json["schema"].dump(),
                                                      ", and this devguard reads up to ",
                                                      Report::kSchema, ". Upgrade devguard"));
  }
  Report report;
  try {
    Read(json, report);
  } catch (const std::exception& failure) {
    return absl::DataLossError(absl::StrCat("the report is damaged: ", failure.what()));
  }
  return report;
}

}  // namespace devguard

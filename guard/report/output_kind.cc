#include "guard/report/output_kind.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "guard/base/printable.h"
#include "guard/base/replace_file.h"

namespace devguard {
namespace {

struct OutputKindRow {
  absl::string_view name;
  absl::string_view noun;
  // How such a file is recognized: its first character, and either of two texts near its start.
  char opening;
  absl::string_view marks[2];
  absl::string_view extensions[2];
};

// In the order of the enum. A baseline has findings too, so it comes before the report.
constexpr OutputKindRow kOutputKinds[] = {
    {"baseline", "baseline", '{', {R"("baseline":)"}, {".json"}},
    {"sarif", "SARIF log", '{', {"sarif-2.1.0.json"}, {".sarif", ".json"}},
    {"timeline", "timeline", '[', {R"("epoch_us":)"}, {".json"}},
    {"report", "report", '{', {R"("findings":)", R"("run_seconds":)"}, {".json"}},
    {"page", "page", '<', {"<title>devguard report"}, {".html", ".htm"}},
};

const OutputKindRow& RowOfKind(OutputKind kind) { return kOutputKinds[static_cast<int>(kind)]; }

std::string StartOfFile(const std::string& path) {
  std::string start(4096, '\0');
  std::ifstream file(path);
  start.resize(file.read(start.data(), std::ssize(start)).gcount());
  // Reports are also read in UTF-16, and after a byte order mark.
  std::erase(start, '\0');
  return start.erase(0, start.find_first_not_of(" \t\r\n\xEF\xBB\xBF\xFE\xFF"));
}

const OutputKindRow* KindStartingWith(const std::string& start) {
  for (const OutputKindRow& row : kOutputKinds) {
    for (const absl::string_view mark : row.marks) {
      if (start.starts_with(row.opening) && !mark.empty() && absl::StrContains(start, mark))
        return &row;
    }
  }
  return nullptr;
}

// What the file is, if it has to stay. Otherwise empty.
std::string WhatWouldBeLost(const OutputKindRow& row, const std::string& path) {
  namespace fs = std::filesystem;
  if (IsStreamPath(path)) return "";
  std::error_code error;
  const auto extension_of = [](const fs::path& name) {
    return absl::AsciiStrToLower(name.extension().string());
  };
  const std::string extension = extension_of(fs::weakly_canonical(path, error));
  if (extension == ".py" || extension_of(path) == ".py") return "a Python file";
  if (fs::file_size(path, error) == 0 || error) return "";
  const std::string start = StartOfFile(path);
  if (start.starts_with("#!")) return "a program";
  if (const OutputKindRow* found = KindStartingWith(start))
    return found == &row ? "" : absl::StrCat("a ", found->noun);
  // Another name of the same file may be a program's.
  const bool fits = !extension.empty() && std::ranges::count(row.extensions, extension) > 0 &&
                    fs::hard_link_count(path, error) == 1;
  return fits ? "" : "a file that devguard has not written";
}

absl::Status CannotWriteOutput(OutputKind kind, const std::string& path, absl::string_view why) {
  return absl::FailedPreconditionError(
      absl::StrCat("cannot write the ", RowOfKind(kind).noun, " to ", path, ": ", why));
}

absl::Status OutputError(OutputKind kind, const std::string& path, int error) {
  if (error == 0) return absl::OkStatus();
  return CannotWriteOutput(
      kind, path,
      absl::StrCat(std::strerror(error),
                   ". Set it to a file in a folder that exists and that you can write to."));
}

absl::Status CheckNothingIsLost(OutputKind kind, const std::string& path) {
  const std::string lost = WhatWouldBeLost(RowOfKind(kind), path);
  if (lost.empty()) return absl::OkStatus();
  return CannotWriteOutput(
      kind, path,
      absl::StrCat("it is ", lost, ". Give the ", RowOfKind(kind).noun, " a name of its own."));
}

}  // namespace

absl::StatusOr<OutputKind> ParseOutputKind(absl::string_view name) {
  const auto* row = std::ranges::find(kOutputKinds, name, &OutputKindRow::name);
  if (row == std::end(kOutputKinds))
    return absl::InvalidArgumentError(absl::StrCat("there is no output called ", name));
  return static_cast<OutputKind>(row - kOutputKinds);
}

absl::Status CheckOutputFile(OutputKind kind, const std::string& path) {
  const absl::Status status = CheckNothingIsLost(kind, path);
  return status.ok() ? OutputError(kind, path, TestReplacing(path)) : status;
}

absl::Status WriteOutputFile(OutputKind kind, const std::string& path, absl::string_view text,
                             const std::string& model) {
  if (absl::Status status = CheckNothingIsLost(kind, path); !status.ok()) return status;
  const std::string content = kind == OutputKind::kPage ? Printable(text) : PrintableJson(text);
  return OutputError(kind, path, ReplaceFile(path, content, model));
}

}  // namespace devguard

#include "guard/core/words.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <mutex>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace devguard {
namespace {

size_t EditDistance(absl::string_view from, absl::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

std::map<std::string, std::string>& FileNames() {
  static auto* const names = new std::map<std::string, std::string>;
  return *names;
}

std::mutex file_names_mutex;

}  // namespace

std::string DeviceName(Device device) {
  switch (device.type) {
    case Device::kCpu:
      return "cpu";
    case Device::kCuda:
      return device.index < 0 ? "cuda" : absl::StrCat("cuda:", int{device.index});
    case Device::kMeta:
      return "meta";
    case Device::kOther:
      break;
  }
  return "another accelerator";
}

std::string Describe(const TensorFacts& tensor) {
  const int shown = std::min(tensor.dims, TensorFacts::kMaxDims);
  return absl::StrCat(tensor.dtype_name, "[",
                      absl::StrJoin(tensor.sizes, tensor.sizes + shown, ", "),
                      shown < tensor.dims ? ", ...]" : "]");
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1000) return absl::StrCat(bytes, " B");
  double value = static_cast<double>(bytes) / 1000;
  for (const char* unit : {"kB", "MB", "GB"}) {
    if (value < 1000) return absl::StrFormat("%.1f %s", value, unit);
    value /= 1000;
  }
  return absl::StrFormat("%.1f TB", value);
}

std::string FormatSeconds(double seconds) {
  return seconds < 1 ? absl::StrFormat("%.2f ms", seconds * 1000)
                     : absl::StrFormat("%.2f s", seconds);
}

std::string Plural(int64_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string ShortPath(absl::string_view file) {
  std::error_code error;
  const std::string folder = std::filesystem::current_path(error).string();
  const std::string name = KnownName(file);
  return error ? name : absl::StrCat(absl::StripPrefix(name, folder + "/"));
}

std::string RelativePath(const std::string& file, const std::string& root) {
  const std::filesystem::path path(file);
  return path.is_absolute() ? path.lexically_relative(root).string() : file;
}

std::string BareCode(absl::string_view source) {
  std::string bare;
  for (const absl::string_view line : absl::StrSplit(source, '\n')) {
    for (const char letter : line.substr(0, line.find('#'))) {
      if (!absl::ascii_isspace(letter)) bare += letter == '\'' ? '"' : letter;
    }
  }
  return bare;
}

void NameFile(const std::string& file, const std::string& name) {
  const std::lock_guard lock(file_names_mutex);
  FileNames()[file] = name;
}

std::string KnownName(absl::string_view file) {
  const std::string path = absl::StrCat(file);
  const std::lock_guard lock(file_names_mutex);
  const auto found = FileNames().find(path);
  return found == FileNames().end() ? path : found->second;
}

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string FileAndLine(absl::string_view file, int line) {
  return absl::StrCat(ShortPath(file), ":", line);
}

std::string Normalize(absl::string_view text) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
}

absl::Status UnknownWord(absl::string_view what, absl::string_view word,
                         const std::vector<std::string>& valid) {
  const std::string typed = Normalize(word);
  const std::string& nearest = *std::min_element(
      valid.begin(), valid.end(), [&](const std::string& a, const std::string& b) {
        return EditDistance(typed, a) < EditDistance(typed, b);
      });
  return absl::InvalidArgumentError(
      absl::StrFormat("unknown %s '%s'. Did you mean '%s'? Valid: %s.", what, typed, nearest,
                      absl::StrJoin(valid, ", ")));
}

}  // namespace devguard

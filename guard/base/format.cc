#include "guard/base/format.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "guard/base/suggestions.h"

namespace devguard {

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

absl::StatusOr<int64_t> ParseBytes(absl::string_view text) {
  constexpr std::pair<absl::string_view, double> kUnits[] = {
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  const std::string plain = absl::StrReplaceAll(Normalize(text), {{" ", ""}, {"_", ""}});
  const size_t digits = plain.find_last_of("0123456789.") + 1;
  double number = 0;
  for (const auto& [unit, factor] : kUnits) {
    if (plain.substr(digits) != unit || !absl::SimpleAtod(plain.substr(0, digits), &number))
      continue;
    if (number >= 0 && number * factor < 0x1p62) return std::llround(number * factor);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("'", text, "' is not a size. Write one like 4096, '1.5 MB' or '64 KiB'."));
}

std::string FormatSeconds(double seconds) {
  return seconds < 1 ? absl::StrFormat("%.2f ms", seconds * 1000)
                     : absl::StrFormat("%.2f s", seconds);
}

std::string Plural(int64_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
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

}  // namespace devguard

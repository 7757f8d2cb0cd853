#include "guard/base/printable.h"

#include <bit>

#include "absl/strings/str_format.h"

namespace devguard {
namespace {

struct CodePoint {
  uint32_t value;
  size_t bytes;
};

// A byte that is not UTF-8, as in some file names, stands for itself. Terminals may read it so.
CodePoint FirstCodePoint(absl::string_view text) {
  const auto lead = static_cast<uint8_t>(text.front());
  const auto bytes = static_cast<size_t>(std::countl_one(lead));
  if (bytes < 2 || bytes > 4 || bytes > text.size()) return {lead, 1};
  uint32_t value = lead & (0x7FU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xC0) != 0x80) return {lead, 1};
    value = value << 6 | (next & 0x3F);
  }
  return {value, bytes};
}

bool IsControlCharacter(uint32_t value) {
  return (value < 0x20 && value != '\n' && value != '\t') || (value >= 0x7F && value <= 0x9F) ||
         (value >= 0x202A && value <= 0x202E) || (value >= 0x2066 && value <= 0x2069);
}

std::string ReplaceControlCharacters(absl::string_view text, std::string (*spell)(uint32_t)) {
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    const auto [value, bytes] = FirstCodePoint(text);
    if (IsControlCharacter(value)) {
      result += spell(value);
    } else {
      result.append(text.data(), bytes);
    }
    text.remove_prefix(bytes);
  }
  return result;
}

}  // namespace

std::string Printable(absl::string_view text) {
  return ReplaceControlCharacters(text, [](uint32_t) { return std::string("\uFFFD"); });
}

std::string PrintableJson(absl::string_view json) {
  return ReplaceControlCharacters(json,
                                  [](uint32_t value) { return absl::StrFormat("\\u%04x", value); });
}

}  // namespace devguard

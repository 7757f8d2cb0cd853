#include "guard/timeline/trace_merge.h"

#include <cmath>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace devguard {
namespace {

// TraceFile writes one event a line. Discarded for any other line.
nlohmann::json ParseEvent(absl::string_view line) {
  line = absl::StripSuffix(absl::StripSuffix(line, "\r"), ",");
  return nlohmann::json::parse(line.begin(), line.end(), nullptr, /*allow_exceptions=*/false);
}

// The first event says when the trace's clock began.
std::optional<int64_t> ReadEpoch(const std::string& path) {
  std::ifstream file(path);
  std::string head(4096, '\0');
  file.read(head.data(), std::ssize(head));
  const size_t begin = head.find('\n') + 1;
  const nlohmann::json first = ParseEvent(head.substr(begin, head.find('\n', begin) - begin));
  const nlohmann::json::json_pointer epoch("/args/epoch_us");
  if (!first.is_object() || !first.contains(epoch) || !first[epoch].is_number_integer())
    return std::nullopt;
  return first[epoch].get<int64_t>();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> MergeTraces(const std::vector<std::string>& inputs,
                                                     const std::string& output) {
  std::vector<std::string> complaints;
  std::vector<std::pair<std::string, int64_t>> traces;
  int64_t start = INT64_MAX;
  for (const std::string& path : inputs) {
    if (const std::optional<int64_t> epoch = ReadEpoch(path)) {
      traces.emplace_back(path, *epoch);
      start = std::min(start, *epoch);
    } else {
      complaints.push_back(
          absl::StrCat("cannot read ", path, ": it is missing, or no devguard timeline"));
    }
  }
  std::ofstream merged(output);
  const char* separator = "\n";
  merged << "[";
  int process = 0;
  for (const auto& [path, epoch] : traces) {
    ++process;  // Two hosts may have had the same pid.
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      nlohmann::json event = ParseEvent(line);
      if (!event.is_object() || !event["tid"].is_number_integer()) continue;
      event["pid"] = process;
      event["tid"] = int64_t{process} * 10'000 + event["tid"].get<int64_t>() % 10'000;
      if (event.contains("ts") && event["ts"].is_number())
        event["ts"] =
            std::round((event["ts"].get<double>() + static_cast<double>(epoch - start)) * 1000) /
            1000;
      merged << std::exchange(separator, ",\n") << event.dump(-1, ' ', /*ensure_ascii=*/true);
    }
  }
  if (!(merged << "\n]\n" << std::flush))
    return absl::DataLossError(absl::StrCat("cannot write ", output, ": ", std::strerror(errno)));
  return complaints;
}

}  // namespace devguard

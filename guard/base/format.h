// Sizes, times, tensors and code as text.
#ifndef DEVGUARD_GUARD_BASE_FORMAT_H_
#define DEVGUARD_GUARD_BASE_FORMAT_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "guard/abi/tensor_facts.h"

namespace devguard {

std::string DeviceName(Device device);            // "cuda:0"
std::string Describe(const TensorFacts& tensor);  // "float32[2, 4]"
std::string FormatBytes(int64_t bytes);           // "1.5 MB"
std::string FormatSeconds(double seconds);        // "12.0 ms"
std::string Plural(int64_t count, absl::string_view noun);

// "1.5 MB", "64KiB" or "100".
absl::StatusOr<int64_t> ParseBytes(absl::string_view text);

// Source code without comments, white space and the choice of quotes, which formatters change.
std::string BareCode(absl::string_view source);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_FORMAT_H_

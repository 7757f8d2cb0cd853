// The table of rules. A row holds the enumerator and then the fields of RuleRow.
#ifndef DEVGUARD_GUARD_BASE_RULE_TABLE_H_
#define DEVGUARD_GUARD_BASE_RULE_TABLE_H_

#include <bitset>
#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace devguard {

#define DEVGUARD_FAULT_RULES(ROW)                                                                  \
  ROW(kHostRead, "host-read", "error", "GPU data reaches host code",                               \
      "A tensor or array on the GPU is passed to numpy or to other code that reads host memory.",  \
      "Copy it to the host first: .cpu() in torch, .get() in CuPy, .to_numpy() in cuDF.")          \
  ROW(kMixedDevices, "mixed-devices", "error", "Operands on different devices",                    \
      "One operation gets operands, gradients or optimizer state from different devices.",         \
      "Move the stray tensor with .to(device) where it is made. In a module, use "                 \
      "register_buffer.")                                                                          \
  ROW(kCpuArgument, "cpu-argument", "error", "An argument on the wrong device",                    \
      "Lengths, a generator, RNG state or data to pin are not where the call needs them.",         \
      "Keep lengths, RNG state and data to pin on the CPU. Make a generator where it draws.")      \
  ROW(kMissingDevice, "missing-device", "error", "A device that is not available",                 \
      "The program uses an absent GPU, a checkpoint from one, meta weights, or CUDA after a "      \
      "fork.",                                                                                     \
      "Choose the device at run time, pass map_location to torch.load, load meta weights before "  \
      "use, and start GPU workers with spawn.")                                                    \
  ROW(kMissingBackend, "missing-backend", "error", "A library built without CUDA",                 \
      "A CPU build of DGL is given a graph or features on the GPU.",                               \
      "Install a CUDA build of DGL that fits your torch, or keep the graph on the CPU.")           \
  ROW(kMissingLibrary, "missing-library", "error", "An absent or mismatched CUDA library",         \
      "A CUDA library or the driver is missing, or has another version than the framework needs.", \
      "Run 'devguard doctor', which tells a wrong version from a wrong path.")                     \
  ROW(kAsyncRace, "async-race", "warning", "A race with a non-blocking copy",                      \
      "The host reads the result, or overwrites the source, of a copy that may still be running.", \
      "Synchronize the copy's stream before the access, or drop non_blocking=True.")               \
  ROW(kStreamRace, "stream-race", "warning", "A race between streams",                             \
      "Two streams touch the same GPU memory, one of them writes, and nothing orders them.",       \
      "Call wait_stream before the later access, or record_stream before the tensor is freed.")    \
  ROW(kStaleGraph, "stale-graph", "warning", "A CUDA graph replays what has changed",              \
      "A replay uses memory or a value that has been freed, replaced or changed since the "        \
      "capture, or overwrites a result that is still wanted.",                                     \
      "Keep the graph's tensors alive, feed them with copy_(), and clone its results.")            \
  ROW(kGraphCapture, "graph-capture", "error", "Work that a CUDA graph cannot hold",               \
      "A sync, a blocking copy, a draw on the CPU or another stream's kernel is made during a "    \
      "capture.",                                                                                  \
      "Move that work out of the capture, or keep it on the GPU and on the captured stream.")      \
  ROW(kMovedLeaf, "moved-leaf", "warning", "A moved tensor gets no gradient",                      \
      "A move with .to() made a non-leaf of a tensor that was meant to get gradients.",            \
      "Make the tensor on its device, or move it before it requires grad.")                        \
  ROW(kCpuFallback, "cpu-fallback", "warning", "A framework runs on the CPU",                      \
      "A framework cannot use the GPU, and runs on the CPU or refuses to use CUDA.",               \
      "Run 'devguard doctor' for the cause, and install a CUDA build that fits the driver.")       \
  ROW(kPartitionOrder, "partition-order", "warning", "Partitioning reorders rows",                 \
      "Dask sorts a frame by its index, so its rows no longer line up with other arrays.",         \
      "Pass sort=False to from_pandas or from_cudf.")                                              \
  ROW(kSharedGpu, "shared-gpu", "warning", "Processes share a GPU while another idles",            \
      "Ranks or workers on one host compute on the same GPU, although they can see an idle one.",  \
      "Call torch.cuda.set_device with the local rank, or start one Dask worker for each GPU.")    \
  ROW(kDeviceAssert, "device-assert", "error", "A value that a kernel asserts on",                 \
      "An index, label or probability is out of range, or another error ends the CUDA context.",   \
      "Bring the value into range, or enlarge what it indexes. For labels to skip, use "           \
      "ignore_index.")                                                                             \
  ROW(kOutOfMemory, "out-of-memory", "error", "The GPU is full",                                   \
      "An allocation on the GPU fails, and the program does not handle the error.",                \
      "Free what holds the memory, evaluate under torch.no_grad(), or use a smaller batch.")

// An expression gets at most one piece of advice, from the first of these rules that applies.
#define DEVGUARD_ADVICE_RULES(ROW)                                                               \
  ROW(kRoundTrip, "round-trip", "advice", "A download that is uploaded again",                   \
      "Data is copied to the host, and then straight back to the GPU.",                          \
      "Drop the .cpu() and compute on the GPU.")                                                 \
  ROW(kBuiltOnHost, "built-on-host", "advice", "A tensor is built on the host and uploaded",     \
      "A factory such as zeros or arange runs on the CPU, and its result is copied to the GPU.", \
      "Pass device= to the factory.")                                                            \
  ROW(kRepeatedUpload, "repeated-upload", "advice", "The same data is uploaded repeatedly",      \
      "A line copies the same bytes to the GPU again and again.",                                \
      "Upload it once and keep the copy, for example with register_buffer.")                     \
  ROW(kWidenedUpload, "widened-upload", "advice", "Data is widened before its upload",           \
      "A cast to a wider type on the host makes the following upload larger than it need be.",   \
      "Upload first, and cast on the GPU.")                                                      \
  ROW(kPageableCopy, "pageable-copy", "advice", "A large copy without pinned memory",            \
      "Copies of 1 MB or more use pageable host memory, which is slower and blocks the host.",   \
      "Use pin_memory, and copy with non_blocking=True.")                                        \
  ROW(kSyncInLoop, "sync-in-loop", "advice", "A wait for the GPU on every step",                 \
      "A call of .item(), a mask, a condition or synchronize() blocks the host in a loop.",      \
      "Keep the value on the GPU, and read it once after the loop.")

// Advice that is not about time, and is given while the program runs.
#define DEVGUARD_MEMORY_RULES(ROW)                                                  \
  ROW(kMemoryGrowth, "memory-growth", "advice", "GPU memory rises with every step", \
      "A variable keeps the tensors, or the autograd graph, of every step.",        \
      "Keep only what is needed: detach it, or move it to the CPU.")

#define DEVGUARD_ENUMERATOR(id, ...) id,
enum class Rule : uint8_t {
  DEVGUARD_FAULT_RULES(DEVGUARD_ENUMERATOR) DEVGUARD_ADVICE_RULES(DEVGUARD_ENUMERATOR)
      DEVGUARD_MEMORY_RULES(DEVGUARD_ENUMERATOR)
};
#undef DEVGUARD_ENUMERATOR

#define DEVGUARD_RULE(id, ...) Rule::id,
inline constexpr Rule kFaultRules[] = {DEVGUARD_FAULT_RULES(DEVGUARD_RULE)};
inline constexpr Rule kAdviceRules[] = {DEVGUARD_ADVICE_RULES(DEVGUARD_RULE)};
inline constexpr Rule kMemoryRules[] = {DEVGUARD_MEMORY_RULES(DEVGUARD_RULE)};
#undef DEVGUARD_RULE
inline constexpr int kRuleCount =
    std::size(kFaultRules) + std::size(kAdviceRules) + std::size(kMemoryRules);

struct RuleRow {
  const char* name;
  const char* severity;
  // GitHub shows these three beside a SARIF result, and requires them. Plain text, not Markdown.
  const char* title;
  const char* description;
  const char* help;
};
const RuleRow& RowOf(Rule rule);
inline const char* RuleName(Rule rule) { return RowOf(rule).name; }
inline const char* SeverityName(Rule rule) { return RowOf(rule).severity; }
absl::StatusOr<Rule> ParseRule(absl::string_view name);

inline bool IsAdvice(Rule rule) { return rule >= kAdviceRules[0]; }
// Other findings are told as they occur.
inline bool IsWordedAtExit(Rule rule) { return IsAdvice(rule) && rule < kMemoryRules[0]; }
// The position of an advice rule in kAdviceRules.
constexpr size_t AdviceIndex(Rule rule) {
  return static_cast<size_t>(rule) - std::size(kFaultRules);
}

using RuleSet = std::bitset<32>;
inline bool Has(RuleSet rules, Rule rule) { return rules[static_cast<size_t>(rule)]; }

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_RULE_TABLE_H_

// How a rule takes part in the program's calls, without the code that runs them knowing it. The
// rules are listed in bindings/module/observer_table.cc. Everything here needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_OBSERVERS_H_
#define DEVGUARD_BINDINGS_GUARD_OBSERVERS_H_

#include <cstdint>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "bindings/cpython/python_error.h"
#include "bindings/cpython/trampolines.h"
#include "guard/history/lineage.h"
#include "guard/process/record_transfer.h"

namespace devguard {

// A copy between a CPU tensor and a GPU that the ledger has seen.
struct TensorCopy {
  PyObject* host_tensor;
  PyObject* gpu_tensor;
  TensorFacts host;
  Device gpu;
  bool download;
  Lineage lineage;  // Of an upload's source, as it was before this copy.
  Caller caller;
  LatestCopy call;  // The call to CUDA that made it.
};

// An error that has reached the top of the program.
struct UncaughtError {
  std::string text;
  std::string note;   // The one that devguard has already added, if any.
  py::handle frames;  // Of its traceback, as the callbacks take them.
  size_t position;    // Of the site among them.
  ExpressionId expression;
};

// Every member is optional.
struct Observer {
  // Adds functions to the _native module.
  void (*bind)(py::module_& module) = nullptr;
  // Hooks functions of torch. It runs before the remaining operators get the common hook.
  void (*install)() = nullptr;

  // After .to() or its kin has put a tensor on another device, and the program keeps the result.
  void (*on_move)(PyObject* source, PyObject* result, const Caller& caller) = nullptr;
  void (*on_copy)(const TensorCopy& copy) = nullptr;
  // After `data`, a CPU tensor, an array or a list, has been copied into a GPU tensor.
  void (*on_upload)(PyObject* data, PyObject* tensor, const Caller& caller) = nullptr;
  void (*on_cast_to_index)(PyObject* source, PyObject* result) = nullptr;  // On a GPU.
  // After an operator, once the step counter's alarm is due. It has to set the next one.
  void (*on_alarm)() = nullptr;
  // Before a report, after a change of the options, and inside a block that begins or ends.
  void (*catch_up)() = nullptr;
  // With the call's exception set. Returns a result in its place, or else null.
  PyObject* (*rescue)(const Call& call) = nullptr;
  // The same, but it has to leave an exception set.
  void (*on_failure)(const Call& call) = nullptr;
  // Returns a note for the error, or nothing.
  std::string (*on_uncaught)(const UncaughtError& uncaught) = nullptr;
  void (*at_exit)() = nullptr;
  // Before a repair touches operands on the host that torch's own call would have left alone.
  void (*before_repair)(const Call& call) = nullptr;
  // Before a finding is sent to another process.
  void (*before_report)() = nullptr;

  // These four return false, with an exception set, to make the call fail.
  bool (*before_replay)(PyObject* graph) = nullptr;
  bool (*before_backward)(const Call& call) = nullptr;
  // These two run only while the observer has asked for calls with SetInterest().
  bool (*before_call)(Call& call) = nullptr;
  bool (*after_call)(const Call& call, PyObject* result) = nullptr;
};

inline absl::Span<const Observer* const> observers;

// The functions of the observers that have this member. Going through all observers each time would
// touch a cache line of each.
template <auto kMember>
[[gnu::always_inline]] inline const auto& ListenersOf() {
  using Function = std::remove_cvref_t<decltype(Observer{}.*kMember)>;
  static const auto listeners = [] {
    absl::InlinedVector<Function, 4> found;
    for (const Observer* observer : observers) {
      if (observer->*kMember != nullptr) found.push_back(observer->*kMember);
    }
    return found;
  }();
  return listeners;
}

template <auto kMember, typename... Arguments>
[[gnu::always_inline]] inline void Notify(Arguments&&... arguments) {
  for (const auto listener : ListenersOf<kMember>()) listener(arguments...);
}

// Each step costs the program's correct calls more, so ask for no more than is needed.
enum class Interest : uint8_t { kNothing, kWrites, kEveryCall };
void SetInterest(const Observer& observer, Interest interest);
bool IsInterested(const Observer& observer);

// A bit for each observer that has any interest, and in the upper half one for each that wants
// every call. A correct call tests only this word.
inline uint64_t interests = 0;
inline constexpr int kMaxObservers = 32;
inline bool AnyWantsEveryCall() { return interests >> kMaxObservers != 0; }

// These stop at the first observer that returns false.
bool NotifyBeforeCall(Call& call);
bool NotifyAfterCall(const Call& call, PyObject* result);
bool NotifyBeforeBackward(const Call& call);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_OBSERVERS_H_

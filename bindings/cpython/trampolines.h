// Swaps the C pointer inside a builtin or a type slot. The Python object keeps its identity, so
// TorchScript and torch.compile still recognise it. Installing hooks and running them both need the
// GIL.
#ifndef DEVGUARD_BINDINGS_CPYTHON_TRAMPOLINES_H_
#define DEVGUARD_BINDINGS_CPYTHON_TRAMPOLINES_H_

#include <Python.h>

#include <utility>

#include "absl/types/span.h"

namespace devguard {

class Call;
using Interceptor = PyObject* (*)(const Call& call);

// Never freed.
struct alignas(64) Hook {
  enum Convention : uint8_t {
    kNoArguments,
    kOne,
    kTuple,
    kTupleAndDict,
    kVector,
    kVectorAndNames,
    kSetItem,
    kSetter
  };

  // What it does with its operands' data.
  // kExports hands it to Python without an operator. kUnknown is any function of torch.ops.
  enum Access : uint8_t { kNoData, kReads, kExports, kWrites, kUnknown };
  // Whether a refusal can leave something behind: writes, or random numbers that were drawn.
  enum Traces : uint8_t { kNotLookedUp, kLeavesNone, kMayLeaveSome };
  // Every convention passes at most four words in registers, and ignores those beyond its own.
  using Function = PyObject* (*)(PyObject*, void*, void*, void*);

  void* original = nullptr;
  Interceptor interceptor = nullptr;
  Interceptor inner = nullptr;  // The interceptor that an adapter's own has wrapped.
  PyObject* rescue = nullptr;   // The adapter's function.
  // Runs before all else. It returns false, with an exception set, to make the call fail.
  bool (*before)(const Call& call) = nullptr;
  const char* name = "";
  Convention convention = kNoArguments;
  Access access = kNoData;
  Traces traces = kNotLookedUp;
  bool plain = false;  // Unless it fails, its interceptor only runs it and tracks the result.
  bool only_on_failure = false;      // Unless it fails, its interceptor only runs it.
  bool is_constant_factory = false;  // A factory that needs no data.
  bool fills_result = false;         // Unlike empty(), it writes all of a tensor that it makes.
  bool random = false;
  bool copies = false;               // Its result is its first tensor, perhaps on another device.
  bool accepts_any_devices = false;  // See AcceptsAnyDevices().
  bool sees_host_results = false;    // Although plain, its interceptor gets each CPU result.
  bool is_subscript = false;         // Tensor.__getitem__.
  bool was_repaired = false;
  bool takes_host_data = false;  // See TakesHostArguments().
  uint8_t row = 0;               // In a table of `before` or of the interceptor.
};

class Call {
 public:
  Call(Hook& hook, PyObject* self, void* first, void* second, void* third)
      : hook_(hook), self_(self), words_{first, second, third} {}

  // Calls the original. A slot's status becomes None or null.
  [[gnu::always_inline]] PyObject* Run() const {
    if (std::exchange(finished_, false)) return result_;
    if (hook_.convention >= Hook::kSetItem) [[unlikely]] {
      const auto slot = reinterpret_cast<int (*)(PyObject*, void*, void*)>(hook_.original);
      return slot(self_, words_[0], words_[1]) == 0 ? Py_NewRef(Py_None) : nullptr;
    }
    return reinterpret_cast<Hook::Function>(hook_.original)(self_, words_[0], words_[1], words_[2]);
  }

  // The original has already run, and the next Run() only returns its result.
  Call& Finished(PyObject* result) {
    finished_ = true;
    result_ = result;
    return *this;
  }
  bool finished() const { return finished_; }

  // The same call with another argument, or another tuple of them.
  Call With(PyObject* first) const { return {hook_, self_, first, words_[1], words_[2]}; }
  // Runs it with another first argument, whatever its convention.
  PyObject* RunWithFirst(PyObject* argument) const;
  PyObject* tuple() const { return static_cast<PyObject*>(words_[0]); }

  Hook& hook() const { return hook_; }
  PyObject* self() const { return self_; }

  [[gnu::always_inline]] absl::Span<PyObject* const> positional() const {
    const auto* words = reinterpret_cast<PyObject* const*>(words_);
    switch (hook_.convention) {
      case Hook::kNoArguments:
        break;
      case Hook::kOne:
      case Hook::kSetter:
        return {words, words[0] == nullptr ? 0U : 1U};
      case Hook::kSetItem:
        return {words, words[1] == nullptr ? 1U : 2U};
      case Hook::kTuple:
      case Hook::kTupleAndDict:
        if (words[0] == nullptr) break;
        return {&PyTuple_GET_ITEM(words[0], 0), static_cast<size_t>(PyTuple_GET_SIZE(words[0]))};
      case Hook::kVector:
      case Hook::kVectorAndNames:
        return {static_cast<PyObject* const*>(words_[0]), reinterpret_cast<size_t>(words_[1])};
    }
    return {};
  }

  // Where an argument stands in the call.
  struct Position {
    static constexpr int kSelf = -1;
    int index = kSelf;
    PyObject* keyword = nullptr;
  };

  // Calls visit(argument, position) for self and each argument.
  template <typename Visit>
  void ForEachArgument(const Visit& visit) const {
    if (self_ != nullptr) visit(self_, Position{});
    const absl::Span<PyObject* const> arguments = positional();
    int index = 0;
    for (PyObject* argument : arguments) visit(argument, Position{index++});
    if (hook_.convention == Hook::kTupleAndDict && words_[1] != nullptr) {
      PyObject* keyword = nullptr;
      PyObject* value = nullptr;
      for (Py_ssize_t at = 0;
           PyDict_Next(static_cast<PyObject*>(words_[1]), &at, &keyword, &value) != 0;) {
        visit(value, Position{index, keyword});
      }
    } else if (hook_.convention == Hook::kVectorAndNames && words_[2] != nullptr) {
      auto* names = static_cast<PyObject*>(words_[2]);
      for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); ++i) {
        visit(arguments.data()[arguments.size() + i], Position{index, PyTuple_GET_ITEM(names, i)});
      }
    }
  }

  int64_t begin_ns = 0;  // Set while builds are being timed.

 private:
  mutable bool finished_ = false;
  PyObject* result_ = nullptr;
  Hook& hook_;
  PyObject* self_;
  void* words_[3];
};

// Where every trampoline leads. The layer above defines it. No C++ exception gets past it.
PyObject* Enter(PyObject* self, void* first, void* second, void* third, Hook& hook);

// The C definition behind a builtin function or method. Null for anything else.
PyMethodDef* DefinitionOf(PyObject* callable);

// These return the hook, also if it was there before, and throw if no trampoline is left.
Hook& HookDefinition(PyMethodDef& definition, const char* name, Interceptor interceptor);
Hook& HookPointer(void** pointer, Hook::Convention convention, const char* name,
                  Interceptor interceptor);

// Hooks the builtin that `owner` has under this name. Returns null if it has none.
Hook* HookIfPresent(PyObject* owner, const char* name, Interceptor interceptor);

// Hooks a slot of `type`, and the copies of it in subclasses and in the wrapper called `name`.
using SlotFinder = void** (*)(PyTypeObject* type);
Hook& HookSlot(PyTypeObject* type, SlotFinder find, Hook::Convention convention, const char* name,
               Interceptor interceptor);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_CPYTHON_TRAMPOLINES_H_

#include "bindings/cpython/trampolines.h"

#include <pybind11/pybind11.h>

#include <array>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace devguard {
namespace {

// A C function pointer carries no data, so each hook needs a function of its own.
constexpr size_t kFunctions = 3072;
constexpr size_t kStatusSlots = 32;

std::array<Hook, kFunctions + kStatusSlots> hooks;

template <size_t kIndex>
PyObject* Function(PyObject* self, void* first, void* second, void* third) {
  return Enter(self, first, second, third, hooks[kIndex]);
}

template <size_t kIndex>
int StatusSlot(PyObject* self, void* first, void* second) {
  PyObject* result = Enter(self, first, second, nullptr, hooks[kFunctions + kIndex]);
  Py_XDECREF(result);
  return result == nullptr ? -1 : 0;
}

template <size_t... kIndices>
constexpr auto Functions(std::index_sequence<kIndices...> /*indices*/) {
  return std::array<decltype(&Function<0>), kFunctions>{&Function<kIndices>...};
}

template <size_t... kIndices>
constexpr auto StatusSlots(std::index_sequence<kIndices...> /*indices*/) {
  return std::array<decltype(&StatusSlot<0>), kStatusSlots>{&StatusSlot<kIndices>...};
}

struct Pool {
  size_t functions = 0;
  size_t status_slots = 0;
  absl::flat_hash_map<void*, Hook*> by_trampoline;
  // Aliases such as torch.mm and torch.spmm compare equal because they share a C function, and so
  // do the thousands of pybind11 functions in torch.ops.
  absl::flat_hash_map<std::tuple<void*, Interceptor, int>, void*> by_original;

  static Pool& Get() {
    static auto* const pool = new Pool;
    return *pool;
  }

  std::pair<void*, Hook*> Take(Hook::Convention convention) {
    static constexpr auto kFunctionTable = Functions(std::make_index_sequence<kFunctions>());
    static constexpr auto kStatusTable = StatusSlots(std::make_index_sequence<kStatusSlots>());
    if (functions == kFunctions || status_slots == kStatusSlots) {
      throw std::length_error("this torch has more functions than devguard has trampolines");
    }
    if (convention >= Hook::kSetItem) {
      const size_t index = status_slots++;
      return {reinterpret_cast<void*>(kStatusTable[index]), &hooks[kFunctions + index]};
    }
    const size_t index = functions++;
    return {reinterpret_cast<void*>(kFunctionTable[index]), &hooks[index]};
  }
};

hashfunc stock_hash = nullptr;

// CPython hashes a builtin by its C pointer. Without this, a hooked function would vanish from
// every dict and set that already holds it, such as torch's table of decompositions.
Py_hash_t HashAsOriginal(PyObject* object) {
  const auto& function = *reinterpret_cast<PyCFunctionObject*>(object);
  const auto& hooked = Pool::Get().by_trampoline;
  const auto found = hooked.find(reinterpret_cast<void*>(function.m_ml->ml_meth));
  if (found == hooked.end()) return stock_hash(object);
  PyMethodDef definition = *function.m_ml;
  definition.ml_meth = reinterpret_cast<PyCFunction>(found->second->original);
  PyCFunctionObject unhooked = function;
  unhooked.m_ml = &definition;
  return stock_hash(reinterpret_cast<PyObject*>(&unhooked));
}

// A slot's wrappers, such as __hash__, keep a copy of it, and classes made later copy theirs.
void RetargetWrappers(PyTypeObject* type, void* original, void* replacement) {
  const pybind11::object members =
      pybind11::handle(reinterpret_cast<PyObject*>(type)).attr("__dict__");
  for (const pybind11::handle member : members.attr("values")()) {
    if (!Py_IS_TYPE(member.ptr(), &PyWrapperDescr_Type)) continue;
    void*& wrapped = reinterpret_cast<PyWrapperDescrObject*>(member.ptr())->d_wrapped;
    if (wrapped == original) wrapped = replacement;
  }
}

Hook::Convention ConventionOf(int flags) {
  const bool keywords = (flags & METH_KEYWORDS) != 0;
  if ((flags & METH_FASTCALL) != 0) return keywords ? Hook::kVectorAndNames : Hook::kVector;
  if ((flags & METH_VARARGS) != 0) return keywords ? Hook::kTupleAndDict : Hook::kTuple;
  return (flags & METH_O) != 0 ? Hook::kOne : Hook::kNoArguments;
}

void SpreadToSubclasses(PyTypeObject* type, SlotFinder find, void* original, void* trampoline) {
  auto* as_object = reinterpret_cast<PyObject*>(type);
  for (const auto subclass : pybind11::handle(reinterpret_cast<PyObject*>(&PyType_Type))
                                 .attr("__subclasses__")(pybind11::handle(as_object))) {
    auto* subtype = reinterpret_cast<PyTypeObject*>(subclass.ptr());
    if (void** slot = find(subtype); *slot == original) *slot = trampoline;
    SpreadToSubclasses(subtype, find, original, trampoline);
  }
}

}  // namespace

PyObject* Call::RunWithFirst(PyObject* argument) const {
  if (hook_.convention == Hook::kOne || hook_.convention >= Hook::kSetItem)
    return With(argument).Run();
  const bool is_vector =
      hook_.convention == Hook::kVector || hook_.convention == Hook::kVectorAndNames;
  std::vector<PyObject*> arguments;
  ForEachArgument([&](PyObject* given, Position position) {
    if (position.index != Position::kSelf && (is_vector || position.keyword == nullptr))
      arguments.push_back(arguments.empty() ? argument : given);
  });
  if (is_vector) return Call(hook_, self_, arguments.data(), words_[1], words_[2]).Run();
  const pybind11::tuple tuple(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) tuple[i] = pybind11::handle(arguments[i]);
  return With(tuple.ptr()).Run();
}

PyMethodDef* DefinitionOf(PyObject* callable) {
  PyMethodDef* definition = nullptr;
  if (PyInstanceMethod_Check(callable)) callable = PyInstanceMethod_GET_FUNCTION(callable);
  if (PyCFunction_Check(callable)) {
    definition = reinterpret_cast<PyCFunctionObject*>(callable)->m_ml;
  } else if (Py_IS_TYPE(callable, &PyMethodDescr_Type)) {
    definition = reinterpret_cast<PyMethodDescrObject*>(callable)->d_method;
  }
  // All types share the definition of __new__, and METH_METHOD takes a fifth word.
  const bool hookable = definition != nullptr && (definition->ml_flags & METH_METHOD) == 0 &&
                        std::strcmp(definition->ml_name, "__new__") != 0;
  return hookable ? definition : nullptr;
}

Hook& HookPointer(void** pointer, Hook::Convention convention, const char* name,
                  Interceptor interceptor) {
  Pool* pool = &Pool::Get();
  if (!pool->by_trampoline.contains(*pointer)) {
    void*& trampoline = pool->by_original[{*pointer, interceptor, convention}];
    if (trampoline == nullptr) {
      const auto [fresh, hook] = pool->Take(convention);
      *hook = {
          .original = *pointer, .interceptor = interceptor, .name = name, .convention = convention};
      pool->by_trampoline[fresh] = hook;
      trampoline = fresh;
    }
    *pointer = trampoline;
  }
  return *pool->by_trampoline[*pointer];
}

Hook& HookDefinition(PyMethodDef& definition, const char* name, Interceptor interceptor) {
  if (stock_hash == nullptr) {
    stock_hash = std::exchange(PyCFunction_Type.tp_hash, HashAsOriginal);
    RetargetWrappers(&PyCFunction_Type, reinterpret_cast<void*>(stock_hash),
                     reinterpret_cast<void*>(HashAsOriginal));
  }
  return HookPointer(reinterpret_cast<void**>(&definition.ml_meth),
                     ConventionOf(definition.ml_flags), name, interceptor);
}

Hook* HookIfPresent(PyObject* owner, const char* name, Interceptor interceptor) {
  const pybind11::object member = pybind11::getattr(owner, name, pybind11::none());
  // numpy wraps its functions for __array_function__.
  PyMethodDef* definition = DefinitionOf(pybind11::getattr(member, "__wrapped__", member).ptr());
  return definition != nullptr ? &HookDefinition(*definition, name, interceptor) : nullptr;
}

Hook& HookSlot(PyTypeObject* type, SlotFinder find, Hook::Convention convention, const char* name,
               Interceptor interceptor) {
  void** slot = find(type);
  Hook& hook = HookPointer(slot, convention, name, interceptor);
  SpreadToSubclasses(type, find, hook.original, *slot);
  RetargetWrappers(type, hook.original, *slot);
  return hook;
}

}  // namespace devguard

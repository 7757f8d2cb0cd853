// libdevguard.so. It enters every child process, so it links nothing but libc, starts no thread
// and does nothing unless the process holds a Python interpreter that has yet to start.
//
// It adds a built-in module named sitecustomize, which `site` imports at start-up. That module
// runs _devguard/preload.py, found beside this library.
#define Py_LIMITED_API 0x030B0000  // For the layout of PyModuleDef; nothing is linked.
#include <Python.h>
#include <dlfcn.h>

#include <climits>
#include <cstdlib>

namespace {

#define PYTHON_API(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_DEFAULT, #name))

constexpr int kMultipleInterpretersSlot = 3;  // Python 3.12 and newer.
constexpr int kOwnGilSupported = 2;
constexpr unsigned long kPython312 = 0x030C0000;

constexpr char kBootstrap[] =
    "import os, _frozen_importlib_external as external\n"
    "__file__ = os.path.join(os.path.dirname(library), 'preload.py')\n"
    "exec(external.SourceFileLoader(__name__, __file__).get_code(__name__))\n";

char library[PATH_MAX];

int Execute(PyObject* module) {
  PyObject* path = PYTHON_API(PyUnicode_DecodeFSDefault)(library);
  if (path == nullptr || PYTHON_API(PyModule_AddObject)(module, "library", path) != 0) return -1;
  PyObject* code = PYTHON_API(Py_CompileString)(kBootstrap, "<devguard>", Py_file_input);
  if (code == nullptr) return -1;
  PyObject* globals = PYTHON_API(PyModule_GetDict)(module);
  PyObject* result = PYTHON_API(PyEval_EvalCode)(code, globals, globals);
  PYTHON_API(Py_DecRef)(code);
  PYTHON_API(Py_DecRef)(result);
  return result == nullptr ? -1 : 0;
}

PyModuleDef_Slot slots[3];
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "sitecustomize", nullptr, 0, nullptr, slots, nullptr, nullptr, nullptr};

PyObject* Initialize() { return PYTHON_API(PyModuleDef_Init)(&definition); }

[[gnu::constructor]] void Start() {
  // Python 3.11 is the first with Py_Version. Free-threaded builds lay objects out differently.
  const auto* version = static_cast<const unsigned long*>(dlsym(RTLD_DEFAULT, "Py_Version"));
  const bool supported = version != nullptr && dlsym(RTLD_DEFAULT, "_Py_DecRefShared") == nullptr;
  dlerror();  // The program must not find these lookups' error.
  // Adding a built-in module to a running interpreter is fatal.
  if (!supported || PYTHON_API(Py_IsInitialized)() != 0) return;

  // Resolved now: the name may be relative, and the program may change directory.
  Dl_info self;
  if (dladdr(library, &self) == 0 || realpath(self.dli_fname, library) == nullptr) return;
  slots[0] = {Py_mod_exec, reinterpret_cast<void*>(&Execute)};
  if (*version >= kPython312) {
    slots[1] = {kMultipleInterpretersSlot, reinterpret_cast<void*>(kOwnGilSupported)};
  }
  PYTHON_API(PyImport_AppendInittab)("sitecustomize", &Initialize);
}

}  // namespace

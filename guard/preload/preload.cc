// libdevguard.so. It enters every child process, so it links nothing but libc, starts no thread
// and does nothing unless the process holds a Python interpreter that has yet to start, or
// libtorch.
//
// To Python it adds a built-in module named sitecustomize, which `site` imports at start-up and
// which runs preload.py. For a C++ program it loads libdevguard_libtorch.so. Both lie beside it.
// In a Python that devguard cannot guard, preload.py only says so when a GPU library is imported.
#define Py_LIMITED_API 0x030B0000  // For the layout of PyModuleDef; nothing is linked.
#include <Python.h>
#include <dlfcn.h>
#include <unistd.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

#define PYTHON_API(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_DEFAULT, #name))

constexpr int kMultipleInterpretersSlot = 3;  // Python 3.12 and newer.
constexpr int kOwnGilSupported = 2;
constexpr unsigned long kPython312 = 0x030C0000;

constexpr char kBootstrap[] =
    "import _frozen_importlib_external as external\n"
    "exec(external.SourceFileLoader(__name__, __file__).get_code(__name__))\n";

char neighbour[PATH_MAX];

// Resolved now: the library's name may be relative, and the program may change directory.
bool FindNeighbour(const char* name) {
  Dl_info self;
  if (dladdr(neighbour, &self) == 0 || realpath(self.dli_fname, neighbour) == nullptr) return false;
  char* last = std::strrchr(neighbour, '/') + 1;
  std::snprintf(last, sizeof(neighbour) - (last - neighbour), "%s", name);
  return access(neighbour, R_OK) == 0;
}

bool Has(const char* symbol) {
  const bool found = dlsym(RTLD_DEFAULT, symbol) != nullptr;
  dlerror();  // The program must not find this lookup's error.
  return found;
}

int Execute(PyObject* module) {
  PyObject* path = PYTHON_API(PyUnicode_DecodeFSDefault)(neighbour);
  if (path == nullptr || PYTHON_API(PyModule_AddObject)(module, "__file__", path) != 0) return -1;
  PyObject* code = PYTHON_API(Py_CompileString)(kBootstrap, "<devguard>", Py_file_input);
  if (code == nullptr) return -1;
  PyObject* globals = PYTHON_API(PyModule_GetDict)(module);
  // Before Python 3.10, code does not inherit them.
  PYTHON_API(PyDict_SetItemString)(globals, "__builtins__", PYTHON_API(PyEval_GetBuiltins)());
  PyObject* result = PYTHON_API(PyEval_EvalCode)(code, globals, globals);
  PYTHON_API(Py_DecRef)(code);
  PYTHON_API(Py_DecRef)(result);
  return result == nullptr ? -1 : 0;
}

PyModuleDef_Slot slots[3];
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "sitecustomize", nullptr, 0, nullptr, slots, nullptr, nullptr, nullptr};

PyObject* Initialize() { return PYTHON_API(PyModuleDef_Init)(&definition); }

char once_name[] = "sitecustomize";

// Makes no module, because a free-threaded build lays its definition out differently, and turns
// the GIL on for a module without one. `site` ignores the error that there is no such module.
PyObject* RunOnce() {
  PyObject* name = PYTHON_API(PyUnicode_FromString)(once_name);
  // Python keeps only a pointer to the name, so later imports find the real module.
  once_name[0] = '_';
  PyObject* module = name == nullptr ? nullptr : PYTHON_API(PyModule_NewObject)(name);
  if (module != nullptr && Execute(module) == 0)
    PYTHON_API(PyErr_SetImportError)(name, name, nullptr);
  PYTHON_API(Py_DecRef)(name);
  return nullptr;
}

void EnterPython(bool supported) {
  // Adding a built-in module to a running interpreter is fatal.
  if (PYTHON_API(Py_IsInitialized)() != 0 || !FindNeighbour("preload.py")) return;
  if (!supported) {
    PYTHON_API(PyImport_AppendInittab)(once_name, &RunOnce);
    return;
  }
  slots[0] = {Py_mod_exec, reinterpret_cast<void*>(&Execute)};
  if (*PYTHON_API(Py_Version) >= kPython312) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    slots[1] = {kMultipleInterpretersSlot, reinterpret_cast<void*>(kOwnGilSupported)};
  }
  PYTHON_API(PyImport_AppendInittab)("sitecustomize", &Initialize);
}

[[gnu::constructor]] void Start() {
  // Py_Version came with Python 3.11, and only free-threaded builds have the other symbol.
  if (Has("Py_Version")) return EnterPython(/*supported=*/!Has("_Py_DecRefShared"));
  if (!Has("aoti_torch_abi_version") || !FindNeighbour("libdevguard_libtorch.so")) {
    if (Has("PyOS_FSPath")) EnterPython(/*supported=*/false);  // From Python 3.6.
    return;
  }
  if (dlopen(neighbour, RTLD_NOW | RTLD_LOCAL) == nullptr) {
    std::fprintf(stderr, "devguard: not guarding this program: %s\n", dlerror());
  }
}

}  // namespace

// libdevguard.so. It enters every child process, so it links nothing but libc, starts no thread
// and does nothing unless the process holds a Python interpreter that has yet to start, or
// libtorch.
//
// To Python it adds a built-in module named sitecustomize, which `site` imports at start-up and
// which runs preload.py. For a C++ program it loads libdevguard_libtorch.so. Both lie beside it.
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
  PyObject* result = PYTHON_API(PyEval_EvalCode)(code, globals, globals);
  PYTHON_API(Py_DecRef)(code);
  PYTHON_API(Py_DecRef)(result);
  return result == nullptr ? -1 : 0;
}

PyModuleDef_Slot slots[3];
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "sitecustomize", nullptr, 0, nullptr, slots, nullptr, nullptr, nullptr};

PyObject* Initialize() { return PYTHON_API(PyModuleDef_Init)(&definition); }

void EnterPython() {
  // Free-threaded builds lay objects out differently, and adding a built-in module to a running
  // interpreter is fatal.
  if (Has("_Py_DecRefShared") || PYTHON_API(Py_IsInitialized)() != 0 ||
      !FindNeighbour("preload.py"))
    return;
  slots[0] = {Py_mod_exec, reinterpret_cast<void*>(&Execute)};
  if (*PYTHON_API(Py_Version) >= kPython312) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    slots[1] = {kMultipleInterpretersSlot, reinterpret_cast<void*>(kOwnGilSupported)};
  }
  PYTHON_API(PyImport_AppendInittab)("sitecustomize", &Initialize);
}

[[gnu::constructor]] void Start() {
  if (Has("Py_Version")) return EnterPython();  // From Python 3.11.
  if (!Has("aoti_torch_abi_version") || !FindNeighbour("libdevguard_libtorch.so")) return;
  if (dlopen(neighbour, RTLD_NOW | RTLD_LOCAL) == nullptr) {
    std::fprintf(stderr, "devguard: not guarding this program: %s\n", dlerror());
  }
}

}  // namespace

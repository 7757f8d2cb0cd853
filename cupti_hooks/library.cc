#include "cupti_hooks/library.h"

#include <dlfcn.h>
#include <link.h>

#include <string>

#include "absl/strings/match.h"

namespace devguard {

const char* Cupti::Describe(CUptiResult result) const {
  const char* name = "an unknown error";
  GetResultString(result, &name);
  return name;
}

const Cupti* LoadedCupti() {
  static Cupti cupti;
  static bool complete = false;
  if (complete) return &cupti;
  std::string path;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        if (!absl::StrContains(library->dlpi_name, "/libcupti")) return 0;
        *static_cast<std::string*>(found) = library->dlpi_name;
        return 1;
      },
      &path);
  void* handle = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return nullptr;
#define DEVGUARD_RESOLVE(name)                                                       \
  cupti.name = reinterpret_cast<decltype(cupti.name)>(dlsym(handle, "cupti" #name)); \
  if (cupti.name == nullptr) return nullptr;
  DEVGUARD_CUPTI_FUNCTIONS(DEVGUARD_RESOLVE)
#undef DEVGUARD_RESOLVE
  cupti.handle = handle;
  complete = true;
  return &cupti;
}

}  // namespace devguard

#include "guard/driver/kernel_names.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <execinfo.h>

#include <array>
#include <memory>
#include <string>

#include "absl/container/node_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "guard/abi/locks.h"

namespace devguard {
namespace {

// Without its type, namespaces and parameters.
std::string BareKernelName(const char* symbol) {
  const std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  std::string name =
      absl::StrReplaceAll(plain ? plain.get() : symbol, {{"(anonymous namespace)", ""}});
  name = name.substr(0, name.find_first_of("<("));
  return name.substr(name.find_last_of(": ") + 1);
}

// The package of the innermost native frame that is not CUDA's or devguard's, or else its file.
std::string LaunchingLibrary() {
  constexpr absl::string_view kPackages = "-packages/";
  std::array<void*, 32> frames{};
  const int count = backtrace(frames.data(), frames.size());
  for (int i = 0; i < count; ++i) {
    Dl_info library{};
    if (dladdr(frames[i], &library) == 0) continue;
    const absl::string_view path = library.dli_fname;
    const absl::string_view file = path.substr(path.rfind('/') + 1);
    if (absl::StartsWith(file, "libcuda") || absl::StartsWith(file, "libcupti") ||
        absl::StrContains(path, "/_devguard/"))
      continue;
    // Triton compiles its launchers into a cache.
    if (absl::StrContains(path, "triton")) return "Triton";
    const size_t packages = path.rfind(kPackages);
    if (packages == absl::string_view::npos) return std::string(file);
    const absl::string_view inside = path.substr(packages + kPackages.size());
    return std::string(inside.substr(0, inside.find_first_of("/.")));
  }
  return "an unknown library";
}

}  // namespace

const char* NameKernel(const char* symbol) {
  static auto* const mutex = new Mutex;
  static auto* const names = new absl::node_hash_map<std::string, std::string>;
  if (symbol == nullptr) symbol = "with no name";
  std::unique_lock lock(*mutex);
  if (const auto known = names->find(symbol); known != names->end()) return known->second.c_str();
  lock.unlock();  // The loader has a lock of its own.
  std::string name = absl::StrCat(BareKernelName(symbol), " of ", LaunchingLibrary());
  lock.lock();
  return names->try_emplace(symbol, std::move(name)).first->second.c_str();
}

}  // namespace devguard

// A shared library in this process, and the slots through which it calls other libraries. This is
// the only place that reads the dynamic loader's tables.
#ifndef DEVGUARD_GUARD_IMPORT_SLOTS_LOADED_LIBRARY_H_
#define DEVGUARD_GUARD_IMPORT_SLOTS_LOADED_LIBRARY_H_

#include <link.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace devguard {

// These only ever grow.
struct LoadCounts {
  uint64_t loaded = 0;
  uint64_t unloaded = 0;

  static LoadCounts Now();
  friend bool operator==(const LoadCounts&, const LoadCounts&) = default;
};

struct Import {
  const char* name;
  void** slot;    // Null if the pointer is a variable, which the library may change.
  size_t symbol;  // Its index among the library's symbols.
  // The library takes the function's address, so it may hold a copy that no patch reaches.
  bool is_address;
};

class LoadedLibrary {
 public:
  // In the order of loading. Each needs Pin() before anything but its path and base is used.
  static std::vector<LoadedLibrary> All();

  // Waits until the library is fully loaded, and keeps it so while this object lives. Returns false
  // if it has gone.
  bool Pin();

  const std::string& path() const { return path_; }  // Empty for the program itself.
  uintptr_t base() const { return base_; }
  bool Contains(const void* address) const;

  void ForEachImport(absl::FunctionRef<void(const Import&)> visit) const;
  // The function that a call through the slot reaches, also if it has never been called. Null if
  // that is in doubt.
  void* TargetOf(const Import& import) const;
  // Other threads may be calling through the slot. Returns false if it cannot be written.
  bool Redirect(const Import& import, void* function) const;

  bool HasConstant(absl::string_view text) const;

 private:
  bool MappingHas(absl::string_view text) const;
  template <typename Entry>
  const Entry* Table(int64_t tag) const;
  uint64_t Value(int64_t tag) const;
  const char* VersionOf(const Import& import) const;

  std::string path_;
  uintptr_t base_ = 0;
  absl::Span<const Elf64_Phdr> segments_;
  const Elf64_Dyn* dynamic_ = nullptr;
  std::shared_ptr<void> handle_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_IMPORT_SLOTS_LOADED_LIBRARY_H_

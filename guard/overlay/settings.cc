#include "guard/overlay/settings.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace devguard::overlay {
namespace {

constexpr std::string_view kFilesFolder = "/files";

struct Settings {
  bool is_read = false;
  char private_root[PATH_MAX] = {};
  size_t size = 0;
  std::span<Record> records;
};
constinit Settings settings;

std::span<Record> ReadRecords(const char* name) {
  const Descriptor file(name, O_RDONLY);
  struct stat status {};
  if (!file.is_open() || Kernel(SYS_fstat, file.get(), &status) != 0) return {};
  void* mapped = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (mapped == MAP_FAILED) return {};
  const char* text = static_cast<const char*>(mapped);
  const size_t count = std::count(text, text + status.st_size, '\0');
  mapped = mmap(nullptr, count * sizeof(Record), PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return {};
  const std::span records(static_cast<Record*>(mapped), count);
  for (Record& record : records) {
    record = {static_cast<Record::Kind>(*text), text + 1};
    text += record.text.size() + 2;
  }
  return records;
}

// Runs at the latest as a constructor: before the program has threads or clears its environment.
// Until the variable appears, the process is outside a run.
[[gnu::constructor]] void ReadSettings() {
  if (settings.is_read || environ == nullptr) return;
  // Not getenv, which bash replaces with one that is not ready yet.
  const Path start(kRunVariable, "=");
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with(start.view())) continue;
    settings.is_read = true;
    const KeptErrno kept;
    const char* folder = *variable + start.size();
    const Path root(folder, kFilesFolder);
    std::memcpy(settings.private_root, root.c_str(), settings.size = root.size());
    settings.records = ReadRecords(Path(folder, "/settings").c_str());
    return;
  }
}

}  // namespace

std::string_view PrivateRoot() {
  if (!settings.is_read) ReadSettings();
  return {settings.private_root, settings.size};
}

std::string_view RunFolder() { return ParentOf(PrivateRoot()); }

std::span<const Record> Records() {
  if (!settings.is_read) ReadSettings();
  return settings.records;
}

bool StartsSharing(std::string_view path) {
  return std::ranges::any_of(Records(), [&](const Record& record) {
    return record.kind == Record::kShared
               ? path == record.text
               : record.kind == Record::kSharedPrefix && path.starts_with(record.text);
  });
}

void ApplyPatch(Path& file) {
  for (const Record& record : Records()) {
    if (record.kind == Record::kPatched && record.text == file.view())
      return file.Set(RunFolder(), "/patched", record.text);
  }
}

}  // namespace devguard::overlay

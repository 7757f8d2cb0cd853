#include "guard/base/paths.h"

#include <filesystem>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "guard/abi/locks.h"

namespace devguard {
namespace {

std::map<std::string, std::string>& FileNames() {
  static auto* const names = new std::map<std::string, std::string>;
  return *names;
}

Mutex file_names_mutex;

}  // namespace

std::string ShortPath(absl::string_view file) {
  std::error_code error;
  const std::string folder = std::filesystem::current_path(error).string();
  const std::string name = KnownName(file);
  // The package's name says where an installed file is.
  for (const std::string_view mark : {"/site-packages/", "/dist-packages/"}) {
    if (const size_t at = name.rfind(mark); at != std::string::npos)
      return name.substr(at + mark.size());
  }
  return error ? name : absl::StrCat(absl::StripPrefix(name, folder + "/"));
}

std::string FileAndLine(absl::string_view file, int line) {
  return absl::StrCat(ShortPath(file), ":", line);
}

std::string RelativePath(const std::string& file, const std::string& root) {
  const std::filesystem::path path(file);
  return path.is_absolute() ? path.lexically_relative(root).string() : file;
}

void NameFile(const std::string& file, const std::string& name) {
  const std::lock_guard lock(file_names_mutex);
  FileNames()[file] = name;
}

std::string KnownName(absl::string_view file) {
  const std::string path = absl::StrCat(file);
  const std::lock_guard lock(file_names_mutex);
  const auto found = FileNames().find(path);
  return found == FileNames().end() ? path : found->second;
}

}  // namespace devguard

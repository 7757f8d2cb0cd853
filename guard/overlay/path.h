// A path on the stack.
#pragma once

#include <algorithm>
#include <climits>
#include <cstring>
#include <string_view>

#include "guard/overlay/libc.h"

namespace devguard::overlay {

// The root folder is the empty path, so that "/" and a name can be appended to any folder.
class Path {
 public:
  Path() { text_[0] = '\0'; }
  template <typename... Parts>
  explicit Path(std::string_view first, Parts... others) {
    Set(first, others...);
  }

  template <typename... Parts>
  void Set(Parts... parts) {
    Shorten(0);
    Append(parts...);
  }

  template <typename... Parts>
  void Append(Parts... parts) {
    (AppendOne(parts), ...);
  }

  void AppendNumber(unsigned long number) {
    if (number >= 10) AppendNumber(number / 10);
    const char digit = static_cast<char>('0' + number % 10);
    AppendOne({&digit, 1});
  }

  void Shorten(size_t size) { text_[size_ = size] = '\0'; }

  void RemovePrefix(size_t size) {
    std::memmove(text_, text_ + size, size_ - size);
    Shorten(size_ - size);
  }

  // Fails with EINVAL if the file exists and is no link.
  bool ReadLink(const char* file, int folder = AT_FDCWD) {
    const int size = Kernel(SYS_readlinkat, folder, file, text_, size_t{PATH_MAX});
    Shorten(std::max(size, 0));
    return size >= 0;
  }

  bool ReadWorkingFolder() {
    const int size = Kernel(SYS_getcwd, text_, size_t{PATH_MAX});
    Shorten(std::max(size - 1, 0));
    return size > 0 && (text_[0] == '/' || Refuse(ENOENT));
  }

  std::string_view view() const { return {text_, size_}; }
  const char* c_str() const { return size_ == 0 ? "/" : text_; }
  size_t size() const { return size_; }

 private:
  // A path that does not fit stays PATH_MAX long, which the kernel refuses as too long.
  void AppendOne(std::string_view part) {
    const size_t size = std::min(part.size(), PATH_MAX - size_);
    std::memcpy(text_ + size_, part.data(), size);
    Shorten(size_ + size);
  }

  char text_[PATH_MAX + 1];
  size_t size_ = 0;
};

inline std::string_view ParentOf(std::string_view path) {
  const size_t slash = path.rfind('/');
  return {path.data(), slash == std::string_view::npos ? 0 : slash};
}

inline std::string_view NameOf(std::string_view path) {
  path.remove_prefix(path.rfind('/') + 1);
  return path;
}

// Also true of the folder itself.
inline bool IsInside(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

inline Path LinkTo(int descriptor) {
  Path link("/proc/self/fd/");
  link.AppendNumber(static_cast<unsigned>(descriptor));
  return link;
}

}  // namespace devguard::overlay

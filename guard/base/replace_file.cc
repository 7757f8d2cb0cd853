#include "guard/base/replace_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"

namespace devguard {
namespace {

using FileStatus = struct stat;

std::optional<FileStatus> StatusOfFile(const std::string& path) {
  FileStatus status{};
  return stat(path.c_str(), &status) == 0 ? std::optional(status) : std::nullopt;
}

bool IsSymbolicLink(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_symlink(path, ignored);
}

// The descriptor of standard output or error, if the path is a link to it. Otherwise -1.
int StandardStreamBehind(const std::string& path) {
  const std::optional<FileStatus> file = IsSymbolicLink(path) ? StatusOfFile(path) : std::nullopt;
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    FileStatus status{};
    if (file && fstat(stream, &status) == 0 && status.st_dev == file->st_dev &&
        status.st_ino == file->st_ino)
      return stream;
  }
  return -1;
}

// Takes the result of open(), which may have failed.
int WriteAndClose(int file, absl::string_view text) {
  if (file < 0) return errno;
  int error = 0;
  while (error == 0 && !text.empty()) {
    const ssize_t written = write(file, text.data(), text.size());
    if (written >= 0) text.remove_prefix(written);
    if (written < 0 && errno != EINTR) error = errno;
  }
  return close(file) == 0 || error != 0 ? error : errno;
}

int WriteToStream(const std::string& path, absl::string_view text) {
  // Opened anew, a redirected stream would have a position of its own.
  const int standard = StandardStreamBehind(path);
  return WriteAndClose(standard >= 0 ? fcntl(standard, F_DUPFD_CLOEXEC, 0)
                                     : open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC),
                       text);
}

int WriteInPlace(const std::string& path, absl::string_view text) {
  return WriteAndClose(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666), text);
}

// A new file beside another. It is removed unless it has taken the other's place.
class DraftFile {
 public:
  DraftFile(const std::filesystem::path& target, mode_t mode)
      : path_(target.parent_path() /
              absl::StrCat(".devguard-", absl::Hex(std::random_device()()), "-", getpid(), ".tmp")),
        file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode)),
        error_(file_ < 0 ? errno : 0) {}
  DraftFile(const DraftFile&) = delete;
  DraftFile& operator=(const DraftFile&) = delete;
  ~DraftFile() {
    if (file_ >= 0) close(file_);
    if (error_ == 0) unlink(path_.c_str());
  }

  int error() const { return error_; }

  bool Resemble(const FileStatus& other) const {
    return error_ == 0 && !HasAccessList(path_) && fchown(file_, other.st_uid, other.st_gid) == 0 &&
           fchmod(file_, other.st_mode & ALLPERMS) == 0;
  }

  int Write(absl::string_view text) {
    return error_ != 0 ? error_ : WriteAndClose(std::exchange(file_, -1), text);
  }

  int MoveTo(const std::string& target) const {
    return std::rename(path_.c_str(), target.c_str()) == 0 ? 0 : errno;
  }

  static bool HasAccessList(const std::string& path) {
    return getxattr(path.c_str(), "system.posix_acl_access", nullptr, 0) > 0;
  }

 private:
  std::string path_;
  int file_;
  int error_;
};

int CreateWhole(const std::string& path, absl::string_view text, const std::string& model) {
  if (IsSymbolicLink(path)) return WriteInPlace(path, text);  // Its target has yet to be made.
  const std::optional<FileStatus> like = StatusOfFile(model);
  DraftFile draft(path, like ? like->st_mode & S_IRWXU : 0666);
  if (like) draft.Resemble(*like);  // If it cannot, the file stays private.
  const int error = draft.Write(text);
  return error != 0 ? error : draft.MoveTo(path);
}

}  // namespace

bool IsStreamPath(const std::string& path) {
  const std::optional<FileStatus> file = StatusOfFile(path);
  return file && (!S_ISREG(file->st_mode) || path.starts_with("/dev/fd/") ||
                  path.starts_with("/proc/self/fd/") || StandardStreamBehind(path) >= 0);
}

int TestReplacing(const std::string& path) {
  if (const std::optional<FileStatus> file = StatusOfFile(path)) {
    if (S_ISDIR(file->st_mode)) return EISDIR;
    return StandardStreamBehind(path) >= 0 || access(path.c_str(), W_OK) == 0 ? 0 : errno;
  }
  if (errno != ENOENT) return errno;
  std::error_code no_link;
  const std::filesystem::path target = std::filesystem::read_symlink(path, no_link);
  return no_link ? DraftFile(path, S_IRUSR).error()
                 : TestReplacing(std::filesystem::path(path).parent_path() / target);
}

int ReplaceFile(const std::string& path, absl::string_view text, const std::string& model) {
  const std::optional<FileStatus> old = StatusOfFile(path);
  if (!old) return CreateWhole(path, text, model);
  if (IsStreamPath(path)) return WriteToStream(path, text);
  if (access(path.c_str(), W_OK) != 0) return errno;
  std::error_code unresolved;
  const std::string target = std::filesystem::canonical(path, unresolved);
  if (!unresolved && old->st_nlink == 1 && !DraftFile::HasAccessList(target)) {
    if (DraftFile draft(target, S_IRUSR | S_IWUSR); draft.Resemble(*old)) {
      if (const int error = draft.Write(text); error != 0) return error;
      if (draft.MoveTo(target) == 0) return 0;
    }
  }
  // No new file can stand in for one that has other names, an access list or another owner, that
  // is mounted by itself, or whose folder is read-only.
  return WriteInPlace(path, text);
}

}  // namespace devguard

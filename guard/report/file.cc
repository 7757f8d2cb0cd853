#include "guard/report/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace devguard {
namespace {

namespace fs = std::filesystem;

std::string Expand(absl::string_view pattern, absl::string_view pid, absl::string_view rank) {
  return absl::StrReplaceAll(pattern,
                             {{"%%", "%"}, {"%p", pid}, {"%r", rank.empty() ? "main" : rank}});
}

// The file's name before the pid is filled in. Processes that share it would overwrite each other.
std::string SharedName(absl::string_view pattern, const ProcessIdentity& process) {
  return Expand(pattern, "%p", process.rank);
}

absl::Status Unwritable(const std::string& path, int error, const char* option = "report") {
  return absl::FailedPreconditionError(
      absl::StrCat("cannot write the ", option, " to ", path, ": ", std::strerror(error), ". Set '",
                   option, "' to a file in a folder that exists and that you can write to."));
}

// Returns errno, or 0.
int WriteWhole(const std::string& path, absl::string_view text) {
  std::FILE* file = std::fopen(path.c_str(), "we");
  if (file == nullptr) return errno;
  const int error = std::fwrite(text.data(), 1, text.size(), file) == text.size() ? 0 : errno;
  return std::fclose(file) == 0 ? error : errno;
}

// Links, devices and pipes, such as /dev/stderr, are written through and never replaced.
bool Replaceable(const std::string& path) {
  std::error_code ignored;
  const fs::file_status status = fs::symlink_status(path, ignored);
  return !fs::exists(status) || fs::is_regular_file(status);
}

std::string Draft(const std::string& path) { return absl::StrCat(path, ".", getpid(), ".tmp"); }

}  // namespace

bool ClaimedByAncestor(absl::string_view pattern, const ProcessIdentity& process) {
  const std::pair<absl::string_view, absl::string_view> claim =
      absl::StrSplit(process.claim, absl::MaxSplits(':', 1));
  return claim.second == SharedName(pattern, process) && claim.first != absl::StrCat(process.pid);
}

std::string ClaimReport(absl::string_view pattern, const ProcessIdentity& process) {
  return ClaimedByAncestor(pattern, process)
             ? process.claim
             : absl::StrCat(process.pid, ":", SharedName(pattern, process));
}

std::string ReportPath(absl::string_view pattern, const ProcessIdentity& process) {
  fs::path path = Expand(pattern, absl::StrCat(process.pid), process.rank);
  const bool has_pid = path.string() != SharedName(pattern, process);
  if (!has_pid && ClaimedByAncestor(pattern, process) && Replaceable(path)) {
    path.replace_extension(absl::StrCat(".", process.pid, path.extension().string()));
  }
  return path;
}

absl::Status CheckWritable(const std::string& path, const char* option) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return Unwritable(path, EISDIR, option);
  if (fs::exists(path, ignored) && access(path.c_str(), W_OK) != 0)
    return Unwritable(path, errno, option);
  if (!Replaceable(path)) return absl::OkStatus();
  const int error = WriteWhole(Draft(path), "");
  fs::remove(Draft(path), ignored);
  return error == 0 ? absl::OkStatus() : Unwritable(path, error, option);
}

absl::Status WriteReportFile(const std::string& path, absl::string_view text) {
  const std::string target = Replaceable(path) ? Draft(path) : path;
  int error = WriteWhole(target, text);
  if (target != path) {
    if (error == 0 && std::rename(target.c_str(), path.c_str()) != 0) error = errno;
    if (error != 0) unlink(target.c_str());
  }
  return error == 0 ? absl::OkStatus() : Unwritable(path, error);
}

bool AppendFinding(const std::string& path, absl::string_view finding) {
  constexpr absl::string_view kEnd = "\n ]\n}\n";
  if (!Replaceable(path)) return true;
  const std::string text = absl::StrCat(",\n  ", finding, kEnd);
  std::string end(kEnd.size(), ' ');
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return false;
  const off_t at = lseek(file, -static_cast<off_t>(end.size()), SEEK_END);
  const bool written = at > 0 && pread(file, end.data(), end.size(), at) > 0 && end == kEnd &&
                       pwrite(file, text.data(), text.size(), at) == std::ssize(text);
  close(file);
  return written;
}

}  // namespace devguard

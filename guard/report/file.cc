#include "guard/report/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "guard/base/printable.h"
#include "guard/base/replace_file.h"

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
  if (!has_pid && ClaimedByAncestor(pattern, process) && !IsStreamPath(path)) {
    path.replace_extension(absl::StrCat(".", process.pid, path.extension().string()));
  }
  return path;
}

bool AppendFinding(const std::string& path, absl::string_view finding) {
  constexpr absl::string_view kEnd = "\n ]\n}\n";
  const std::string text = absl::StrCat(",\n  ", PrintableJson(finding), kEnd);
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

#include "guard/process/worker_channel.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace devguard {
namespace {

// The file starts with this hash set. The messages follow, each ended by a null.
using Announcements = std::array<std::atomic<size_t>, 8192>;
constexpr size_t kMaxProbes = 64;
constexpr char kName[] = "devguard-workers";
// Leaves the low numbers to the program, and to a standard stream that is closed.
constexpr int kLowestDescriptor = 64;

struct Channel {
  int file = -1;
  struct stat identity {};
  pid_t parent = 0;
  Announcements* announcements = nullptr;
};

Channel channel;  // Set once, before any hook runs. Forked children inherit it.

// Zero if the program has closed the descriptor, whose number may now be one of its own files.
int64_t ChannelSize() {
  struct stat now {};
  const bool same = fstat(channel.file, &now) == 0 && now.st_dev == channel.identity.st_dev &&
                    now.st_ino == channel.identity.st_ino;
  return same ? now.st_size : 0;
}

// The parent holds a lock while it listens. No child inherits it, and it ends with the process.
short Lock(int command, short type) {
  struct flock lock {};
  lock.l_type = type;
  return fcntl(channel.file, command, &lock) == 0 ? lock.l_type : static_cast<short>(F_UNLCK);
}

// Takes over `file`.
void Attach(int file, pid_t parent) {
  const int kept = fcntl(file, F_DUPFD_CLOEXEC, kLowestDescriptor);
  close(file);
  if (kept < 0) return;
  void* start = mmap(nullptr, sizeof(Announcements), PROT_READ | PROT_WRITE, MAP_SHARED, kept, 0);
  if (start == MAP_FAILED || fcntl(kept, F_SETFL, O_APPEND) != 0 ||
      fstat(kept, &channel.identity) != 0) {
    close(kept);
    return;
  }
  channel.file = kept;
  channel.parent = parent;
  channel.announcements = static_cast<Announcements*>(start);
}

std::string ReadProc(pid_t pid, const char* name) {
  std::string text;
  std::ifstream file(absl::StrCat("/proc/", pid, "/", name));
  for (std::string line; std::getline(file, line);) absl::StrAppend(&text, line, "\n");
  return text;
}

// Any other program that a process runs may have a reader of its own, and keeps its summary.
bool StartedAsWorker(pid_t pid) {
  const std::string command = ReadProc(pid, "cmdline");
  return absl::StrContains(command, "from multiprocessing.spawn import") ||
         absl::StrContains(command, "from multiprocessing.forkserver import") ||
         absl::StrContains(command, "loky.backend.popen_loky_posix");
}

pid_t ParentOf(pid_t pid) {
  const std::string status = ReadProc(pid, "status");
  const size_t at = status.find("\nPPid:");
  return at == std::string::npos ? 0 : static_cast<pid_t>(std::atol(&status[at + 6]));
}

// Returns -1 if that process has none.
int OpenChannelOf(pid_t pid) {
  namespace fs = std::filesystem;
  std::error_code error;
  for (fs::directory_iterator entry(absl::StrCat("/proc/", pid, "/fd"), error), end; entry != end;
       entry.increment(error)) {
    const std::string target = fs::read_symlink(entry->path(), error);
    if (absl::StartsWith(target, absl::StrCat("/memfd:", kName)))
      return open(entry->path().c_str(), O_RDWR | O_CLOEXEC);
  }
  return -1;
}

}  // namespace

void OpenWorkerChannel() {
  // A fork server may stand between the two, and need not be guarded itself.
  for (pid_t pid = getpid(); StartedAsWorker(pid);) {
    pid = ParentOf(pid);
    if (const int file = OpenChannelOf(pid); file >= 0) return Attach(file, pid);
  }
  const int file = memfd_create(kName, MFD_CLOEXEC);
  if (file < 0) return;
  if (ftruncate(file, sizeof(Announcements)) != 0) {
    close(file);
    return;
  }
  Attach(file, getpid());
  Lock(F_SETLK, F_WRLCK);
}

bool IsWorker() { return channel.file >= 0 && channel.parent != getpid(); }

bool SendToParent(absl::string_view message) {
  if (!IsWorker() || ChannelSize() == 0) return false;
  const std::string text = absl::StrCat(message, absl::string_view("\0", 1));
  // The parent unlocks before its last read, so a lock after the write means that it will see this.
  return write(channel.file, text.data(), text.size()) == std::ssize(text) &&
         Lock(F_GETLK, F_WRLCK) != F_UNLCK;
}

void StopListeningToWorkers() {
  if (EndOfWorkerMessages() > 0) Lock(F_SETLK, F_UNLCK);
}

int64_t EndOfWorkerMessages() { return IsWorker() ? 0 : ChannelSize(); }

bool HasHeardFromWorkers() { return EndOfWorkerMessages() > int64_t{sizeof(Announcements)}; }

std::vector<std::string> WorkerMessages(int64_t since) {
  since = std::max<int64_t>(since, sizeof(Announcements));
  const int64_t size = EndOfWorkerMessages() - since;
  if (size <= 0) return {};
  std::string text(size, '\0');
  if (pread(channel.file, text.data(), text.size(), since) < 0) return {};
  return absl::StrSplit(text, absl::ByChar('\0'), absl::SkipEmpty());
}

bool FirstAmongWorkers(absl::string_view announcement) {
  if (channel.announcements == nullptr) return true;
  Announcements& slots = *channel.announcements;
  // Not abseil's hash, which differs between processes. Zero marks a free slot.
  const size_t hash = std::max<size_t>(std::hash<std::string>()(absl::StrCat(announcement)), 1);
  for (size_t probe = 0; probe < kMaxProbes; ++probe) {
    size_t held = 0;
    if (slots[(hash + probe) % slots.size()].compare_exchange_strong(held, hash)) return true;
    if (held == hash) return false;
  }
  return true;
}

void ForgetAnnouncements() {
  if (channel.announcements == nullptr) return;
  for (std::atomic<size_t>& slot : *channel.announcements) slot = 0;
}

}  // namespace devguard

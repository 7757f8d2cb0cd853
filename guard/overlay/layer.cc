#include "guard/overlay/layer.h"

#include <linux/magic.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/statfs.h>

#include <ctime>

#include "guard/overlay/settings.h"

namespace devguard::overlay {
namespace {

// A placeholder's target is this and the original. If it ends in a slash, the placeholder's own
// name follows, so that all placeholders of a folder can be hard links to one.
constexpr std::string_view kMark = "devguard-original:";
constexpr unsigned long kCloneFile = _IOW(0x94, 9, int);  // FICLONE

bool SetMode(const char* file, mode_t mode) {
  return Kernel(SYS_fchmodat, AT_FDCWD, file, mode & ALLPERMS) == 0;
}

// A copy is ours, so its owner's bits have to allow what the original allowed us.
mode_t ModeOfCopy(const char* original, const struct stat& status) {
  if (status.st_uid == geteuid()) return status.st_mode;
  return (status.st_mode & ~S_IRWXU) | (May(R_OK, original) ? S_IRUSR : 0) |
         (May(W_OK, original) ? S_IWUSR : 0) | (May(X_OK, original) ? S_IXUSR : 0);
}

void CopyTimes(const struct stat& status, const char* to) {
  const timespec times[] = {status.st_atim, status.st_mtim};
  Kernel(SYS_utimensat, AT_FDCWD, to, times, AT_SYMLINK_NOFOLLOW);
}

// Holes stay holes: a database may be far larger than the disk.
bool CopyContent(int from, int to, off_t size) {
  if (ioctl(to, kCloneFile, from) == 0) return true;
  for (off_t offset = 0; offset < size;) {
    const off_t data = lseek(from, offset, SEEK_DATA);
    if (data < 0 && errno == ENXIO) break;
    offset = std::max(offset, data);
    const off_t hole = lseek(from, offset, SEEK_HOLE);
    const off_t end = hole > offset ? hole : size;
    if (lseek(to, offset, SEEK_SET) < 0) return false;
    const ssize_t sent = sendfile(to, from, &offset, end - offset);
    if (sent < 0) return false;
    if (sent == 0) break;
  }
  return ftruncate(to, size) == 0;
}

// A folder that may be entered but not listed, or whose entries are mounted on demand, cannot get
// all of its placeholders. Its copy is marked as unreadable, and misses there go to the original.
bool CanList(const Descriptor& folder) {
  struct statfs system {};
  return folder.is_open() &&
         (Kernel(SYS_fstatfs, folder.get(), &system) != 0 || system.f_type != AUTOFS_SUPER_MAGIC);
}

bool CopyFolder(const Path& original, const char* to, mode_t& mode) {
  if (Kernel(SYS_mkdirat, AT_FDCWD, to, S_IRWXU) != 0 || !SetMode(to, S_IRWXU)) return false;
  const Descriptor from(original.c_str(), O_RDONLY | O_DIRECTORY);
  if (!from.is_open() && errno != EACCES) return false;
  if (!CanList(from)) {
    mode &= ~S_IRUSR;
    return true;
  }
  const Descriptor copy(to, O_RDONLY | O_DIRECTORY);
  const Path target(kMark, original.view(), "/");
  Path first;
  const auto add = [&](const char* name) {
    if (first.size() > 0 && Kernel(SYS_linkat, copy.get(), first.c_str(), copy.get(), name, 0) == 0)
      return true;
    first.Set(name);
    return Kernel(SYS_symlinkat, target.c_str(), copy.get(), name) == 0 || errno == EEXIST;
  };
  if (!ForEachName(from, add)) return false;
  // A shared file may come into being later, and must be listed then.
  for (const Record& record : Records()) {
    if (record.kind == Record::kShared && ParentOf(record.text) == original.view())
      Kernel(SYS_symlinkat, target.c_str(), copy.get(), Path(NameOf(record.text)).c_str());
  }
  return true;
}

bool CopyOther(Path& original, const struct stat& status, const char* to, Copy copy) {
  if (copy == Copy::kMovable)
    return Kernel(SYS_symlinkat, Path(kMark, original.view()).c_str(), AT_FDCWD, to) == 0;
  if (S_ISREG(status.st_mode)) {
    ApplyPatch(original);
    return CopyFile(original.c_str(), to, copy == Copy::kWhole);
  }
  if (Path target; target.ReadLink(original.c_str()))
    return Kernel(SYS_symlinkat, target.c_str(), AT_FDCWD, to) == 0;
  return Kernel(SYS_mknodat, AT_FDCWD, to, status.st_mode, status.st_rdev) == 0;
}

// Also in a folder that the program may not change.
bool Install(const char* copy, const Path& file, bool is_folder) {
  const Path parent(ParentOf(file.view()));
  struct stat status {};
  if (!StatusOf(parent.c_str(), status)) return false;
  const bool is_read_only = (status.st_mode & S_IWUSR) == 0;
  if (is_read_only) SetMode(parent.c_str(), status.st_mode | S_IWUSR);
  if (is_folder) Kernel(SYS_unlinkat, AT_FDCWD, file.c_str(), 0);
  const bool done = Kernel(SYS_renameat2, AT_FDCWD, copy, AT_FDCWD, file.c_str(), 0) == 0;
  const KeptErrno kept;
  if (is_read_only) SetMode(parent.c_str(), status.st_mode);
  CopyTimes(status, parent.c_str());
  return done;
}

bool FindOriginalLocked(std::string_view path, const Path& file, Path& original) {
  if (ReadPlaceholder(AT_FDCWD, file.c_str(), original)) return true;
  if (errno != ENOENT) return false;
  struct stat parent {};
  original.Set(ParentOf(file.view()));
  if (!StatusOf(original.c_str(), parent) || (parent.st_mode & S_IRUSR) != 0) return false;
  original.Set(path);
  return true;
}

}  // namespace

LayerLock::LayerLock(int kind) : file_(Path(RunFolder(), "/lock").c_str(), O_RDWR) {
  // A signal handler that opens a file would wait for its own thread.
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, &signals_);
  is_held_ = file_.is_open() && flock(file_.get(), kind) == 0;
}

LayerLock::~LayerLock() {
  const KeptErrno kept;
  // Closing is not enough if another thread has forked meanwhile.
  flock(file_.get(), LOCK_UN);
  sigprocmask(SIG_SETMASK, &signals_, nullptr);
}

bool ReadPlaceholder(int folder, const char* name, Path& original) {
  if (!original.ReadLink(name, folder)) return false;
  if (!original.view().starts_with(kMark)) return Refuse(EINVAL);
  original.RemovePrefix(kMark.size());
  if (original.view().ends_with('/')) original.Append(NameOf(name));
  return true;
}

bool FindOriginal(std::string_view path, Path& original) {
  const Path file(PrivateRoot(), path);
  if (ReadPlaceholder(AT_FDCWD, file.c_str(), original)) return true;
  if (errno != ENOENT) return false;
  const LayerLock lock(LOCK_SH);
  return FindOriginalLocked(path, file, original);
}

bool CopyUp(std::string_view path, Copy copy) {
  const Path file(PrivateRoot(), path);
  Path original;
  if (!ReadPlaceholder(AT_FDCWD, file.c_str(), original) && errno == EINVAL) return true;
  const LayerLock lock(LOCK_EX);
  if (!lock.is_held()) return false;
  if (!FindOriginalLocked(path, file, original)) return true;
  struct stat status {};
  if (!StatusOf(original.c_str(), status)) return false;
  Path work(RunFolder(), "/work/");
  AppendUniqueName(work);
  if (!S_ISDIR(status.st_mode))
    return CopyOther(original, status, work.c_str(), copy) && Install(work.c_str(), file, false);
  mode_t mode = ModeOfCopy(original.c_str(), status);
  if (!CopyFolder(original, work.c_str(), mode)) return false;
  // A folder must be writable to be moved.
  if (!SetMode(work.c_str(), mode | S_IWUSR) || !Install(work.c_str(), file, true)) return false;
  CopyTimes(status, file.c_str());
  return SetMode(file.c_str(), mode);
}

bool CopyFile(const char* from, const char* to, bool with_content) {
  struct stat status {};
  const Descriptor source(from, with_content ? O_RDONLY : O_PATH);
  if (!source.is_open() || !StatusOf(from, status)) return false;
  const Descriptor copy(to, O_WRONLY | O_CREAT | O_EXCL);
  if (!copy.is_open()) return false;
  if (with_content && !CopyContent(source.get(), copy.get(), status.st_size)) {
    const KeptErrno kept;
    Kernel(SYS_unlinkat, AT_FDCWD, to, 0);
    return false;
  }
  CopyTimes(status, to);
  return SetMode(to, ModeOfCopy(from, status));
}

void AppendUniqueName(Path& path) {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  path.AppendNumber(Kernel(SYS_gettid));
  path.Append("-");
  path.AppendNumber(now.tv_nsec);
}

}  // namespace devguard::overlay

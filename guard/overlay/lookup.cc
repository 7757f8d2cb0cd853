#include "guard/overlay/lookup.h"

#include "guard/overlay/settings.h"

namespace devguard::overlay {
namespace {

constexpr int kMaxLinks = 40;  // The kernel's limit.

[[gnu::tls_model("initial-exec")]] constinit thread_local bool bypasses_layer = false;

// Takes `at`, whose folder is private, to the original if it is a placeholder.
bool LookThroughPlaceholder(Location& at, Path& original) {
  if (!FindOriginal(at.path.view(), original)) return true;
  // An open folder is known by its file. So a folder that was moved has to be private.
  if (original.view() != at.path.view() && TypeOf(original.c_str()) == S_IFDIR)
    return CopyUp(at.path.view(), Copy::kWhole);
  at.kind = Location::kOriginal;
  at.file.Set(original.view());
  return true;
}

bool EnterRoot(Location& at, Path& scratch) {
  at.path.Set("");
  at.file.Set(bypasses_layer ? "" : PrivateRoot());
  at.exists = true;
  at.kind = at.file.size() == 0 ? Location::kShared : Location::kPrivate;
  return at.kind == Location::kShared || LookThroughPlaceholder(at, scratch);
}

bool Enter(std::string_view name, Location& at, Path& scratch) {
  at.path.Append("/", name);
  at.file.Append("/", name);
  // The kernel gives such names away, as it does for a socket or a loaded library.
  if (at.path.view() == PrivateRoot()) return EnterRoot(at, scratch);
  if (at.kind != Location::kShared && StartsSharing(at.path.view())) {
    at.kind = Location::kShared;
    at.file.Set(at.path.view());
  }
  return at.kind != Location::kPrivate || LookThroughPlaceholder(at, scratch);
}

// Only the kernel can follow a link in /proc to a pipe, a socket or a deleted file.
bool IsKernelLink(std::string_view link, std::string_view target) {
  if (!link.starts_with("/proc/")) return false;
  return target.starts_with('/') ? target.ends_with(" (deleted)")
                                 : target.find(':') != std::string_view::npos;
}

std::string_view TakeName(std::string_view& rest) {
  rest.remove_prefix(std::min(rest.find_first_not_of('/'), rest.size()));
  const std::string_view name(rest.data(), std::min(rest.find('/'), rest.size()));
  rest.remove_prefix(name.size());
  return name;
}

// Where RememberPath keeps the path of an open file.
Path NoteAbout(int descriptor) {
  struct stat status {};
  Kernel(SYS_fstat, descriptor, &status);
  Path note(RunFolder(), "/work/");
  note.AppendNumber(status.st_dev);
  note.Append(":");
  note.AppendNumber(status.st_ino);
  return note;
}

enum class Walked { kArrived, kFailed, kRewritten, kFollowedLink };

// At a link or at "..", it rewrites `whole`, which then has to be walked again.
Walked Walk(Path& whole, Last last, Location& at) {
  Path target;
  if (!EnterRoot(at, target)) return Walked::kFailed;
  std::string_view rest = whole.view();
  for (std::string_view name = TakeName(rest); !name.empty(); name = TakeName(rest)) {
    const bool is_last = rest.find_first_not_of('/') == std::string_view::npos;
    at.ends_in_slash = is_last && !rest.empty();
    at.ends_in_dot = name == ".";
    if (name == "." || name == "..") {
      target.Set(at.file.view(), "/.");
      if (!May(F_OK, target.c_str())) return Walked::kFailed;
      if (name == ".") continue;
      target.Set(ParentOf(at.path.view()), "/.", rest);
      whole.Set(target.view());
      return Walked::kRewritten;
    }
    if (!Enter(name, at, target)) return Walked::kFailed;
    if (!target.ReadLink(at.file.c_str())) {
      at.exists = errno == EINVAL;
      if (at.exists || (errno == ENOENT && is_last)) continue;
      at.path.Append(rest);
      return Walked::kFailed;
    }
    if (is_last && (last == Last::kEntry || (last == Last::kKeep && rest.empty()))) break;
    if (IsKernelLink(at.path.view(), target.view())) {
      at.file.Append(rest);
      at.ends_in_slash = false;
      break;
    }
    target.Append(rest);
    whole.Set(target.view().starts_with('/') ? "" : ParentOf(at.path.view()), "/", target.view());
    return Walked::kFollowedLink;
  }
  return Walked::kArrived;
}

}  // namespace

LayerBypass::LayerBypass() { bypasses_layer = true; }
LayerBypass::~LayerBypass() { bypasses_layer = false; }

bool Locate(int folder, const char* name, Last last, Location& at) {
  if (name == nullptr) return Refuse(EFAULT);
  if (name[0] == '\0') return Refuse(ENOENT);
  const int error = errno;
  Path whole;
  if (name[0] != '/' && !PathOf(folder, whole)) return false;
  whole.Append("/", name);
  Walked walked = Walked::kRewritten;
  for (int links = 0; walked != Walked::kArrived;) {
    if (whole.size() == PATH_MAX) return Refuse(ENAMETOOLONG);
    walked = Walk(whole, last, at);
    if (walked == Walked::kFailed) return false;
    if (walked == Walked::kFollowedLink && ++links > kMaxLinks) return Refuse(ELOOP);
  }
  if (last != Last::kEntry && at.exists) {
    if (at.ends_in_slash && TypeOf(at.file.c_str()) != S_IFDIR) return Refuse(ENOTDIR);
    ApplyPatch(at.file);
  }
  errno = error;
  return true;
}

bool LocateExisting(int folder, const char* name, Last last, Location& at) {
  return Locate(folder, name, last, at) && (at.exists || Refuse(ENOENT));
}

void HidePrivateRoot(Path& file) {
  if (IsInside(file.view(), PrivateRoot())) file.RemovePrefix(PrivateRoot().size());
}

bool PathOf(int descriptor, Path& path) {
  if (descriptor == AT_FDCWD) {
    if (!path.ReadWorkingFolder()) return false;
  } else {
    if (!path.ReadLink(LinkTo(descriptor).c_str())) return Refuse(EBADF);
    if (!path.view().starts_with('/')) return Refuse(ENOTDIR);
    const KeptErrno kept;
    if (Path noted; noted.ReadLink(NoteAbout(descriptor).c_str())) path.Set(noted.view());
  }
  HidePrivateRoot(path);
  if (path.view() == "/") path.Set("");
  return true;
}

void RememberPath(int descriptor, const Location& at) {
  if (at.kind != Location::kOriginal || !at.exists || at.file.view() == at.path.view()) return;
  const KeptErrno kept;
  const Path note = NoteAbout(descriptor);
  Kernel(SYS_unlinkat, AT_FDCWD, note.c_str(), 0);
  Kernel(SYS_symlinkat, at.path.c_str(), AT_FDCWD, note.c_str());
}

void ForgetPath(const Path& file) {
  const Descriptor opened(file.c_str(), O_PATH | O_NOFOLLOW);
  Kernel(SYS_unlinkat, AT_FDCWD, NoteAbout(opened.get()).c_str(), 0);
}

bool MakeEntryPrivate(Location& at) {
  if (at.kind != Location::kOriginal) return true;
  const std::string_view path = at.path.view();
  for (size_t slash = 0; slash < path.size(); slash = path.find('/', slash + 1)) {
    if (!CopyUp({path.data(), slash}, Copy::kWhole)) return false;
  }
  at.kind = Location::kPrivate;
  at.file.Set(PrivateRoot(), path);
  // Someone else may have deleted the original, and its placeholder would be in the way.
  if (Path original; !at.exists && ReadPlaceholder(AT_FDCWD, at.file.c_str(), original))
    Kernel(SYS_unlinkat, AT_FDCWD, at.file.c_str(), 0);
  return true;
}

bool MakePrivate(Location& at, Copy copy) {
  if (at.kind != Location::kOriginal) return true;
  return MakeEntryPrivate(at) && (!at.exists || CopyUp(at.path.view(), copy));
}

bool LocateNew(int folder, const char* name, Location& at, bool is_folder) {
  if (!Locate(folder, name, Last::kEntry, at)) return false;
  if (at.exists) return Refuse(EEXIST);
  if (at.ends_in_slash && !is_folder) return Refuse(ENOENT);
  return MakeEntryPrivate(at);
}

}  // namespace devguard::overlay

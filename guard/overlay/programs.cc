// Starts programs and loads libraries, which the run may have written itself.
#include <cstdarg>
#include <cstdlib>

#include "guard/overlay/environment.h"
#include "guard/overlay/opening.h"

namespace devguard::overlay {
namespace {

using Words = char* const*;

constexpr size_t kMaxFirstLine = 256;  // The kernel's limit for "#!".

// Whether the kernel finds that file under this name too. The name is then left as it is, because
// programs and libraries look for their neighbours by it.
bool KernelAgrees(const char* name, const Location& at) {
  const KeptErrno kept;
  struct stat named {
  }, meant{};
  return Kernel(SYS_newfstatat, AT_FDCWD, name, &named, 0) == 0 &&
         Kernel(SYS_newfstatat, AT_FDCWD, at.file.c_str(), &meant, 0) == 0 &&
         named.st_dev == meant.st_dev && named.st_ino == meant.st_ino;
}

size_t CountOf(Words words) {
  size_t count = 0;
  while (words != nullptr && words[count] != nullptr) ++count;
  return count;
}

// Splits a script's first line into its interpreter and that one's argument. Returns how many of
// the two it has.
size_t ReadInterpreter(const char* file, char (&line)[kMaxFirstLine], char** words) {
  const Descriptor script(file, O_RDONLY | O_NONBLOCK);
  if (read(script.get(), line, kMaxFirstLine - 1) < 2 || line[0] != '#' || line[1] != '!') return 0;
  char* end = line + strcspn(line, "\n");
  while (end[-1] == ' ' || end[-1] == '\t') --end;
  *end = '\0';
  words[0] = line + 2 + strspn(line + 2, " \t");
  char* gap = words[0] + strcspn(words[0], " \t");
  if (*gap == '\0') return 1;
  *gap++ = '\0';
  words[1] = gap + strspn(gap, " \t");
  return 2;
}

// Calls `start` with the file, arguments and environment that the kernel should get.
template <typename Start>
int StartProgram(const char* name, Words arguments, Words environment, Start start) {
  Location at;
  if (!LocateExisting(AT_FDCWD, name, Last::kFollow, at)) return -1;
  return WithOverlay(environment, [&](Words complete) {
    if (KernelAgrees(name, at)) return start(name, arguments, complete);
    if (!May(X_OK, at.file.c_str())) return -1;
    // The kernel would tell the interpreter the name of the private copy.
    const size_t count = std::max(CountOf(arguments), size_t{1});
    char** words = static_cast<char**>(alloca((count + 3) * sizeof(char*)));
    char line[kMaxFirstLine] = {};
    const size_t added = ReadInterpreter(at.file.c_str(), line, words);
    if (added == 0) return start(at.file.c_str(), arguments, complete);
    words[added] = const_cast<char*>(name);
    for (size_t i = 1; i < count; ++i) words[added + i] = arguments[i];
    words[added + count] = nullptr;
    if (!LocateExisting(AT_FDCWD, words[0], Last::kFollow, at)) return -1;
    return start(at.file.c_str(), words, complete);
  });
}

bool SearchPath(const char* name, Path& found) {
  if (name[0] == '\0') return Refuse(ENOENT);
  found.Set(name);
  if (std::strchr(name, '/') != nullptr) return true;
  const char* folders = getenv("PATH");
  int error = ENOENT;
  for (const char* next = folders != nullptr ? folders : "/bin:/usr/bin";; ++next) {
    const std::string_view folder(next, strcspn(next, ":"));
    found.Set(folder.empty() ? "." : folder, "/", name);
    if (Location at; LocateExisting(AT_FDCWD, found.c_str(), Last::kFollow, at)) {
      if (TypeOf(at.file.c_str()) == S_IFREG && May(X_OK, at.file.c_str())) return true;
      error = EACCES;
    }
    next += folder.size();
    if (*next == '\0') return Refuse(error);
  }
}

// Calls `start` with the arguments of a call like execl(), and leaves `rest` behind them.
template <typename Start>
int WithListedArguments(const char* first, va_list& rest, Start start) {
  va_list counted;
  va_copy(counted, rest);
  size_t count = 0;
  for (const char* word = first; word != nullptr; word = va_arg(counted, char*)) ++count;
  va_end(counted);
  char** words = static_cast<char**>(alloca((count + 1) * sizeof(char*)));
  words[0] = const_cast<char*>(first);
  for (size_t i = 1; i <= count; ++i) words[i] = va_arg(rest, char*);
  return start(words);
}

// The loader keeps no pointer to the name, but nothing can run after it to free it.
[[gnu::noinline]] const char* LibraryFor(const char* name) {
  if (name == nullptr || std::strchr(name, '/') == nullptr) return name;
  Location at;
  if (!Locate(AT_FDCWD, name, Last::kFollow, at) || KernelAgrees(name, at)) return name;
  return at.exists ? strdup(at.file.c_str()) : name;
}

}  // namespace

DEVGUARD_WRAP(int, execve, const char* name, Words arguments, Words environment) {
  return StartProgram(name, arguments, environment, [](const char* file, Words words, Words all) {
    return Kernel(SYS_execve, file, words, all);
  });
}

DEVGUARD_WRAP(int, execvpe, const char* name, Words arguments, Words environment) {
  Path found;
  if (!SearchPath(name, found)) return -1;
  // libc's own gives a script without "#!" to the shell.
  return StartProgram(found.c_str(), arguments, environment, DEVGUARD_NEXT(execvpe));
}

DEVGUARD_WRAP(int, execveat, int folder, const char* name, Words arguments, Words environment,
              int flags) {
  if (name[0] == '/' || (name[0] != '\0' && folder == AT_FDCWD))
    return wrap_execve(name, arguments, environment);
  if (name[0] != '\0')
    return wrap_execve(Path(LinkTo(folder).view(), "/", name).c_str(), arguments, environment);
  return WithOverlay(environment, [&](Words complete) {
    return Kernel(SYS_execveat, folder, name, arguments, complete, flags);
  });
}

DEVGUARD_WRAP(int, fexecve, int descriptor, Words arguments, Words environment) {
  return wrap_execveat(descriptor, "", arguments, environment, AT_EMPTY_PATH);
}
DEVGUARD_WRAP(int, execv, const char* name, Words arguments) {
  return wrap_execve(name, arguments, environ);
}
DEVGUARD_WRAP(int, execvp, const char* name, Words arguments) {
  return wrap_execvpe(name, arguments, environ);
}

#define DEVGUARD_WRAP_LISTED(function, call)                                                \
  DEVGUARD_WRAP(int, function, const char* name, const char* first, ...) {                  \
    va_list rest;                                                                           \
    va_start(rest, first);                                                                  \
    const int result = WithListedArguments(first, rest, [&](Words words) { return call; }); \
    va_end(rest);                                                                           \
    return result;                                                                          \
  }
DEVGUARD_WRAP_LISTED(execl, wrap_execv(name, words))
DEVGUARD_WRAP_LISTED(execlp, wrap_execvp(name, words))
DEVGUARD_WRAP_LISTED(execle, wrap_execve(name, words, va_arg(rest, Words)))

DEVGUARD_WRAP(int, posix_spawn, pid_t* child, const char* name, const void* actions,
              const void* attributes, Words arguments, Words environment) {
  const auto spawn = [&, next = DEVGUARD_NEXT(posix_spawn)](const char* file, Words words,
                                                            Words all) {
    return next(child, file, actions, attributes, words, all);
  };
  const int result = StartProgram(name, arguments, environment, spawn);
  if (result >= 0) return result;
  if (name[0] == '/') return errno;
  // The actions may lead to another folder, which has the program.
  return WithOverlay(environment, [&](Words all) { return spawn(name, arguments, all); });
}

DEVGUARD_WRAP(int, posix_spawnp, pid_t* child, const char* name, const void* actions,
              const void* attributes, Words arguments, Words environment) {
  Path found;
  if (!SearchPath(name, found)) return errno;
  return wrap_posix_spawn(child, found.c_str(), actions, attributes, arguments, environment);
}

// libc opens the file in the child, with a call that no wrapper sees.
DEVGUARD_WRAP(int, posix_spawn_file_actions_addopen, void* actions, int descriptor,
              const char* name, int flags, mode_t mode) {
  Location at;
  if (!LocateToOpen(AT_FDCWD, name, flags, at)) return errno;
  // Such a name is about the child's own descriptors.
  const bool is_childs = Path(name).view().starts_with("/dev/") && at.kind == Location::kShared;
  return DEVGUARD_NEXT(posix_spawn_file_actions_addopen)(
      actions, descriptor, is_childs ? name : at.file.c_str(), flags, mode);
}

// The loader searches the folders of the library that called it. So this has to compile to a jump,
// which leaves the caller's address in place, and must keep nothing on the stack.
DEVGUARD_WRAP(void*, dlopen, const char* name, int flags) {
  return DEVGUARD_NEXT(dlopen)(LibraryFor(name), flags);
}

}  // namespace devguard::overlay

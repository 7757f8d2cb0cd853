#include "guard/base/console.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

namespace devguard {
namespace {

std::atomic<bool> started_without_stderr = false;

}  // namespace

void PrintLine(absl::string_view text, absl::string_view more) noexcept {
  // Python opens every file with close-on-exec. An inherited or redirected stream never has it.
  if (started_without_stderr || fcntl(STDERR_FILENO, F_GETFD) != 0) return;
  std::fprintf(stderr, "%.*s%.*s\n", static_cast<int>(text.size()), text.data(),
               static_cast<int>(more.size()), more.data());
}

void NoteClosedStderr() { started_without_stderr = true; }

}  // namespace devguard

#include "guard/base/console.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <new>

#include "absl/strings/str_cat.h"
#include "guard/base/printable.h"

namespace devguard {
namespace {

std::atomic<bool> started_without_stderr = false;

}  // namespace

void PrintLine(absl::string_view text, absl::string_view more) noexcept {
  // Python opens every file with close-on-exec. An inherited or redirected stream never has it.
  if (started_without_stderr || fcntl(STDERR_FILENO, F_GETFD) != 0) return;
  try {
    std::fputs(Printable(absl::StrCat(text, more, "\n")).c_str(), stderr);
  } catch (const std::bad_alloc&) {
    std::fputs("devguard: out of memory\n", stderr);
  }
}

void NoteClosedStderr() { started_without_stderr = true; }

}  // namespace devguard

#include "guard/process/strict_exit.h"

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "guard/base/console.h"
#include "guard/base/format.h"
#include "guard/process/runtime.h"
#include "guard/process/worker_channel.h"
#include "guard/process/worker_reports.h"

namespace devguard {
namespace {

// Nobody need look at a worker's status, so its parent answers for it.
int64_t StrictErrorsOfWorkers() {
  if (!Runtime::Get().AnswersForStrictRun()) return 0;
  int64_t errors = 0;
  for (const Report& report : WorkerReports()) {
    for (const Finding& finding : report.findings)
      errors += finding.action == Action::kRaised ? finding.count : 0;
  }
  return errors;
}

bool TellIfFailed(int own_errors) noexcept {
  try {
    const int64_t errors = own_errors + StrictErrorsOfWorkers();
    const std::string blindness = Runtime::Get().UnreportedBlindness();
    if (errors == 0 && blindness.empty()) return false;
    PrintLine(!blindness.empty()
                  ? blindness
                  : absl::StrCat("devguard: exit status 1, because the program swallowed ",
                                 Plural(errors, "strict error")));
  } catch (const std::exception& failure) {
    PrintLine("devguard: ", failure.what());
  }
  return true;
}

void OnSuccessfulExit(int status, void* /*unused*/) noexcept {
  // glibc carries on with the remaining exit handlers.
  if (status == 0 && TellIfFailed(Runtime::Get().strict_failures())) std::exit(1);
}

}  // namespace

void WatchStrictExit() { on_exit(OnSuccessfulExit, nullptr); }

bool FailsAtAbruptExit(int in_open_scopes) {
  Runtime& runtime = Runtime::Get();
  // A loader would take a worker's failing status for a crash. A program that has shown its error
  // as uncaught has swallowed nothing, and chooses its own status.
  if (IsWorker() || runtime.has_shown_error()) return false;
  return TellIfFailed(runtime.strict_failures() + in_open_scopes);
}

}  // namespace devguard

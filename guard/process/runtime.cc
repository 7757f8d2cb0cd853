#include "guard/process/runtime.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "guard/base/console.h"

namespace devguard {
namespace {

const char* PartName(Part part) {
  constexpr const char* kNames[] = {"guard",       "hints",    "origins",       "transfers",
                                    "report file", "timeline", "silent faults", "value checks",
                                    "memory",      "adapters"};
  return kNames[static_cast<int>(part)];
}

}  // namespace

Runtime::Runtime() {
  pthread_atfork(nullptr, nullptr, [] {
    Runtime& runtime = Get();
    auto* run = new Run(runtime.sites_);
    run->parent = runtime.run_;
    runtime.run_ = run;
  });
}

void Runtime::SetOptions(const Options& options) {
  auto* kept = new KeptOptions{options};
  kept->older = options_.exchange(kept);
}

void Runtime::Fail(Part part, absl::string_view cause) noexcept {
  if ((failed_.fetch_or(Bit(part)) & Bit(part)) != 0) return;
  cause = cause.substr(0, cause.find('\n'));
  try {
    const std::string reason = absl::StrCat(PartName(part), " switched off: ", cause);
    PrintLine("devguard: ", reason);
    outages_.Begin(part, reason);
    NoteGap(part, cause);
  } catch (const std::bad_alloc&) {
    PrintLine("devguard: out of memory in ", PartName(part));
  }
}

std::string Runtime::StrictBlindness(int64_t since_ns, RuleSet allowed) const {
  constexpr absl::string_view kStart = "devguard: strict mode could not check everything: ";
  for (const Part part :
       {Part::kGuard, Part::kOrigins, Part::kSilentFaults, Part::kAsserts, Part::kAdapters}) {
    if (const absl::string_view reason = outages_.Since(part, since_ns); !reason.empty())
      return absl::StrCat(kStart, reason);
  }
  const absl::string_view reason =
      outages_.Since(Part::kTransfers, std::max<int64_t>(since_ns, races_since_ns_));
  if (reason.empty() || Has(allowed, Rule::kAsyncRace) ||
      options().Suppresses(Rule::kAsyncRace, ""))
    return "";
  return absl::StrCat(kStart, reason,
                      ". Races are found from the copies and syncs. To go without that check, "
                      "allow or suppress async-race.");
}

std::string Runtime::UnreportedBlindness() const {
  return AnswersForStrictRun() ? StrictBlindness(run_->start_ns) : "";
}

absl::string_view Runtime::BudgetBlindness(int64_t since_ns) const {
  for (const Part part : {Part::kGuard, Part::kTransfers}) {
    if (const absl::string_view reason = outages_.Since(part, since_ns); !reason.empty())
      return reason;
  }
  return "";
}

void Runtime::NoteGap(Part part, absl::string_view reason) {
  const Gap gap{PartName(part), {reason.data(), reason.size()}};
  const std::lock_guard lock(run_->mutex);
  if (std::find(run_->gaps.begin(), run_->gaps.end(), gap) == run_->gaps.end()) {
    run_->gaps.push_back(gap);
  }
}

std::vector<Gap> Runtime::gaps() const {
  const std::lock_guard lock(run_->mutex);
  return run_->gaps;
}

void Runtime::CountStrictFailure(const std::string& note) {
  constexpr size_t kMaxNotes = 10;
  const std::lock_guard lock(run_->mutex);
  ++run_->strict_failures;
  std::vector<std::string>& notes = run_->strict_notes;
  if (notes.size() < kMaxNotes && std::find(notes.begin(), notes.end(), note) == notes.end())
    notes.push_back(note);
}

std::vector<std::string> Runtime::TakeStrictFailures() {
  const std::lock_guard lock(run_->mutex);
  run_->strict_failures = 0;
  run_->has_test_runner = true;
  return std::exchange(run_->strict_notes, {});
}

Process Runtime::role() const {
  const std::lock_guard lock(run_->mutex);
  return run_->role;
}

void Runtime::SetRole(Process role) {
  const std::lock_guard lock(run_->mutex);
  run_->role = std::move(role);
}

}  // namespace devguard

#include "guard/core/runtime.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

namespace devguard {
namespace {

const char* PartName(Part part) {
  constexpr const char* kNames[] = {"guard",       "hints",    "origins",      "transfers",
                                    "report file", "timeline", "silent faults"};
  return kNames[static_cast<int>(part)];
}

}  // namespace

Runtime::Runtime() {
  pthread_atfork([] { Get().sites_.mutex().lock(); }, [] { Get().sites_.mutex().unlock(); },
                 [] {
                   Runtime& runtime = Get();
                   runtime.sites_.mutex().unlock();
                   auto* run = new Run;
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
  std::fprintf(stderr, "devguard: %s switched off: %.*s\n", PartName(part),
               static_cast<int>(cause.size()), cause.data());
  try {
    NoteGap(part, cause);
  } catch (const std::bad_alloc&) {
    // The line above has said it.
  }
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

#include "guard/timeline/trace_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "guard/base/clock.h"

namespace devguard {
namespace {

constexpr absl::string_view kClosing = "\n]\n";
constexpr size_t kWriteBytes = 1 << 16;

// In microseconds, with every nanosecond kept.
void AppendTime(absl::string_view key, int64_t nanoseconds, std::string& text) {
  absl::StrAppend(&text, key, nanoseconds / 1000, ".",
                  absl::Dec(nanoseconds % 1000, absl::kZeroPad3));
}

std::string TrackName(const TraceFile::Track& track) {
  if (track.kind == TraceFile::Track::kIdle) return "GPU idle after a sync";
  if (track.kind == TraceFile::Track::kThread) return absl::StrCat("host thread ", track.number);
  return absl::StrCat("GPU ", track.device, " stream ", track.number);
}

}  // namespace

TraceFile::TraceFile(std::string path, const std::string& process, int64_t start_ns)
    : path_(std::move(path)),
      file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)),
      error_(file_ < 0 ? errno : 0),
      pid_(getpid()),
      start_ns_(start_ns),
      pending_("[") {
  const std::chrono::nanoseconds epoch = std::chrono::system_clock::now().time_since_epoch();
  AddMetadata("process_name", 0,
              absl::StrCat("\"name\":", JsonString(process),
                           ",\"epoch_us\":", (epoch.count() - NowNs() + start_ns) / 1000));
  pending_.erase(1, 1);  // The first event needs no comma.
  Write();
}

TraceFile::~TraceFile() {
  if (file_ >= 0) close(file_);
}

// Millions of events pass here, so only their strings go through the JSON library.
void TraceFile::Add(const Event& event) {
  const int row = RowFor(event);
  const bool instant = event.end_ns <= event.begin_ns;
  absl::StrAppend(&pending_, ",\n{\"name\":", event.name, ",\"cat\":\"", event.category,
                  instant ? R"(","ph":"i","s":"t","pid":)" : R"(","ph":"X","pid":)", pid_,
                  ",\"tid\":", row);
  AppendTime(",\"ts\":", std::max<int64_t>(event.begin_ns - start_ns_, 0), pending_);
  if (!instant) AppendTime(",\"dur\":", event.end_ns - event.begin_ns, pending_);
  absl::StrAppend(&pending_, ",\"args\":{", event.arguments, "}}");
  if (event.arrow != 0) {
    absl::StrAppend(&pending_, ",\n{\"name\":", event.name, ",\"cat\":\"", event.category,
                    event.arrow > 0 ? R"(","ph":"s","id":)" : R"(","ph":"f","bp":"e","id":)",
                    (int64_t{pid_} << 30) + std::abs(event.arrow), ",\"pid\":", pid_,
                    ",\"tid\":", row);
    AppendTime(",\"ts\":", std::max<int64_t>(event.begin_ns - start_ns_, 0), pending_);
    pending_ += '}';
  }
  if (pending_.size() >= kWriteBytes) Write();
}

absl::Status TraceFile::Flush() {
  if (!pending_.empty()) Write();
  if (error_ == 0) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("cannot write the timeline to ", path_, ": ", std::strerror(error_)));
}

int TraceFile::RowFor(const Event& event) {
  std::vector<Row>& rows = rows_[{event.track.kind, event.track.number, event.track.device}];
  for (Row& row : rows) {
    if (event.end_ns <= event.begin_ns) return row.id;
    if (row.end_ns > event.begin_ns) continue;
    row.end_ns = event.end_ns;
    return row.id;
  }
  rows.push_back({pid_ % 100'000 * 10'000 + ++row_count_, event.end_ns});
  AddMetadata("thread_name", rows.back().id, "\"name\":" + JsonString(TrackName(event.track)));
  return rows.back().id;
}

void TraceFile::AddMetadata(const char* name, int row, const std::string& arguments) {
  absl::StrAppend(&pending_, ",\n{\"name\":\"", name, R"(","ph":"M","pid":)", pid_,
                  ",\"tid\":", row, ",\"args\":{", arguments, "}}");
}

void TraceFile::Write() {
  const auto size = static_cast<int64_t>(pending_.size());
  absl::StrAppend(&pending_, kClosing);
  if (error_ == 0) {
    errno = ENOSPC;  // A short write means that the disk is full.
    if (pwrite(file_, pending_.data(), pending_.size(), written_) == std::ssize(pending_)) {
      written_ += size;
    } else {
      error_ = errno;
      // Go back to the last complete JSON. That needs no new space on the disk.
      if (ftruncate(file_, written_) == 0 &&
          pwrite(file_, kClosing.data(), kClosing.size(), written_) < 0)
        error_ = errno;
    }
  }
  pending_.clear();
}

}  // namespace devguard

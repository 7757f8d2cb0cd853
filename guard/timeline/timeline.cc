#include "guard/timeline/timeline.h"

#include <cxxabi.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "guard/base/clock.h"
#include "guard/base/paths.h"
#include "guard/base/threads.h"

namespace devguard {
namespace {

constexpr size_t kMaxWaiting = 1 << 19;
constexpr size_t kLaunchSlots = 1 << 20;
constexpr size_t kMaxNameBytes = 160;

std::string Microseconds(absl::string_view key, int64_t nanoseconds) {
  return absl::StrCat(",\"", key, "_us\":", static_cast<double>(nanoseconds) / 1000);
}

// Passes on, in order, the records whose `time` is before the horizon.
template <typename Record, typename Time, typename Take>
void Drain(std::vector<Record>& records, int64_t horizon, const Time& time, const Take& take) {
  const auto later = std::partition(records.begin(), records.end(),
                                    [&](const Record& record) { return time(record) < horizon; });
  std::sort(records.begin(), later,
            [&](const Record& a, const Record& b) { return time(a) < time(b); });
  std::for_each(records.begin(), later, take);
  records.erase(records.begin(), later);
}

}  // namespace

Timeline::Timeline(const std::string& path, const std::string& process, const SiteTable& sites,
                   Ledger& ledger)
    : sites_(sites), ledger_(ledger), file_(path, process, NowNs()), launches_(kLaunchSlots) {
  summary_.file = path;
}

template <typename Item>
void Timeline::Post(std::vector<Item> Inbox::*list, const Item& item) {
  const std::lock_guard lock(inbox_mutex_);
  if ((inbox_.*list).size() < kMaxWaiting) {
    (inbox_.*list).push_back(item);
  } else {
    ++lost_;
  }
}

void Timeline::AddLaunch(uint32_t correlation, ExpressionId expression) {
  Post(&Inbox::launches, {correlation, expression});
}

void Timeline::AddCall(const TransferEvent& event, ExpressionId expression) {
  const bool timed = event.begin_ns != TransferEvent::kUntimed;
  const int64_t begin = timed ? event.begin_ns : NowNs();
  if (timed) AddLaunch(event.correlation, expression);
  Post(&Inbox::host, {event.kind == TransferKind::kSync ? "sync" : "copy_call",
                      TransferKindName(event.kind),
                      {begin, begin + event.blocked_ns, expression},
                      ThisThreadsId(),
                      event.bytes});
}

void Timeline::AddSync(const Span& stall, int64_t sync_begin) {
  Post(
      &Inbox::host,
      {"sync", "sync", {sync_begin, stall.end, stall.expression}, ThisThreadsId(), 0, stall.begin});
}

void Timeline::AddMark(const char* category, const char* name, ExpressionId expression) {
  const int64_t now = NowNs();
  Post(&Inbox::host, {category, name, {now, now, expression}, ThisThreadsId()});
}

void Timeline::AddArrow(const char* name, const Moment& from, const Moment& to) {
  // A viewer only draws arrows between spans.
  constexpr int64_t kSpanNs = 1000;
  const int64_t arrow = ++arrows_;
  for (const auto& [end, sign] : {std::pair(from, 1), std::pair(to, -1)}) {
    Post(&Inbox::host, {"race",
                        name,
                        {end.time_ns, end.time_ns + kSpanNs, end.expression},
                        end.thread,
                        0,
                        0,
                        sign * arrow});
  }
}

void Timeline::AddRecords(const std::vector<GpuRecord>& records) {
  const std::lock_guard lock(inbox_mutex_);
  if (inbox_.gpu.size() < kMaxWaiting) {
    inbox_.gpu.insert(inbox_.gpu.end(), records.begin(), records.end());
  } else {
    lost_ += std::ssize(records);
  }
}

void Timeline::AddLost(int64_t records) {
  const std::lock_guard lock(inbox_mutex_);
  lost_ += records;
}

void Timeline::Collect() {
  {
    const std::lock_guard lock(inbox_mutex_);
    std::swap(inbox_, spare_);
    summary_.lost_records = lost_;
  }
  for (const auto& launch : spare_.launches) launches_[launch.first % kLaunchSlots] = launch;
  for (GpuRecord& record : spare_.gpu) {
    if (record.type == GpuRecord::kKernel) record.name = KernelName(record.name).c_str();
    gpu_.push_back(record);
  }
  host_.insert(host_.end(), spare_.host.begin(), spare_.host.end());
  spare_.launches.clear();
  spare_.gpu.clear();
  spare_.host.clear();
}

absl::Status Timeline::Settle(int64_t horizon, bool last) {
  const std::lock_guard lock(mutex_);
  Collect();
  // A buffer that CUPTI holds back must not hold back everything else for ever.
  if (last || gpu_.size() + host_.size() > kMaxWaiting) horizon = NowNs() + 1;
  Drain(
      gpu_, horizon, [](const GpuRecord& record) { return record.begin; },
      [this](const GpuRecord& record) { WriteGpu(record); });
  Drain(
      host_, horizon, [](const HostRecord& record) { return record.span.end; },
      [this](const HostRecord& record) { WriteHost(record); });
  analysis_.Settle(horizon, last, [this](const Stall& stall) { WriteStall(stall); });
  close_up_.Take(analysis_.kernels(), sites_, summary_.picture);
  return file_.Flush();
}

TimelineSummary Timeline::Summary() {
  const std::lock_guard lock(mutex_);
  return summary_;
}

ExpressionId Timeline::SpotOf(uint32_t correlation) const {
  const auto& [known, expression] = launches_[correlation % kLaunchSlots];
  return known == correlation ? expression : kNowhere;
}

const std::string& Timeline::SiteArguments(ExpressionId expression) {
  std::string& text = site_arguments_[expression];
  if (text.empty()) {
    const Site& site = sites_.SiteOf(expression);
    text = absl::StrCat("\"file\":", JsonString(KnownName(site.file)), ",\"line\":", site.line,
                        ",\"function\":", JsonString(site.function));
  }
  return text;
}

const std::string& Timeline::KernelName(const char* symbol) {
  std::string& name = kernel_names_[absl::string_view(symbol)];
  if (name.empty()) {
    const std::unique_ptr<char, void (*)(void*)> plain(
        abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
    name = JsonString(absl::string_view(plain ? plain.get() : symbol).substr(0, kMaxNameBytes));
  }
  return name;
}

void Timeline::WriteGpu(const GpuRecord& record) {
  ++summary_.records;
  const Span span{record.begin, record.end, SpotOf(record.correlation)};
  const TraceFile::Track track{TraceFile::Track::kStream, record.stream,
                               static_cast<int>(record.device)};
  std::string arguments =
      absl::StrCat(SiteArguments(span.expression), ",\"stream\":", record.stream,
                   record.from_graph ? ",\"graph\":true" : "");
  if (record.type != GpuRecord::kKernel) absl::StrAppend(&arguments, ",\"bytes\":", record.bytes);
  if (record.type != GpuRecord::kCopy) {
    const bool is_kernel = record.type == GpuRecord::kKernel;
    analysis_.AddKernel(span);
    return file_.Add({track, is_kernel ? "kernel" : "gpu_memset",
                      is_kernel ? record.name : "\"memset\"", arguments, span.begin, span.end});
  }
  if (record.kind <= TransferKind::kDeviceToHost)
    absl::StrAppend(&arguments, ",\"memory\":", record.pageable ? "\"pageable\"" : "\"pinned\"");
  file_.Add({track, "gpu_memcpy", absl::StrCat("\"", TransferKindName(record.kind), "\""),
             arguments, span.begin, span.end});
  // To the host, a copy within the GPU is queued work like any kernel.
  record.kind == TransferKind::kDeviceToDevice ? analysis_.AddKernel(span)
                                               : analysis_.AddCopy(span);
  if (record.kind != TransferKind::kDeviceToDevice) close_up_.AddCopy(span);
  ledger_.Update(span.expression, [&](Ledger::Row& row) {
    Costs::Transfers& sums = row.of(record.kind);
    ++sums.timed_on_gpu;
    sums.gpu_ns += span.end - span.begin;
    if (!record.from_graph) return;  // Otherwise its call has been counted.
    ++sums.count;
    sums.bytes += record.bytes;
  });
}

void Timeline::WriteHost(const HostRecord& record) {
  ++summary_.records;
  if (record.stall_begin != 0)
    analysis_.AddStall({record.stall_begin, record.span.end, record.span.expression});
  const std::string arguments =
      absl::StrCat(SiteArguments(record.span.expression),
                   record.bytes > 0 ? absl::StrCat(",\"bytes\":", record.bytes) : "");
  file_.Add({{TraceFile::Track::kThread, record.thread},
             record.category,
             absl::StrCat("\"", record.name, "\""),
             arguments,
             record.span.begin,
             record.span.end,
             record.arrow});
}

void Timeline::WriteStall(const Stall& stall) {
  const Costs::Stalls& costs = stall.costs;
  ledger_.Update(stall.span.expression, [&](Ledger::Row& row) { row.Add({.stalls = costs}); });
  close_up_.AddStall(stall);
  const std::string arguments = absl::StrCat(
      SiteArguments(stall.span.expression), Microseconds("kernel_wait", costs.kernel_wait_ns),
      Microseconds("copy", costs.copy_ns), Microseconds("idle", costs.idle_ns));
  file_.Add(
      {{TraceFile::Track::kIdle}, "idle", "\"idle\"", arguments, stall.gap.begin, stall.gap.end});
}

}  // namespace devguard

// Joins the host's calls with the GPU's records, and streams both to the trace and the ledger.
#ifndef DEVGUARD_GUARD_TIMELINE_TIMELINE_H_
#define DEVGUARD_GUARD_TIMELINE_TIMELINE_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"
#include "guard/timeline/close_up.h"
#include "guard/timeline/stalls.h"
#include "guard/timeline/trace_file.h"
#include "guard/transfers/ledger.h"

namespace devguard {

// A kernel, copy or memset, as the GPU ran it.
struct GpuRecord {
  enum Type : uint8_t { kKernel, kCopy, kMemset };

  Type type = kKernel;
  TransferKind kind{};
  bool pageable = false;
  bool from_graph = false;
  uint32_t correlation = 0;
  uint32_t device = 0;
  uint32_t stream = 0;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t bytes = 0;
  const char* name = "";  // A kernel's symbol. It must last until the next Settle.
};

// The Add methods take one short lock, so CUPTI callbacks may call them. Settle may run on any
// thread. Memory is bounded: what does not fit is counted as lost.
class Timeline {
 public:
  Timeline(const std::string& path, const std::string& process, const SiteTable& sites,
           Ledger& ledger);

  void AddLaunch(uint32_t correlation, ExpressionId expression);
  void AddCall(const TransferEvent& event, ExpressionId expression);
  void AddSync(const Span& stall, int64_t sync_begin);
  void AddMark(const char* category, const char* name,
               ExpressionId expression);  // Both strings must be static.
  struct Moment {
    int64_t time_ns;
    int thread;
    ExpressionId expression;
  };
  void AddArrow(const char* name, const Moment& from, const Moment& to);
  void AddRecords(const std::vector<GpuRecord>& records);
  void AddLost(int64_t records);

  // Writes what began before `horizon`, all of which must have been added.
  absl::Status Settle(int64_t horizon, bool last);
  TimelineSummary Summary();

 private:
  struct HostRecord {
    const char* category;
    const char* name;
    Span span;
    int thread;
    int64_t bytes = 0;
    int64_t stall_begin = 0;  // Set for a timed sync.
    int64_t arrow = 0;
  };
  struct Inbox {
    std::vector<std::pair<uint32_t, ExpressionId>> launches;
    std::vector<HostRecord> host;
    std::vector<GpuRecord> gpu;
  };

  template <typename Item>
  void Post(std::vector<Item> Inbox::*list, const Item& item);
  void Collect();
  ExpressionId SpotOf(uint32_t correlation) const;
  const std::string& SiteArguments(ExpressionId expression);
  const std::string& KernelName(const char* symbol);
  void WriteGpu(const GpuRecord& record);
  void WriteHost(const HostRecord& record);
  void WriteStall(const Stall& stall);

  std::atomic<int64_t> arrows_ = 0;
  std::mutex inbox_mutex_;
  Inbox inbox_;
  int64_t lost_ = 0;

  std::mutex mutex_;  // Guards all of the members below.
  const SiteTable& sites_;
  Ledger& ledger_;
  TraceFile file_;
  Inbox spare_;
  std::vector<GpuRecord> gpu_;
  std::vector<HostRecord> host_;
  // Direct-mapped by correlation id, which counts up.
  std::vector<std::pair<uint32_t, ExpressionId>> launches_;
  absl::node_hash_map<ExpressionId, std::string> site_arguments_;
  absl::node_hash_map<std::string, std::string> kernel_names_;
  StallAnalysis analysis_;
  CloseUpChooser close_up_;
  TimelineSummary summary_;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TIMELINE_TIMELINE_H_

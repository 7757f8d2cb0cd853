// The part of _devguard._native behind strict(), allow() and budget().
#include <pybind11/stl.h>

#include "absl/strings/str_cat.h"
#include "bindings/guard/callbacks.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/ledger_source.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/scopes.h"
#include "bindings/memory/live_memory.h"
#include "bindings/module/parts.h"
#include "guard/base/format.h"
#include "guard/memory/survey.h"
#include "guard/process/snapshot.h"
#include "guard/transfers/budget.h"

namespace devguard {
namespace {

// One run of a `with` statement.
struct OpenBlock {
  explicit OpenBlock(ScopeBlock::Kind kind) { block->kind = kind; }

  std::shared_ptr<ScopeBlock> block = std::make_shared<ScopeBlock>();
  Limits limits;
  std::optional<Bookmark> start;
  std::optional<int64_t> memory_limit;
  py::object peak_watch;              // See torch_hooks/peaks.py.
  std::optional<int64_t> peak_bytes;  // Empty if the allocator keeps no statistics.
  MemoryByOrigin memory_at_start;
};

OpenBlock Allowing(const std::vector<std::string>& names) {
  OpenBlock open(ScopeBlock::kAllow);
  if (names.empty()) open.block->allowed.set();
  for (const std::string& name : names)
    open.block->allowed.set(static_cast<size_t>(Value(ParseRule(name))));
  return open;
}

OpenBlock Budgeting(std::optional<int64_t> syncs, std::optional<int64_t> copies,
                    std::optional<int64_t> bytes, std::optional<int64_t> memory) {
  OpenBlock open(ScopeBlock::kBudget);
  open.limits = {syncs, copies, bytes};
  open.start = Bookmark::Now();
  open.memory_limit = memory;
  if (memory) {
    open.memory_at_start = LiveTrackedMemory().origins;
    open.peak_watch = python.watch_peak();
  }
  return open;
}

std::string MemoryFailure(const OpenBlock& open) {
  if (!open.memory_limit) return "";
  if (!open.peak_bytes) {
    return "devguard: the memory budget cannot be checked, because the allocator keeps no "
           "statistics. A pluggable allocator, such as RMM's, has none.";
  }
  if (*open.peak_bytes <= *open.memory_limit) return "";
  MemoryByOrigin gained = LiveTrackedMemory().origins;
  for (const auto& [expression, live] : open.memory_at_start)
    gained[expression].Add({-live.bytes, -live.tensors});
  return DescribeMemoryExcess(*open.peak_bytes, *open.memory_limit,
                              MemoryByLine(gained, Runtime::Get().sites()));
}

std::string WhyUnchecked(const OpenBlock& open) {
  const ScopeBlock& block = *open.block;
  std::string reason(Runtime::Get().BudgetBlindness(block.begin_ns));
  if (const char* library = block.unseen_library)
    reason = absl::StrCat("copies and syncs inside ", library, " were not counted without CUPTI");
  if (block.has_replayed_copies && (open.limits.copies || open.limits.bytes))
    reason = "a CUDA graph was replayed, and the copies in graphs are not counted";
  return reason.empty() ? "" : "devguard: the budget cannot be checked, because " + reason;
}

std::string TransferFailure(const OpenBlock& open) {
  if (!open.limits.syncs && !open.limits.copies && !open.limits.bytes) return "";
  Runtime& runtime = Runtime::Get();
  std::unique_lock lock(open.block->mutex);
  const CostTable costs = open.block->spent;
  lock.unlock();
  const std::vector<Transfer> spent = TransfersByLine(costs, runtime.sites());
  if (DescribeExcess(open.limits, spent, {}).empty()) return WhyUnchecked(open);
  return DescribeExcess(open.limits, spent, Snapshot(&*open.start).findings);
}

// Why a block whose body has raised nothing still fails. Empty if it does not.
py::object FailureOf(const OpenBlock& open) {
  const ScopeBlock& block = *open.block;
  if (block.kind == ScopeBlock::kAllow) return Text("");
  if (block.kind == ScopeBlock::kBudget) {
    const std::string transfers = TransferFailure(open);
    const std::string memory = MemoryFailure(open);
    return Text(transfers + (transfers.empty() || memory.empty() ? "" : "\n") + memory);
  }
  if (!block.unraised.empty()) return Text(block.unraised);
  if (!block.raised.empty())
    return Text("A handler swallowed this strict error.\n" + block.raised.front());
  return Text(Runtime::Get().StrictBlindness(block.begin_ns, CurrentScope().allowed));
}

}  // namespace

void BindScopes(py::module_& module) {
  py::class_<OpenBlock>(module, "Block")
      .def_static("strict", [] { return OpenBlock(ScopeBlock::kStrict); })
      .def_static("allow", Allowing)
      .def_static("budget", Budgeting)
      .def("enter",
           [](const OpenBlock& open, py::handle generator_frame) {
             if (!generator_frame.is_none())
               open.block->generator = Frame::Of(generator_frame.ptr()).address();
             if (open.block->kind != ScopeBlock::kAllow) BeforeCheckedScope();
             EnterBlock(open.block);
             Notify<&Observer::catch_up>();
           })
      .def("leave",
           [](OpenBlock& open) {
             if (open.block->kind != ScopeBlock::kAllow) CatchUpWithLibraries();
             Notify<&Observer::catch_up>();
             LeaveBlock(open.block);
             if (open.peak_watch)
               open.peak_bytes = open.peak_watch.attr("stop")().cast<std::optional<int64_t>>();
           })
      .def("is_in_force",
           [](const OpenBlock& open) {
             return std::ranges::count(CoveringBlocks(), open.block) > 0;
           })
      .def("failure", FailureOf);
  module.def("current_mode", [] { return ModeName(CurrentScope().mode()); });
  module.def("strict_blindness", [](const Bookmark& since) {
    return Text(Runtime::Get().StrictBlindness(since.time_ns));
  });
  module.def("parse_bytes", [](const std::string& text) { return Value(ParseBytes(text)); });
}

}  // namespace devguard

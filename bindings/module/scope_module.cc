#include "bindings/module/scope_module.h"

#include <pybind11/stl.h>

#include "bindings/guard/scopes.h"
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
};

OpenBlock Allowing(const std::vector<std::string>& names) {
  OpenBlock open(ScopeBlock::kAllow);
  if (names.empty()) open.block->allowed.set();
  for (const std::string& name : names)
    open.block->allowed.set(static_cast<size_t>(Value(ParseRule(name))));
  return open;
}

OpenBlock Budgeting(std::optional<int64_t> syncs, std::optional<int64_t> copies,
                    std::optional<int64_t> bytes) {
  OpenBlock open(ScopeBlock::kBudget);
  open.limits = {syncs, copies, bytes};
  open.start = Bookmark::Now();
  return open;
}

std::string BudgetFailure(const OpenBlock& open) {
  Runtime& runtime = Runtime::Get();
  std::unique_lock lock(open.block->mutex);
  const CostTable costs = open.block->spent;
  lock.unlock();
  const std::vector<Transfer> spent = TransfersByLine(costs, runtime.sites());
  if (DescribeExcess(open.limits, spent, {}).empty())
    return runtime.BudgetBlindness(open.block->begin_ns);
  return DescribeExcess(open.limits, spent, Snapshot(&*open.start).findings);
}

// Why a block whose body has raised nothing still fails. Empty if it does not.
py::object FailureOf(const OpenBlock& open) {
  const ScopeBlock& block = *open.block;
  if (block.kind == ScopeBlock::kAllow) return Text("");
  if (block.kind == ScopeBlock::kBudget) return Text(BudgetFailure(open));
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
             EnterBlock(open.block);
           })
      .def("leave", [](const OpenBlock& open) { LeaveBlock(open.block); })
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

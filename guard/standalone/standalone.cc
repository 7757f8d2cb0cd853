// libdevguard_libtorch.so: the guard for a C++ program with no Python. The preload library loads
// it before main(). No call can be repeated here, so the dispatcher's fallback stays on.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/version.h>
#include <unistd.h>

#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "guard/base/console.h"
#include "guard/process/finish.h"
#include "guard/process/outputs.h"
#include "guard/process/runtime.h"
#include "guard/process/strict_exit.h"
#include "guard/repair/refused_call.h"
#include "guard/rules/mixed_devices.h"
#include "guard/simulator/device.h"
#include "guard/simulator/operators.h"
#include "guard/standalone/native_site.h"

namespace devguard {
namespace {

Explanation ExplainNatively(const RefusedCall& found) {
  const Operand& stray = found.stray();
  const char* device = stray.destination.is_cpu() ? "torch::kCPU" : "torch::kCUDA";
  Explanation explanation;
  explanation.message = ExplainStray({found.op, stray, found.plan.anchor >= 0}, Cure{}).message;
  explanation.hint = absl::StrFormat("%1$s = %1$s.to(%2$s);", stray.argument, device);
  return explanation;
}

class NativePlanner final : public InDispatcherPlanner {
  bool ShouldRepair(const RefusedCall& found) noexcept override {
    Runtime& runtime = Runtime::Get();
    if (found.fault() || !runtime.Works(Part::kGuard)) return false;
    try {
      return Respond(found, runtime);
    } catch (const std::exception& failure) {
      runtime.Fail(Part::kGuard, failure.what());
      return false;
    }
  }

  static bool Respond(const RefusedCall& found, Runtime& runtime) {
    const auto [site, handled] = FindNativeSite();
    const Options& options = runtime.options();
    const Rule rule = found.plan.rule;
    const Obstacle obstacle = found.plan.obstacle;
    const Decision decision =
        Decide({options.mode, handled, options.Suppresses(rule, site.file), obstacle});
    if (!decision.record) return decision.repair;

    if (options.mode == Mode::kStrict) runtime.CountStrictFailure(site.file);
    const FindingStore::Key key(rule, *decision.record, runtime.sites().InternSite(site));
    const int64_t bytes = decision.repair ? found.bytes : 0;
    if (runtime.findings().Repeat(key, bytes)) return decision.repair;
    Explanation explanation = ExplainNatively(found);
    if (decision.repair) explanation.outcome = found.Outcome();
    if (obstacle != Obstacle::kNone)
      explanation.outcome = absl::StrCat("Not migrated: ", Reason(obstacle), ".");
    // C++ has no warnings, and its exceptions take no notes.
    if (runtime.findings().Add(key, site, explanation, bytes)) {
      PrintLine(FormatFinding(rule, site, explanation));
      SaveFinding({rule, *decision.record, site, explanation, 1, bytes});
    }
    return decision.repair;
  }
};

absl::Status ReadOptions(Options& options) {
  constexpr absl::string_view kPrefix = "DEVGUARD_";
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::pair<absl::string_view, absl::string_view> variable =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    if (!absl::StartsWithIgnoreCase(variable.first, kPrefix)) continue;
    const absl::Status status = options.Set(variable.first.substr(kPrefix.size()), variable.second);
    if (!status.ok())
      return absl::InvalidArgumentError(absl::StrCat(variable.first, ": ", status.message()));
  }
  options.timeline.clear();
  AnchorOutputs(options);
  return CheckOutputs(options);
}

absl::Status Arm(const Options& options) {
  // The upper bytes hold the major and minor version, which decide the layout of libtorch's types.
  constexpr int kPatchAndBelow = 48;
  if (aoti_torch_abi_version() >> kPatchAndBelow != uint64_t{TORCH_ABI_VERSION} >> kPatchAndBelow) {
    return absl::FailedPreconditionError("devguard was built for libtorch " TORCH_VERSION
                                         ". Build it again for this program's.");
  }
  Runtime& runtime = Runtime::Get();
  if (options.simulate > 0) {
    runtime.MarkSimulated();
    // Without Python nothing is counted, and no race is looked for.
    static uintptr_t (*address_of)(void* storage) = nullptr;
    simulator::InstallDevices(
        options.simulate,
        {{[](const TransferEvent& /*event*/) {}, [](const Fence& /*from*/, const Fence& /*to*/) {},
          [](const Fence& /*fence*/) {}},
         [](uintptr_t /*address*/, int64_t /*bytes*/, const Fence& /*stream*/) {},
         [](uintptr_t /*address*/, const Fence& /*stream*/) {},
         [](const Fence& /*stream*/, bool /*begins*/) {},
         [](CaptureRefusal /*refusal*/) {},
         [] { return false; },
         &address_of});
    simulator::AdoptOperators();
  }
  if (options.mode == Mode::kOff) return absl::OkStatus();
  ErrorText error{};
  const TorchApi* api = devguard_torch_api(&error);
  if (api == nullptr) return absl::InternalError(error.text);
  api->intercept(new NativePlanner);
  runtime.NoteGap(Part::kTransfers, "they are not counted in programs without Python");
  return absl::OkStatus();
}

[[gnu::constructor]] void Start() {
  Options options;
  if (const absl::Status status = ReadOptions(options); !status.ok()) {
    PrintLine("devguard: ", status.message());
    _exit(2);
  }
  Runtime::Get().SetOptions(options);
  for (const auto& [variable, claim] : OutputClaims(options))
    setenv(variable.c_str(), claim.c_str(), 1);
  if (const absl::Status status = Arm(options); !status.ok()) {
    Runtime::Get().Fail(Part::kGuard, status.message());
    if (options.mode == Mode::kStrict) _exit(1);
  }
  WatchStrictExit();
  std::atexit(Finish);
}

}  // namespace
}  // namespace devguard

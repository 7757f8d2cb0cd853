#include "guard/policy/policy.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace devguard {
namespace {

// These modules make plots, logs and scores, so nobody expects a gradient to flow through them.
constexpr const char* kReaders[] = {
    "matplotlib", "mpl_toolkits", "seaborn",      "plotly",          "PIL",
    "imageio",    "wandb",        "tensorboardX", "sklearn.metrics", "skimage.metrics"};

}  // namespace

const char* ActionName(Action action) {
  constexpr const char* kNames[] = {"migrated", "raised", "observed"};
  return kNames[static_cast<int>(action)];
}

Decision Decide(const Situation& situation) {
  if (situation.mode == Mode::kOff) return {};
  const bool possible = situation.mode == Mode::kMigrate && situation.obstacle == Obstacle::kNone;
  const bool repair = possible && !situation.handled && !situation.handled_further_out;
  // A handler at the site was written for this call. One further out may hide a real fault.
  const bool is_meant =
      situation.handled || (possible && situation.handled_further_out && situation.expected);
  Decision decision;
  decision.repair = repair;
  if (situation.suppressed) return decision;
  decision.annotate = !repair;
  if (repair) {
    decision.record = Action::kMigrated;
  } else if (!is_meant) {
    decision.record = situation.mode == Mode::kObserve ? Action::kObserved : Action::kRaised;
  }
  return decision;
}

const char* Reason(Obstacle obstacle) {
  switch (obstacle) {
    case Obstacle::kNone:
      break;
    case Obstacle::kCutsGradient:
      return "it requires grad, and no gradient can pass through numpy. If you need one, compute "
             "this in torch";
    case Obstacle::kNoHostType:
      return "numpy has no such dtype";
    case Obstacle::kLeftOutOfOptimizer:
      return "the optimizer holds the rest of the model but not these layers, so they would never "
             "train";
    case Obstacle::kHoldsNoData:
      return "a tensor on meta holds no data";
    case Obstacle::kCapturing:
      return "a CUDA graph is being captured, and its replays would not repeat the copy";
    case Obstacle::kOpaque:
      return "a tensor subclass or another backend decides where its data lives";
    case Obstacle::kSharesMemory:
      return "the operands share memory, or are meant to, and a copy would not";
    case Obstacle::kUnrepeatable:
      return "the operator may already have written to its arguments or reached other processes";
    case Obstacle::kSeveralRanks:
      return "this is one of several ranks, and they could all end up on one GPU";
    case Obstacle::kForked:
      return "CUDA cannot start again in a forked process";
    case Obstacle::kWrittenCopy:
      return "the array is a copy, so a write to it would never reach the tensor";
    case Obstacle::kDistributed:
      return "DDP, FSDP or DataParallel has already laid the model out, and moving these tensors "
             "would break its buckets, shards or replicas";
    case Obstacle::kNoRepair:
      return "nothing in a running program can cure this";
    case Obstacle::kNoLeaf:
      return "making it a leaf now would cut it off from the original";
    case Obstacle::kWatched:
      return "checkpointing, a saved-tensor hook, a tracer or a dispatch mode has already seen the "
             "refused call, and would count a second one";
    case Obstacle::kRandomDrawn:
      return "the refused call may already have drawn random numbers";
    case Obstacle::kStaleValue:
      return "a hook computes it from the parameters before each call of its module, so here it "
             "may be out of date";
    case Obstacle::kUnknownOwner:
      return "devguard could not tell which module and optimizer this parameter belongs to";
    case Obstacle::kUnseenWrites:
      return "the two are meant to share memory, and devguard cannot see every write to this "
             "tensor, to pass it on to a copy";
    case Obstacle::kSharedHostCopy:
      return "the program keeps the result of .cpu() or its like on this tensor. On the CPU that "
             "is no copy, so a write would change it too";
    case Obstacle::kSharedState:
      return "this parameter or buffer shares its memory with another tensor, and moving its "
             "module would part them. Move the module, or, to keep them shared, move that tensor";
    case Obstacle::kNamedView:
      return "it is a view of a larger tensor. Move the view to leave that tensor as it is, or "
             "move the whole tensor to write to it";
    case Obstacle::kDrawnOnHost:
      return "this lazy module has drawn its first weights on the CPU, and would have drawn others "
             "on the GPU";
    case Obstacle::kTracedWrite:
      return "the traced graph would update the running statistics in a step of its own, which "
             "checkpointing may skip";
    case Obstacle::kWiderResult:
      return "the result needs a wider type. numpy would make a new tensor, and torch would write "
             "to this one";
    case Obstacle::kOtherResultType:
      return "numpy and torch would give the result different types. Move the array for torch's, "
             "or the tensor for numpy's";
    case Obstacle::kRetryFailed:
      return "the call also failed with its arguments moved";
    case Obstacle::kRetryFailedAfterMove:
      return "the call also failed with its arguments moved. Its module's state is in use, and "
             "stays on the GPU";
  }
  return "";
}

std::string WhyNotMigrated(const Situation& situation) {
  if (situation.mode != Mode::kMigrate) return "";
  const bool obstructed = situation.obstacle != Obstacle::kNone;
  if (!obstructed && !situation.handled && !situation.handled_further_out) return "";
  return absl::StrCat(
      situation.obstacle == Obstacle::kRetryFailedAfterMove ? "Moved, but " : "Not migrated: ",
      obstructed
          ? Reason(situation.obstacle)
          : "an except clause, a with block or code that waits for this job may handle the error",
      ".");
}

bool OnlyReads(absl::string_view module) {
  return std::any_of(std::begin(kReaders), std::end(kReaders), [&](const char* reader) {
    absl::string_view rest = module;
    return absl::ConsumePrefix(&rest, reader) && (rest.empty() || rest.front() == '.');
  });
}

bool NumpyLacks(absl::string_view dtype_name) {
  return dtype_name == "bfloat16" || absl::StartsWith(dtype_name, "float8");
}

Obstacle HostReadObstacle(const TensorFacts& tensor, bool caller_only_reads) {
  if (tensor.place.opaque) return Obstacle::kOpaque;
  if (caller_only_reads) return Obstacle::kNone;
  if (tensor.needs_gradient) return Obstacle::kCutsGradient;
  return NumpyLacks(tensor.dtype_name) ? Obstacle::kNoHostType : Obstacle::kNone;
}

}  // namespace devguard

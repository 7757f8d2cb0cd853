#include "guard/repair/placement.h"

#include <algorithm>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace devguard {
namespace {

using Names = absl::Span<const absl::string_view>;

// These copy between devices, or read nothing but the other operand's shape and dtype.
constexpr absl::string_view kCrossDevice[] = {"copy_",
                                              "copy",
                                              "_foreach_copy_",
                                              "_foreach_copy",
                                              "to",
                                              "_to_copy",
                                              "type_as",
                                              "expand_as",
                                              "view_as",
                                              "reshape_as",
                                              "resize_as_",
                                              "is_same_size",
                                              "result_type",
                                              "broadcast_tensors",
                                              "is_set_to",
                                              "atleast_1d",
                                              "atleast_2d",
                                              "atleast_3d",
                                              "_has_compatible_shallow_copy_type",
                                              "slice_scatter",
                                              "select_scatter",
                                              "diagonal_scatter",
                                              "as_strided_scatter",
                                              "ctc_loss",
                                              "bernoulli",
                                              "bernoulli_"};
constexpr absl::string_view kIndexing[] = {"index",      "_unsafe_index",    "index_put",
                                           "index_put_", "_index_put_impl_", "_unsafe_index_put"};
constexpr absl::string_view kAliasing[] = {"set_", "set", "set_data"};
// Kernels read these on the host, wherever the data is.
constexpr absl::string_view kHostArguments[] = {"batch_sizes", "tensor_indices_or_sections"};
// Statistics that are updated in place although the schema does not say so.
constexpr absl::string_view kHiddenWrites[] = {"running_mean", "running_var", "running_min",
                                               "running_max"};

bool Among(Names names, absl::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// These work through their lists one position at a time.
bool IsListwise(absl::string_view name) {
  return absl::StartsWith(name, "_foreach_") || absl::StartsWith(name, "_amp_foreach_") ||
         absl::StartsWith(name, "_fused_ada") || absl::StartsWith(name, "_fused_sgd");
}

bool BelongsOnHost(absl::string_view name, absl::string_view argument) {
  return Among(kHostArguments, argument) ||
         (name == "_pack_padded_sequence" && argument == "lengths") ||
         (absl::StartsWith(name, "_foreach_") && argument == "scalars");
}

bool WrittenInSecret(absl::string_view name, absl::string_view argument) {
  return Among(kHiddenWrites, argument) || (name == "fused_moving_avg_obs_fake_quant" &&
                                            (argument == "scale" || argument == "zero_point"));
}

bool IsCpuScalar(const Operand& operand) {
  return operand.device().is_cpu() && operand.tensor.place.scalar && !operand.written;
}

bool IsFused(absl::string_view name) { return absl::StartsWith(name, "_fused_"); }

// Collects the moves of one call into a plan.
class PlanBuilder {
 public:
  PlanBuilder(absl::string_view name, absl::Span<Operand> operands)
      : name_(name), operands_(operands) {}

  void Send(Operand& operand, Device destination, const Operand* anchor, Rule rule) {
    operand.destination = destination;
    if (!operand.moves()) return;
    // The lists of a fused optimizer go to the kernel as pointers, step counters included.
    const bool doubtful = IsCpuScalar(operand) && !(IsFused(name_) && operand.element >= 0);
    if (plan_.found() && (doubtful || !plan_.doubtful)) return;
    plan_.rule = rule;
    plan_.stray = static_cast<int>(&operand - operands_.data());
    plan_.anchor = anchor == nullptr ? -1 : static_cast<int>(anchor - operands_.data());
    plan_.doubtful = doubtful;
  }

  // Brings `group` together on a GPU: that of a written operand, which then needs no copy back.
  void Gather(const std::vector<Operand*>& group) {
    const Operand* anchor = nullptr;
    for (const Operand* operand : group) {
      if (operand->device().is_cpu()) continue;
      if (anchor == nullptr || Rank(*operand) > Rank(*anchor)) anchor = operand;
    }
    if (anchor == nullptr) return;
    for (Operand* operand : group) Send(*operand, anchor->device(), anchor, Rule::kMixedDevices);
  }

  const Plan& plan() const { return plan_; }

 private:
  static int Rank(const Operand& operand) {
    return (operand.device().is_cuda() ? 2 : 0) + (operand.written ? 1 : 0);
  }

  absl::string_view name_;
  absl::Span<Operand> operands_;
  Plan plan_;
};

// The indexed tensor stays where it is: it may be a table that is too large for the GPU.
void PlanIndexing(const std::vector<Operand*>& operands, PlanBuilder& builder) {
  const Operand& self = *operands.front();
  for (Operand* operand : operands) {
    const bool legal = operand->element >= 0 && operand->device().is_cpu();
    if (!legal) builder.Send(*operand, self.device(), &self, Rule::kMixedDevices);
  }
}

// Each position of the lists is a call of its own, and may be on a device of its own.
void PlanListwise(const std::vector<Operand*>& operands, PlanBuilder& builder) {
  std::vector<std::vector<Operand*>> positions;
  std::vector<Operand*> shared;
  for (Operand* operand : operands) {
    if (operand->element < 0) {
      if (!IsCpuScalar(*operand)) shared.push_back(operand);
      continue;
    }
    positions.resize(std::max<size_t>(positions.size(), operand->element + 1));
    positions[operand->element].push_back(operand);
  }
  // A tensor that all positions use ties them to one device.
  if (!shared.empty()) {
    for (const auto& position : positions)
      shared.insert(shared.end(), position.begin(), position.end());
    positions = {shared};
  }
  for (const auto& position : positions) builder.Gather(position);
}

// A later position may read what an earlier one wrote, which a copy made beforehand would miss.
bool MovesSharedWrite(absl::Span<const Operand> operands) {
  absl::flat_hash_map<void*, const Operand*> writers;
  for (const Operand& operand : operands) {
    if (operand.written) writers[operand.tensor.place.storage] = &operand;
  }
  return std::any_of(operands.begin(), operands.end(), [&](const Operand& operand) {
    const auto writer = writers.find(operand.tensor.place.storage);
    return writer != writers.end() && writer->second->element != operand.element &&
           (operand.moves() || writer->second->moves());
  });
}

Obstacle FindObstacle(absl::string_view op, absl::Span<const Operand> operands) {
  absl::string_view name = op;
  const bool builtin = absl::ConsumePrefix(&name, "aten::");
  if (IsListwise(name) && MovesSharedWrite(operands)) return Obstacle::kSharesMemory;
  if (builtin && Among(kAliasing, name)) return Obstacle::kSharesMemory;
  if (absl::StrContains(op, "c10d")) return Obstacle::kUnrepeatable;
  for (const Operand& operand : operands) {
    const Place& place = operand.tensor.place;
    if (place.device.type == Device::kMeta) return Obstacle::kHoldsNoData;
    if (place.opaque || place.device.type == Device::kOther) return Obstacle::kOpaque;
    if (operand.written && !builtin) return Obstacle::kUnrepeatable;
  }
  return Obstacle::kNone;
}

Operand* FindKind(absl::Span<Operand> operands, Operand::Kind kind) {
  auto* found = std::find_if(operands.begin(), operands.end(),
                             [kind](const Operand& operand) { return operand.kind == kind; });
  return found == operands.end() ? nullptr : found;
}

void PlanTensors(absl::string_view name, absl::Span<Operand> operands, bool training,
                 PlanBuilder& builder) {
  std::vector<Operand*> data;
  data.reserve(operands.size());
  for (Operand& operand : operands) {
    if (operand.kind != Operand::kTensor) continue;
    operand.written |= training && WrittenInSecret(name, operand.argument);
    if (BelongsOnHost(name, operand.argument)) {
      builder.Send(operand, Device{}, nullptr, Rule::kCpuArgument);
    } else {
      data.push_back(&operand);
    }
  }
  if (data.empty()) return;
  if (Among(kIndexing, name)) {
    PlanIndexing(data, builder);
  } else if (IsListwise(name)) {
    PlanListwise(data, builder);
  } else {
    builder.Gather(data);
  }
}

// A generator's stream cannot move, so the operator goes to the generator and the result comes
// back.
void FollowGenerator(absl::Span<Operand> operands, Plan& plan) {
  const Operand* generator = FindKind(operands, Operand::kGenerator);
  const Operand* data = FindKind(operands, Operand::kDevice);
  if (data == nullptr) data = FindKind(operands, Operand::kTensor);
  if (generator == nullptr || data == nullptr || generator->device().type == data->destination.type)
    return;
  plan = {.rule = Rule::kCpuArgument,
          .stray = static_cast<int>(generator - operands.data()),
          .result = data->destination};
  for (Operand& operand : operands) {
    const bool is_there = operand.device().type == generator->device().type;
    operand.destination = is_there ? operand.device() : generator->device();
  }
}

// An ordinal that does not exist, or a copy out of meta.
Plan PlanMissing(absl::string_view name, absl::Span<Operand> operands, int gpu_count) {
  Operand* device = FindKind(operands, Operand::kDevice);
  if (device == nullptr) return {};
  if (name == "to" && operands.front().device().type == Device::kMeta &&
      device->device().type != Device::kMeta) {
    return {.rule = Rule::kMissingDevice, .stray = 0};
  }
  if (!device->device().is_cuda() || gpu_count == 0 || device->device().index < gpu_count)
    return {};
  device->destination = {Device::kCuda};
  return {.rule = Rule::kMissingDevice, .stray = static_cast<int>(device - operands.data())};
}

// Brings the operands of one position, or all of them, to the device of the first that is written.
bool GatherAtTarget(absl::Span<Operand> operands, int element) {
  const auto belongs = [element](const Operand& operand) {
    return operand.kind == Operand::kTensor && (element < 0 || operand.element == element);
  };
  const auto* target = absl::c_find_if(
      operands, [&](const Operand& operand) { return belongs(operand) && operand.written; });
  if (target == operands.end() || !target->moves()) return false;
  const Device home = target->device();
  const Device planned = target->destination;
  for (Operand& operand : operands) {
    if (belongs(operand) && operand.destination == planned) operand.destination = home;
  }
  return true;
}

// As in torch.index_add(table, 0, index, rows, out=table).
bool OutputIsAnInput(absl::Span<const Operand> operands) {
  const Operand& last = operands.back();
  return last.is_out && absl::c_count_if(operands, [](const auto& o) { return o.written; }) == 1 &&
         absl::c_any_of(operands, [&](const Operand& operand) {
           return !operand.written && operand.tensor.place.storage == last.tensor.place.storage;
         });
}

}  // namespace

bool RunAtTarget(absl::string_view op, absl::Span<Operand> operands) {
  const absl::string_view name = absl::StripPrefix(op, "aten::");
  if (!IsListwise(name)) {
    const bool in_place = absl::EndsWith(name, "_") && operands.front().written;
    return (in_place || OutputIsAnInput(operands)) && GatherAtTarget(operands, -1);
  }
  // The other kernels need all positions on one device. They write every element of each.
  const bool independent =
      absl::StartsWith(name, "_foreach_") && absl::c_none_of(operands, [](const Operand& operand) {
        return operand.element < 0 && !operand.device().is_cpu();
      });
  bool changed = false;
  for (const Operand& operand : operands) {
    if (independent && operand.written && operand.moves())
      changed |= GatherAtTarget(operands, operand.element);
  }
  return changed;
}

Plan PlanPlacement(absl::string_view op, absl::Span<Operand> operands, int gpu_count,
                   bool training) {
  for (Operand& operand : operands) operand.destination = operand.device();
  const absl::string_view name = absl::StripPrefix(op, "aten::");
  Plan plan = PlanMissing(name, operands, gpu_count);
  if (!plan.found()) {
    PlanBuilder builder(name, operands);
    const bool has_out =
        absl::EndsWith(name, "_scatter") && !operands.empty() && operands.back().written;
    if (!Among(kCrossDevice, name) || has_out) PlanTensors(name, operands, training, builder);
    plan = builder.plan();
    FollowGenerator(operands, plan);
  }
  if (plan.found()) plan.obstacle = FindObstacle(op, operands);
  return plan;
}

bool MovesHiddenWrite(absl::string_view op, absl::Span<const Operand> operands) {
  return absl::c_any_of(operands, [&](const Operand& operand) {
    return operand.written && operand.moves() &&
           WrittenInSecret(absl::StripPrefix(op, "aten::"), operand.argument);
  });
}

bool BlamesDevices(absl::string_view error) {
  const std::string text = absl::AsciiStrToLower(error);
  return absl::StrContains(text, "cpu") || absl::StrContains(text, "cuda") ||
         absl::StrContains(text, "gpu") || absl::StrContains(text, "device");
}

bool AcceptsAnyDevices(absl::string_view name) { return Among(kCrossDevice, name); }

bool TakesHostArguments(absl::string_view name) {
  return Among({"_pack_padded_sequence", "_pad_packed_sequence", "tensor_split", "lstm", "gru",
                "rnn_tanh", "rnn_relu"},
               name);
}

// svd transposes one of its out= tensors first, and does not turn it back on failure.
bool WritesBeforeRefusing(absl::string_view name) { return IsListwise(name) || name == "svd"; }

}  // namespace devguard

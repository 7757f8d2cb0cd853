#include "bindings/tracking.h"

#include "bindings/moved_leaves.h"
#include "bindings/recipes.h"
#include "bindings/tensors.h"
#include "guard/core/runtime.h"

namespace devguard {
namespace {

[[gnu::noinline]] void TrackMove(const Hook& hook, PyObject* from, PyObject* to,
                                 const Caller& caller) {
  const Place source = PlaceOf(from);
  const Place result = PlaceOf(to);
  const Move move{caller.spot, source.device, result.device, ResultIsDiscarded()};
  const bool moved_leaf =
      caller.direct && !move.discarded && torch.api.describe(Unwrap(from)).trainable_leaf;
  const bool is_known = FindOrigin(result) != nullptr;
  Origin* before = FindOrigin(source);
  if (move.discarded && source.storage != nullptr) {
    (before != nullptr ? *before : origins->Insert(source.storage)).Add(move);
  } else if (!is_known) {
    Origin origin = Origin::Moved(before, move, hook.name);
    if (source.device.is_cuda() && result.device.is_cpu())
      origin.recipe = {Recipe::kDownloaded, 0, false, caller.spot};
    origin.moved_leaf = moved_leaf;
    origins->Insert(result.storage) = std::move(origin);
  }
  NoteCopy(from, to, caller);
  if (moved_leaf) ContainAll(Part::kSilentFaults, [&] { WatchMovedLeaf(from, to, caller.spot); });
}

[[gnu::hot]] void TrackTensor(const Call& call, PyObject* tensor, const Caller& caller) {
  const Place result = PlaceOf(tensor);
  if (result.storage == nullptr) return;

  PyObject* first = nullptr;
  bool is_alias = false;
  int parents = 0;
  Origin origin;
  call.ForEachArgument([&](PyObject* argument, Call::Position /*position*/) {
    if (is_alias || !IsTensor(argument)) return;
    const Place place = PlaceOf(argument);
    if (first == nullptr) first = argument;
    is_alias = place.storage == result.storage;
    // Hints only trace tensors that were left on the CPU, so GPU work skips the lookups.
    if (is_alias || !result.device.is_cpu() || !place.device.is_cpu()) return;
    const Origin* parent = FindOrigin(place);
    const SpotId placed = parent == nullptr ? kNowhere : parent->placed;
    origin.placed = parents++ == 0 || origin.placed == placed ? placed : kNowhere;
    if (parent != nullptr) origin.placed_by = parent->placed_by;
  });
  if (is_alias) return;
  if (call.hook().copies && first != nullptr && PlaceOf(first).device != result.device)
    return TrackMove(call.hook(), first, tensor, caller);
  if (FindOrigin(result) != nullptr) return;

  origin.made = caller.spot;
  if (result.device.is_cpu()) origin.recipe = RecipeOf(call, tensor, caller.spot);
  if (result.device.is_cuda() && first != nullptr) pace.OnWork(caller.spot, caller.direct);
  if (first == nullptr) {
    origin.placed = origin.made;
    origin.placed_by = call.hook().name;
  }
  origins->Insert(result.storage) = std::move(origin);
}

}  // namespace

void StartTracking() {
  origins = new OriginTable({torch.api.watch, torch.api.unwatch_if_dead, torch.api.unwatch});
}

[[gnu::hot]] void Track(const Call& call, PyObject* result) {
  const bool is_tensor = IsTensor(result);
  if ((!is_tensor && !PyTuple_Check(result)) || (call.hook().copies && result == call.self()))
    return;
  const Caller caller = CurrentCallerWithGil();
  if (!is_tensor || !TrackIfCommon(call.hook(), call.self(), result, caller))
    TrackOtherResult(call, result, caller);
}

[[gnu::hot]] bool TrackCommonCopy(const Hook& hook, PyObject* self, PyObject* result,
                                  const Caller& caller) {
  if (self == nullptr || !IsTensor(self) || Py_REFCNT(result) != 1) return false;
  const Place source = PlaceOf(self);
  const Place target = PlaceOf(result);
  if (source.device == target.device) return TrackCommonResult(self, result, caller);
  if (!source.device.is_cpu() || source.dtype != target.dtype ||
      torch.api.requires_grad(Unwrap(self)) || !WasSmallBlockingCopy(caller.spot) ||
      ResultIsDiscarded())
    return false;
  Origin* before = origins->FindOnHost(source.storage);
  if (before != nullptr && (before->moves || before->recipe.kind != Recipe::kData)) return false;
  void* storage = torch.api.watch_if_new(Unwrap(result)).made;
  if (storage == nullptr) return false;
  if (before != nullptr) before->recipe.uploaded = true;
  origins->Adopt({storage, hook.name, caller.spot, target.device.index});
  return true;
}

[[gnu::hot]] void TrackOtherResult(const Call& call, PyObject* result, const Caller& caller) {
  Runtime& runtime = Runtime::Get();
  if (!runtime.Works(Part::kOrigins)) return;
  try {
    ForEachTensor<1>(result, [&](PyObject* tensor) {
      if (tensor == result || !TrackCommonResult(nullptr, tensor, caller))
        TrackTensor(call, tensor, caller);
    });
  } catch (const std::exception& failure) {
    runtime.Fail(Part::kOrigins, failure.what());
  }
}

void TrackRelocation(const Origin* before, Device source, PyObject* tensor, SpotId spot) {
  const Place place = PlaceOf(tensor);
  if (FindOrigin(place) != nullptr) return;
  origins->Insert(place.storage) = Origin::Moved(before, {spot, source, place.device}, "");
}

[[gnu::hot]] Origin* FindOrigin(const Place& place) {
  if (origins == nullptr) return nullptr;
  return place.device.is_cpu() ? origins->FindOnHost(place.storage) : origins->Find(place.storage);
}

History HistoryOf(const Place& place, SpotId fault) {
  const Origin* origin = FindOrigin(place);
  if (origin == nullptr || origin->made == kNowhere) return {};
  const SiteTable& sites = Runtime::Get().sites();
  const bool temporary =
      origin->placed != kNowhere && sites.spot(origin->made).site == sites.spot(fault).site;
  const SpotId shown = temporary ? origin->placed : origin->made;
  const bool moved = origin->moves && std::any_of(origin->moves->begin(), origin->moves->end(),
                                                  [&](const Move& move) {
                                                    return move.spot == shown && !move.discarded;
                                                  });
  return {sites.SiteOf(shown), moved, origin->placed_by};
}

}  // namespace devguard

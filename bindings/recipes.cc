#include "bindings/recipes.h"

#include "bindings/operators.h"
#include "bindings/races.h"
#include "bindings/scopes.h"
#include "bindings/success_path.h"
#include "bindings/tracking.h"
#include "bindings/transfers.h"
#include "guard/core/advice.h"
#include "guard/core/intake.h"
#include "guard/core/runtime.h"

namespace devguard {
namespace {

// Timing slows every call down a little, so it waits until a habit shows.
constexpr int64_t kRepeatsBeforeTiming = 3;

int64_t Elements(const TensorFacts& tensor) {
  return tensor.bytes / std::max<int>(tensor.place.element_bytes, 1);
}

Recipe::Kind Judge(const Recipe& recipe, const TensorFacts& source, int64_t sent) {
  if (recipe.kind == Recipe::kConstant && (recipe.uploaded || !source.pristine))
    return Recipe::kData;
  if (recipe.kind == Recipe::kWidened && (recipe.uploaded || sent < kWidenedBytes))
    return Recipe::kData;
  return recipe.kind == Recipe::kDownloaded && recipe.uploaded ? Recipe::kData : recipe.kind;
}

void CountHabits(Recipe recipe, const TensorFacts& source, bool pageable, const LatestCopy& copy) {
  const int64_t sent = copy.event.bytes;
  // A blocking .to(device, dtype) casts on the host.
  if (recipe.kind == Recipe::kData && sent > source.bytes &&
      copy.event.kind == TransferKind::kHostToDevice) {
    recipe = {Recipe::kWidened, source.place.element_bytes, false, copy.spot};
  }
  const Recipe::Kind kind = Judge(recipe, source, sent);
  if (kind == Recipe::kData && !pageable) return;
  const RuleSet allowed = CurrentScope().allowed;
  Runtime& runtime = Runtime::Get();
  runtime.ledger().Update(copy.spot, [&](Ledger::Row& row) {
    Costs::Habits& habits = row.habits;
    habits.pageable += pageable && !Has(allowed, Rule::kPageableCopy) ? 1 : 0;
    if (kind == Recipe::kData) return;
    habits.built_on_host += kind == Recipe::kConstant && !Has(allowed, Rule::kBuiltOnHost) ? 1 : 0;
    habits.round_trips +=
        kind == Recipe::kDownloaded && !copy.round_trip && !Has(allowed, Rule::kRoundTrip) ? 1 : 0;
    if (kind == Recipe::kWidened && !Has(allowed, Rule::kWidenedUpload)) {
      ++habits.widened;
      habits.widened_bytes += sent - Elements(source) * recipe.narrow_bytes;
    }
    row.cause = recipe.cause;
    habits.timed_builds += recipe.build_ns > 0 ? 1 : 0;
    habits.build_ns += recipe.build_ns;
    const int64_t repeats = habits.built_on_host + habits.round_trips + habits.widened;
    if (runtime.timeline() != nullptr && repeats >= kRepeatsBeforeTiming) alerts |= kTimingBuilds;
  });
}

}  // namespace

[[gnu::hot]] Recipe RecipeOf(const Call& call, PyObject* result, SpotId spot) {
  Recipe recipe{call.hook().random ? Recipe::kData : Recipe::kConstant, 0, false, spot};
  PyObject* parent = nullptr;
  Recipe inherited;
  int parents = 0;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    const Origin* origin = FindOrigin(PlaceOf(tensor));
    inherited = origin != nullptr ? origin->recipe : Recipe{};
    parent = tensor;
    recipe.build_ns = std::max(recipe.build_ns, inherited.build_ns);
    const bool is_first = parents++ == 0;
    if (recipe.kind == Recipe::kDownloaded || call.hook().access == Hook::kNoData) return;
    if (inherited.kind == Recipe::kDownloaded && !inherited.uploaded) {
      recipe = {Recipe::kDownloaded, 0, false, inherited.cause, recipe.build_ns};
    } else if (recipe.kind == Recipe::kConstant) {
      // With two factories behind it, mending one would not be enough.
      const bool constant = inherited.kind == Recipe::kConstant &&
                            (is_first || recipe.cause == inherited.cause) &&
                            torch.api.describe(Unwrap(tensor)).pristine;
      recipe.kind = constant ? Recipe::kConstant : Recipe::kData;
      recipe.cause = inherited.cause;
    }
  });
  if (recipe.kind == Recipe::kConstant && (parents == 0 || call.hook().access == Hook::kNoData) &&
      !call.hook().fills)
    recipe.kind = Recipe::kData;
  if (recipe.kind == Recipe::kData && parents == 1 && call.hook().access != Hook::kNoData &&
      !call.hook().random) {
    const uint8_t from = PlaceOf(parent).element_bytes;
    const uint8_t to = PlaceOf(result).element_bytes;
    const bool stays_wide = inherited.kind == Recipe::kWidened && to > inherited.narrow_bytes;
    if ((stays_wide || to > from) && Elements(torch.api.describe(Unwrap(parent))) ==
                                         Elements(torch.api.describe(Unwrap(result)))) {
      recipe = {Recipe::kWidened, stays_wide ? inherited.narrow_bytes : from, false,
                stays_wide ? inherited.cause : spot, stays_wide ? recipe.build_ns : 0};
    }
  }
  if (call.begin_ns != 0) recipe.build_ns += NowNs() - call.begin_ns;
  return recipe;
}

[[gnu::hot]] bool WasSmallBlockingCopy(SpotId spot) {
  const LatestCopy& copy = ThisThreadsCopy();
  return copy.spot == spot && copy.awaited && copy.event.bytes < kLargeCopyBytes;
}

void NoteCopy(PyObject* source, PyObject* target, const Caller& caller) {
  const bool download = PlaceOf(target).device.is_cpu();
  const LatestCopy copy = ThisThreadsCopy();
  const Device gpu = PlaceOf(download ? source : target).device;
  const TensorFacts host = torch.api.describe(Unwrap(download ? target : source));
  if (!gpu.is_cuda() || !host.place.device.is_cpu() || host.place.storage == nullptr ||
      host.bytes == 0)
    return;
  if (!SyncsAreWatched() || copy.spot == kNowhere) return;
  ForgetThisThreadsCopy();
  const bool large = copy.event.bytes >= kLargeCopyBytes;
  const bool unawaited = !copy.awaited && copy.event.host == host.data;
  const bool pinned = (large || unawaited) && torch.api.is_pinned(host.data);
  Origin* origin = FindOrigin(host.place);
  if (origin == nullptr && pinned) origin = &origins->Insert(host.place.storage);
  const Recipe recipe = origin != nullptr && !download ? origin->recipe : Recipe{};
  if (origin != nullptr && !download) origin->recipe.uploaded = true;
  const bool on_side_stream = copy.event.fence.type == Fence::kNonBlockingStream;
  if (unawaited && (pinned || (on_side_stream && !download))) {
    PyObject* on_host = download ? target : source;
    WatchInFlight({caller.spot, gpu, download, recipe.uploaded}, pinned ? on_host : nullptr,
                  download ? source : target, copy.event.fence);
  }
  // Under a dispatch mode, the copy is booked on a line of the mode's.
  if (!caller.through_library && copy.spot == caller.spot) CountHabits(recipe, host, large && !pinned, copy);
}

PyObject* GuardCopyInPlace(const Call& call) {
  PyObject* result = GuardOperator(call);
  if (result == nullptr || call.positional().empty() || !IsTensor(call.positional().front()))
    return result;
  PyObject* source = call.positional().front();
  if (PlaceOf(source).device == PlaceOf(call.self()).device) return result;
  ContainAll(Part::kOrigins, [&] { NoteCopy(source, call.self(), CurrentCallerWithGil()); });
  return result;
}

// The hint for a mask depends on its shape, which the source does not show.
[[gnu::hot]] PyObject* GuardIndexing(const Call& call) {
  PyObject* result = GuardOperator(call);
  PyObject* key = call.positional().front();
  if (result == nullptr || !IsTensor(key) || PlaceOf(key).element_bytes != 1) return result;
  if (!PlaceOf(key).device.is_cuda()) return result;
  const bool partial =
      torch.api.describe(Unwrap(key)).dims != torch.api.describe(Unwrap(call.self())).dims;
  ContainAll(Part::kOrigins, [&] {
    Runtime::Get().ledger().Update(CurrentCallerWithGil().spot, [&](Ledger::Row& row) {
      ++row.habits.masks;
      row.habits.partial_masks += partial ? 1 : 0;
    });
  });
  return result;
}

}  // namespace devguard

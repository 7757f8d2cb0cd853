#include "bindings/asserts/value_checks.h"

#include <array>
#include <chrono>

#include "absl/container/flat_hash_map.h"
#include "bindings/asserts/uploads.h"
#include "bindings/guard/access_feed.h"
#include "bindings/guard/ledger_source.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/scopes.h"
#include "cupti_hooks/driver_objects.h"
#include "guard/check_kernel/launcher.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

// After this many clean reads, devguard stops waiting for the GPU there, and uses the check kernel.
constexpr int kMaxFruitlessReads = 8;
// A stream may be held at a gate that the program opens later, so a read gives up after this long,
// and leaves the values to the check kernel. Each time it does, that expression's next wait is
// shorter.
constexpr std::chrono::microseconds kLongestWait = std::chrono::seconds(1);
constexpr std::chrono::microseconds kShortestWait = std::chrono::milliseconds(1);

struct Launch {
  int64_t ticket = 0;
  uint32_t clean_syncs = 0;
  CheckedUse use;
};

struct Checks {
  static Checks& Get() {
    static auto* const checks = new Checks;
    return *checks;
  }

  Launch& LaunchOf(int64_t ticket) { return launches[ticket % launches.size()]; }

  bool before_each_launch = false;
  int64_t latest_ticket = 0;
  absl::flat_hash_map<ExpressionId, int> fruitless_reads;
  absl::flat_hash_map<ExpressionId, std::chrono::microseconds> shortened_waits;
  // The latest read that gave up, by GPU and stream. Until it has run, no other is tried there.
  absl::flat_hash_map<std::pair<int, uintptr_t>, int64_t> overdue_tickets;
  // CUDA queues about a thousand kernels, and each check kernel has an operator after it.
  std::array<Launch, 512> launches;
};

[[gnu::hot]] CheckedUse UseOf(const Call& call, const DemandedValues& demanded,
                              const Values& values, const KnownValues* known) {
  CheckedUse use{.demand = demanded.demand,
                 .tensor = values.Describe(),
                 .type = values.elements().type,
                 .caller = CallerOfTransfer(),
                 .is_method = call.self() != nullptr && IsTensor(call.self())};
  for (int i = 0; i < use.tensor.dims; ++i)
    use.repeated_dims |= values.elements().sizes[i] != use.tensor.sizes[i] ? 1 << i : 0;
  use.was_uploaded =
      known != nullptr && known->upload && known->WasUploaded(values.readable().extent);
  if (use.was_uploaded) {
    use.made = known->upload->expression;
  } else if (const Origin* origin = FindOrigin(use.tensor.place);
             origin != nullptr && values.readable().version <= 0) {
    use.made = origin->made;
  }
  return use;
}

GpuStream StreamOf(const Values& values) {
  return {values.device().index, CurrentStream(values.device().index).handle};
}

// A non-blocking download may be filling it. The operator's own upload would queue behind that, and
// so see other values than the host sees now.
bool MayStillArrive(const Values& on_host) {
  return (!SyncsAreWatched() ||
          (Runtime::Get().stream_order().pending() & StreamOrder::kDownload) != 0) &&
         torch.api.is_pinned(on_host.elements().data);
}

// Waits for the stream. Returns false if the GPU could not be asked, or has not answered in time.
bool ReadOnGpu(GpuStream stream, const Elements& elements, const Bounds& bounds,
               std::optional<Sighting>& sighting) {
  Checks& checks = Checks::Get();
  const std::pair key(stream.gpu, stream.handle);
  if (const auto overdue = checks.overdue_tickets.find(key);
      overdue != checks.overdue_tickets.end()) {
    if (!check_kernel::HasFinished(overdue->second)) return false;
    checks.overdue_tickets.erase(overdue);
  }
  const int64_t ticket = ++checks.latest_ticket;
  if (!check_kernel::LaunchAndMark(stream, elements, bounds, ticket)) return false;
  const ExpressionId expression = CurrentCallerWithGil().expression;
  const auto shortened = checks.shortened_waits.find(expression);
  const auto limit = shortened != checks.shortened_waits.end() ? shortened->second : kLongestWait;
  bool is_done = false;
  {
    const py::gil_scoped_release unlocked;
    is_done = check_kernel::Await(stream, ticket, limit);
  }
  if (is_done) {
    sighting = check_kernel::SightingOf(ticket);
  } else {
    checks.overdue_tickets[key] = ticket;
    checks.shortened_waits[expression] = std::max(limit / 4, kShortestWait);
  }
  return is_done;
}

// One read of a whole data set clears all of its batches that lie before or after the bad values.
void ReadWholeUpload(GpuStream stream, const Values& values, const Bounds& bounds, Extent upload,
                     KnownValues& known) {
  const int64_t element = values.Describe().place.element_bytes;
  const char* storage =
      static_cast<const char*>(values.elements().data) - values.readable().extent.begin;
  const Elements all{storage + upload.begin, (upload.end - upload.begin) / element,
                     values.elements().type};
  std::optional<Sighting> sighting;
  if (!ReadOnGpu(stream, all, bounds, sighting)) return;
  known.NoteLook({upload.begin, sighting ? upload.begin + sighting->first * element : upload.end},
                 bounds);
  if (sighting) known.NoteLook({upload.begin + (sighting->last + 1) * element, upload.end}, bounds);
}

[[gnu::hot]] std::optional<Sighting> CheckOnGpu(const Call& call, const DemandedValues& demanded,
                                                const Values& values, KnownValues& known) {
  const Bounds& bounds = demanded.demand.bounds;
  const Extent extent = values.readable().extent;
  const GpuStream stream = StreamOf(values);
  if (IsProfiling() || !check_kernel::CanLaunch(stream)) return std::nullopt;
  Checks& checks = Checks::Get();
  const Scope scope = CurrentScope();
  if (scope.mode() == Mode::kOff || Has(scope.allowed, Rule::kDeviceAssert)) return std::nullopt;
  bool reads = scope.mode() == Mode::kStrict ||
               (checks.before_each_launch && scope.mode() == Mode::kMigrate);
  const std::optional<Upload> upload = known.WasUploaded(extent) ? known.upload : std::nullopt;
  if (upload && !upload->range) WantRangesOf(upload->expression);
  const Caller caller = CurrentCallerWithGil();
  // A library may have built the index from the user's. Naming that one takes a live context.
  const bool may_be_users =
      upload || (caller.through_library && values.elements().type == ElementType::kInt64);
  if (may_be_users && !reads && scope.mode() == Mode::kMigrate) {
    int& fruitless = checks.fruitless_reads[caller.expression];
    reads = fruitless < kMaxFruitlessReads;
    fruitless += reads ? 1 : 0;
  }
  if (upload && reads && scope.mode() == Mode::kMigrate && !checks.before_each_launch &&
      !extent.has_holes && extent.end - extent.begin < upload->extent.end - upload->extent.begin) {
    ReadWholeUpload(stream, values, bounds, upload->extent, known);
    if (known.NeedsNoLook(extent, bounds)) return std::nullopt;
  }
  std::optional<Sighting> sighting;
  if (reads && ReadOnGpu(stream, values.elements(), bounds, sighting)) {
    // A program that handles the error and goes on has not waited for nothing.
    if (sighting) return checks.fruitless_reads.erase(caller.expression), sighting;
  } else {
    const int64_t ticket = ++checks.latest_ticket;
    check_kernel::Launch(stream, values.elements(), bounds, ticket);
    checks.LaunchOf(ticket) = {ticket, step_counter.clean_syncs(),
                               UseOf(call, demanded, values, &known)};
  }
  if (values.readable().version != Readable::kNoVersion) known.NoteLook(extent, bounds);
  return std::nullopt;
}

}  // namespace

[[gnu::hot]] std::optional<BadValue> CheckValues(const Call& call, const DemandedValues& demanded) {
  const Values values(demanded.values, INT32_MAX);
  if (!values.can_be_read()) return std::nullopt;
  const CheckedCall::Kind kind = demanded.demand.call->kind;
  // torch refuses whole numbers as probabilities.
  if (kind >= CheckedCall::kBinaryLoss && IsInteger(values.elements().type)) return std::nullopt;
  const Bounds& bounds = demanded.demand.bounds;
  std::shared_ptr<KnownValues> known;
  std::optional<Sighting> sighting;
  if (values.device().is_cuda()) {
    // The simulator's values can be read in a capture, but are not those of the replays.
    if (DriverObjects::Get().IsAnyCaptured() && Runtime::Get().simulated() && IsCapturingGraph())
        [[unlikely]]
      return std::nullopt;
    // A race is waited out first, or the check would see values that the operator never gets.
    if (Runtime::Get().stream_order().is_watching()) [[unlikely]]
      torch.api.report_read(Unwrap(demanded.values), demanded.demand.call->name);
    known = KnownValuesOf(demanded.values, values.readable());
  }
  const bool has_kernel = known && !Runtime::Get().simulated();
  // Now, while torch is loading its own kernels. Later the program may count on there being no
  // wait.
  if (has_kernel && check_kernel::NeedsLoading(values.device().index) && !IsProfiling() &&
      CurrentScope().mode() != Mode::kOff) [[unlikely]]
    check_kernel::Load(StreamOf(values));
  if (known && known->NeedsNoLook(values.readable().extent, bounds)) return std::nullopt;
  if (has_kernel) {
    sighting = CheckOnGpu(call, demanded, values, *known);
  } else if ((known || values.device().is_cpu()) &&
             !ValueRange::Of(values.elements()).IsInside(bounds)) {
    sighting = FindOutOfBounds(values.elements(), bounds);
  }
  if (!sighting || (!known && MayStillArrive(values))) return std::nullopt;
  BadValue bad{UseOf(call, demanded, values, known.get()), *sighting};
  if (bounds.has_ignored) {
    const Bounds mended{bounds.lowest, bounds.highest, sighting->value, true};
    if (has_kernel) {
      ReadOnGpu(StreamOf(values), values.elements(), mended, sighting);
    } else {
      sighting = FindOutOfBounds(values.elements(), mended);
    }
    bad.use.has_other_bad_labels = sighting.has_value();
  }
  return bad;
}

std::optional<BadValue> BadValueSeenOnGpu() {
  const int64_t ticket = check_kernel::LatestTicketWithSighting();
  if (ticket == 0) return std::nullopt;
  const Launch& launch = Checks::Get().LaunchOf(ticket);
  const std::optional<Sighting> sighting = check_kernel::SightingOf(ticket);
  if (launch.ticket != ticket || !sighting) return std::nullopt;
  // After a clean sync, the operator has evidently accepted the value. That sync says nothing of
  // other streams, so only a value that may have wrapped around is doubted.
  const bool may_wrap =
      launch.use.demand.call->negatives == CheckedCall::kWrapIfDeterministic && sighting->value < 0;
  if (may_wrap && launch.clean_syncs != step_counter.clean_syncs()) return std::nullopt;
  return BadValue{launch.use, *sighting};
}

void CheckBeforeEachLaunch() { Checks::Get().before_each_launch = true; }

}  // namespace devguard

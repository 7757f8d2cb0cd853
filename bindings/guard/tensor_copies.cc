#include "bindings/guard/tensor_copies.h"

#include "bindings/guard/ledger_source.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/scopes.h"
#include "bindings/guard/tensors.h"
#include "guard/transfers/host_wait.h"

namespace devguard {

namespace {

// If devguard came late, the ledger cannot tell pageable memory from pinned. Here torch can.
[[gnu::cold]] void ChargeHiddenWait(const TensorCopy& copy) {
  TransferEvent event = copy.call.event;
  if (copy.call.awaited || WaitOf(event).stalls || torch.api.is_pinned(copy.host.data)) return;
  event.memory = Memory::kPageable;
  if (!WaitOf(event).stalls) return;
  for (const auto& block : CoveringBlocks()) {
    if (block->kind == ScopeBlock::kBudget)
      block->Charge(copy.call.expression, {.kind = TransferKind::kSync});
  }
}

}  // namespace

[[gnu::hot]] void NoteCopy(PyObject* source, PyObject* target, const Caller& caller) {
  const bool download = DeviceOf(target).is_cpu();
  PyObject* host = download ? target : source;
  PyObject* gpu = download ? source : target;
  TensorCopy copy{host,
                  gpu,
                  torch.api.describe(Unwrap(host)),
                  DeviceOf(gpu),
                  download,
                  {},
                  caller,
                  ThisThreadsCopy()};
  const Place& place = copy.host.place;
  if (!copy.gpu.is_cuda() || !place.device.is_cpu() || place.storage == nullptr ||
      copy.host.bytes == 0)
    return;
  if (!download) Notify<&Observer::on_upload>(source, target, caller);
  if (!SyncsAreWatched() || copy.call.expression == kNowhere) return;
  ForgetThisThreadsCopy();
  if (copy.call.event.memory == Memory::kUnknownHost && open_blocks > 0) [[unlikely]]
    ChargeHiddenWait(copy);

  if (Origin* origin = download ? nullptr : FindOrigin(place)) {
    copy.lineage = origin->lineage;
    origin->lineage.uploaded = true;
  }
  Notify<&Observer::on_copy>(copy);
}

}  // namespace devguard

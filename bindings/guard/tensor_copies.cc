#include "bindings/guard/tensor_copies.h"

#include "bindings/guard/ledger_source.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/origin_lookup.h"

namespace devguard {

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

  if (Origin* origin = download ? nullptr : FindOrigin(place)) {
    copy.lineage = origin->lineage;
    origin->lineage.uploaded = true;
  }
  Notify<&Observer::on_copy>(copy);
}

}  // namespace devguard

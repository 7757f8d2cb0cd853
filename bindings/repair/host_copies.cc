#include "bindings/repair/host_copies.h"

#include "bindings/guard/origin_lookup.h"

namespace devguard {

void MarkAsStandIn(PyObject* tensor) {
  const Place place = PlaceOf(tensor);
  if (!place.device.is_cpu() || place.storage == nullptr) return;
  OriginFor(place).stands_in_for_gpu = true;
  to_hook->plain = false;
}

bool HasSharedHostCopy(PyObject* parameter) {
  const TensorFacts facts = torch.api.describe(Unwrap(parameter));
  const Origin* origin = FindOrigin(facts.place);
  return origin != nullptr && origin->taken_as_host_copy && facts.needs_gradient &&
         !torch.api.can_relocate(Unwrap(parameter), 1);
}

}  // namespace devguard

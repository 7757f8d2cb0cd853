#include "bindings/repair/shared_state.h"

#include "bindings/guard/containment.h"
#include "bindings/guard/origin_lookup.h"

namespace devguard {

SharedState FindHostCopy(const StateTensor& state) {
  const Aliasing aliasing = OriginFor(PlaceOf(state.tensor)).aliasing;
  if (!aliasing.taken_as_host_copy) return {};
  const bool is_kept = aliasing.taken_tensor == Unwrap(state.tensor) && state.is_held_elsewhere;
  if (!is_kept && state.other_users == 0) return {};
  return {Obstacle::kSharedHostCopy, is_kept};
}

SharedState FindSource(const StateTensor& state) {
  const Aliasing aliasing = OriginFor(PlaceOf(state.tensor)).aliasing;
  const bool is_parameter = PyObject_TypeCheck(state.tensor, torch.parameter);
  const Sharing sharing = torch.api.sharing(Unwrap(state.tensor));
  // Processes that train one model together go on sharing it on a GPU.
  const bool is_foreign =
      sharing.is_foreign && !py::handle(state.tensor).attr("is_shared")().cast<bool>();
  // Nothing was there before the module, so every alias has come from it.
  const bool is_own =
      !is_foreign && (is_parameter ? aliasing.made_for_parameter : aliasing.made_by_library);
  if (is_own && !state.is_registered_twice) return {};
  // Module.to() keeps the object of a parameter, but not that of a buffer.
  if (!is_parameter && state.is_held_elsewhere) return {Obstacle::kSharedState, true};

  if (!is_foreign && state.other_users == 0) return {};
  if (!is_parameter && aliasing.detached && !is_foreign && !state.is_registered_twice) return {};

  // Each of these has, or may have, an alias that is meant to follow it.
  const bool has_followers =
      is_own || aliasing.detached || sharing.is_referenced || state.has_alias_in_call;
  const bool is_plain = Py_IS_TYPE(state.tensor, is_parameter ? torch.parameter : torch.tensor);
  // The fix for a parameter outside any module may move the tensor that it was made from.
  const bool would_part = state.is_in_module || is_foreign;
  return {Obstacle::kSharedState, is_foreign,
          !has_followers && is_plain && sharing.is_leaf && would_part};
}

}  // namespace devguard

#include "bindings/repair/meant_moves.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/origin_tracking.h"
#include "bindings/repair/device_answers.h"
#include "bindings/repair/meant_devices.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

// Both storages are watched.
struct UnsureCopy {
  void* original;
  void* copy;
  ExpressionId move;
};

// Those of which both sides are still alive.
std::vector<UnsureCopy>& UnsureCopies() {
  static auto* const copies = new std::vector<UnsureCopy>;
  std::erase_if(*copies, [](const UnsureCopy& pair) {
    const bool has_original = !torch.api.unwatch_if_dead(pair.original);
    if (has_original && !torch.api.unwatch_if_dead(pair.copy)) return false;
    torch.api.unwatch(has_original ? pair.original : pair.copy);
    return true;
  });
  return *copies;
}

}  // namespace

py::object AsIfMoved(const Call& call, py::object result, Meant destination) {
  if (!IsTensor(result.ptr()) || !IsOnHost(result.ptr())) return result;
  void* const storage = MemoryOf(result.ptr()).storage;
  PyObject* source = MovedTensor(call);
  const bool is_alias =
      source != nullptr &&
      (source == result.ptr() || (storage != nullptr && MemoryOf(source).storage == storage));
  const Meant from = is_alias ? MeantDevice(source) : Meant::kCpu;
  if (is_alias && from == destination && from != Meant::kUnknown) return result;
  const bool has_array = torch.api.sharing(Unwrap(result.ptr())).is_foreign;
  if (is_alias || (has_array && destination != Meant::kCpu))
    result = (InsideGuard(), result.attr("clone")());
  Track(call, result.ptr());
  const Place memory = MemoryOf(result.ptr());
  NoteDevice(memory, destination, StandIn::kCertain);
  if (is_alias && storage != nullptr &&
      (from == Meant::kUnknown || destination == Meant::kUnknown)) {
    UnsureCopies().push_back({storage, memory.storage, CurrentCallerWithGil().expression});
    torch.api.watch(storage);
    torch.api.watch(memory.storage);
  }
  return result;
}

void CheckWritesToUnsureCopies(const Call& call) {
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    if (!IsWritten(call, position)) return;
    void* const storage = MemoryOf(tensor).storage;
    for (const UnsureCopy& pair : UnsureCopies()) {
      if (storage != pair.original && storage != pair.copy) continue;
      const Site& site = Runtime::Get().sites().SiteOf(pair.move);
      RefuseUnknownDevice(absl::StrCat("writes to a tensor which the move at ",
                                       FileAndLine(site.file, site.line),
                                       " might not copy on a GPU"));
    }
  });
}

}  // namespace devguard

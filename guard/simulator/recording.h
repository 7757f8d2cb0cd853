// The work of a captured graph. A capture runs each kernel, to learn the shapes of its results,
// and is undone at its end. A replay runs the kernels on whatever lies at their addresses by then.
#ifndef DEVGUARD_GUARD_SIMULATOR_RECORDING_H_
#define DEVGUARD_GUARD_SIMULATOR_RECORDING_H_

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "guard/abi/locks.h"

namespace devguard::simulator {

// Thread-safe.
class Recording {
 public:
  struct Operand {
    c10::Storage device;
    at::Tensor host;  // Over the twin. The kernel holds this same tensor.
    bool is_written;
  };

  Recording();

  // These two come before the kernel runs in the capture.
  void Save(const c10::Storage& device_storage);
  void Save(const at::Generator& host_generator);

  void Add(std::function<void()> kernel, c10::ArrayRef<Operand> operands);
  // What the capture has made holds zeros afterwards, as new memory of a GPU tends to.
  void Undo();
  void Replay();

 private:
  // A storage as it was in the capture.
  struct Place {
    c10::Storage twin;
    uintptr_t address = 0;
    size_t bytes = 0;
    bool is_new = false;
    std::vector<at::Tensor> tensors;
  };
  struct Node {
    std::function<void()> kernel;
    std::vector<std::pair<Place*, bool>> places;  // With whether it is written.
  };

  static void Exchange(Place& place, bool writes);

  Turn<std::recursive_mutex> turn_;
  const uint64_t first_lease_;
  std::map<std::pair<c10::StorageImpl*, uintptr_t>, Place> places_;
  std::vector<Node> nodes_;
  std::set<const void*> saved_;
  std::vector<std::function<void()>> undo_;
};

}  // namespace devguard::simulator

#endif  // DEVGUARD_GUARD_SIMULATOR_RECORDING_H_

#include "guard/simulator/recording.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "guard/simulator/memory.h"
#include "guard/simulator/pools.h"

namespace devguard::simulator {
namespace {

char* BytesOf(const c10::Storage& storage) { return static_cast<char*>(storage.mutable_data()); }

c10::Storage CopyOf(const c10::Storage& storage, size_t bytes) {
  c10::Storage copy(c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
                    c10::GetCPUAllocator(), /*resizable=*/true);
  std::copy_n(BytesOf(storage), std::min(bytes, storage.nbytes()), BytesOf(copy));
  return copy;
}

}  // namespace

Recording::Recording() : first_lease_(Lease::ListFromNowOn()) {}

void Recording::Save(const c10::Storage& device_storage) {
  const std::lock_guard turn(turn_);
  const Lease* lease = LeaseOf(device_storage);
  const c10::Storage twin = Twin(device_storage);
  if ((lease != nullptr && lease->serial() >= first_lease_) || !saved_.insert(twin.data()).second)
    return;
  undo_.emplace_back([twin, old = CopyOf(twin, twin.nbytes()),
                      borrowed = lease == nullptr ? device_storage : c10::Storage()] {
    std::copy_n(BytesOf(old), std::min(old.nbytes(), twin.nbytes()), BytesOf(twin));
  });
}

void Recording::Save(const at::Generator& host_generator) {
  const std::lock_guard turn(turn_);
  if (!saved_.insert(host_generator.unsafeGetGeneratorImpl()).second) return;
  undo_.emplace_back([generator = host_generator, state = host_generator.get_state()]() mutable {
    generator.set_state(state);
  });
}

void Recording::Add(std::function<void()> kernel, c10::ArrayRef<Operand> operands) {
  const std::lock_guard turn(turn_);
  Node node;
  for (const auto& [device, host, is_written] : operands) {
    Lease* lease = LeaseOf(device);
    if (lease == nullptr) {
      // Borrowed memory has no address, so the graph has to keep its lender.
      kernel = [kernel = std::move(kernel), lender = device] { kernel(); };
      continue;
    }
    lease->List();
    Place& place = places_[{host.storage().unsafeGetStorageImpl(), lease->address()}];
    if (!place.twin)
      place = {host.storage(), lease->address(), device.nbytes(), lease->serial() >= first_lease_};
    place.tensors.push_back(host);
    node.places.emplace_back(&place, is_written);
  }
  node.kernel = std::move(kernel);
  nodes_.push_back(std::move(node));
}

void Recording::Undo() {
  const std::lock_guard turn(turn_);
  for (const auto& undo : std::exchange(undo_, {})) undo();
  for (auto& [key, place] : places_) {
    if (place.is_new) std::fill_n(BytesOf(place.twin), place.twin.nbytes(), 0);
  }
}

// Copies between the place and the other storages that now have its addresses.
void Recording::Exchange(Place& place, bool writes) {
  if (place.twin.nbytes() != place.bytes) {
    // The twin has been resized, and has gone with its tensor to another address.
    place.twin = CopyOf(place.twin, place.bytes);
    for (const at::Tensor& tensor : place.tensors)
      tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(place.twin);
  }
  for (const auto& [address, twin] : Lease::Overlapping(place.address, place.bytes)) {
    if (twin.is_alias_of(place.twin)) continue;
    const uintptr_t begin = std::max(address, place.address);
    const size_t bytes = std::min(address + twin.nbytes(), place.address + place.bytes) - begin;
    char* own = BytesOf(place.twin) + (begin - place.address);
    char* other = BytesOf(twin) + (begin - address);
    std::copy_n(writes ? own : other, bytes, writes ? other : own);
  }
}

void Recording::Replay() {
  const std::lock_guard turn(turn_);
  for (const Node& node : nodes_) {
    for (const auto& [place, is_written] : node.places) Exchange(*place, false);
    node.kernel();
    for (const auto& [place, is_written] : node.places) {
      if (is_written) Exchange(*place, true);
    }
  }
}

}  // namespace devguard::simulator

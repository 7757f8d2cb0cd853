#include "guard/torch/allocations.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <string_view>
#include <typeinfo>

namespace devguard {
namespace {

using Allocate = c10::DataPtr (*)(c10::Allocator*, size_t);

// These stay set, since another thread may be inside the hook when it is taken out.
const AccessSink* allocation_sink = nullptr;
Allocate* allocate_slot = nullptr;
Allocate stock_allocate = nullptr;
bool allocator_is_native = false;

[[gnu::hot]] c10::DataPtr AllocateAndReport(c10::Allocator* allocator, size_t bytes) {
  const AccessSink& sink = *allocation_sink;
  c10::DataPtr data;
  {
    sink.in_allocator(true);
    const auto leave = c10::make_scope_exit([&] { sink.in_allocator(false); });
    try {
      data = stock_allocate(allocator, bytes);
    } catch (const c10::OutOfMemoryError&) {
      if (!sink.make_room()) throw;
      data = stock_allocate(allocator, bytes);
    }
  }
  if (data.get() != nullptr) {
    sink.allocated(reinterpret_cast<uintptr_t>(data.get()), static_cast<int64_t>(bytes),
                   CurrentStreamOf(data.device(), sink), allocator_is_native);
  }
  return data;
}

Allocate* SlotOf(c10::Allocator* allocator) {
  // A pointer to a virtual function starts with its offset in the table. On x86 it is one more.
  constexpr auto kMember = &c10::Allocator::allocate;
  size_t offset = 0;
  std::memcpy(&offset, &kMember, sizeof(offset));
  return *reinterpret_cast<Allocate**>(allocator) + offset / sizeof(Allocate);
}

}  // namespace

void ObserveAllocations(const AccessSink* sink) {
  if (sink == nullptr) {
    if (allocate_slot != nullptr) std::atomic_ref(*allocate_slot).store(stock_allocate);
    return;
  }
  if (allocate_slot == nullptr) {
    c10::Allocator* allocator = at::detail::getCUDAHooks().getCUDADeviceAllocator();
    Allocate* slot = SlotOf(allocator);
    const auto page_bytes = static_cast<uintptr_t>(getpagesize());
    char* page = reinterpret_cast<char*>(slot) - reinterpret_cast<uintptr_t>(slot) % page_bytes;
    TORCH_CHECK(mprotect(page, page_bytes, PROT_READ | PROT_WRITE) == 0,
                "the allocator's table cannot be written");
    allocator_is_native =
        std::string_view(typeid(*allocator).name()).find("NativeCachingAllocator") !=
        std::string_view::npos;
    allocation_sink = sink;
    stock_allocate = *slot;
    allocate_slot = slot;
  }
  std::atomic_ref(*allocate_slot).store(AllocateAndReport);
}

[[gnu::hot]] TorchStream CurrentStreamOf(c10::Device gpu, const AccessSink& sink) {
  const c10::Stream stream = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(gpu);
  const bool is_handle = stream.id() == 0 || sink.handle_of == nullptr;
  return {stream.device_index(), is_handle ? static_cast<uintptr_t>(stream.id())
                                           : reinterpret_cast<uintptr_t>(sink.handle_of(&stream))};
}

}  // namespace devguard

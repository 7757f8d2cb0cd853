#include "guard/torch/inspect.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/core/ScalarTypeToTypeMeta.h>

#include <algorithm>

#include "guard/compat/torch_versions.h"

namespace devguard {
namespace {

const char* DtypeName(c10::ScalarType type) {
  using enum c10::ScalarType;
  constexpr std::pair<c10::ScalarType, const char*> kNames[] = {{Float, "float32"},
                                                                {Long, "int64"},
                                                                {Double, "float64"},
                                                                {Half, "float16"},
                                                                {BFloat16, "bfloat16"},
                                                                {Bool, "bool"},
                                                                {Int, "int32"},
                                                                {Short, "int16"},
                                                                {Char, "int8"},
                                                                {Byte, "uint8"},
                                                                {ComplexFloat, "complex64"},
                                                                {ComplexDouble, "complex128"}};
  for (const auto& [known, name] : kNames) {
    if (known == type) return name;
  }
  return c10::isFloat8Type(type) ? "float8" : c10::toString(type);
}

// The members that TensorImpl's accessors would ask a subclass for.
struct Fields : c10::TensorImpl {
  static constexpr auto kDevice = &Fields::device_opt_;
  static constexpr auto kShape = &Fields::sizes_and_strides_;
  static constexpr auto kNumel = &Fields::numel_;
  static constexpr auto kOffset = &Fields::storage_offset_;
};

Extent ExtentOf(const c10::TensorImpl& tensor) {
  const auto& shape = tensor.*Fields::kShape;
  int64_t span = tensor.*Fields::kNumel > 0 ? 1 : 0;
  for (size_t i = 0; span > 0 && i < shape.size(); ++i)
    span += (shape.size_at(i) - 1) * shape.stride_at(i);
  const auto element = static_cast<int64_t>(tensor.dtype().itemsize());
  const int64_t begin = tensor.*Fields::kOffset * element;
  return {begin, begin + span * element, span > tensor.*Fields::kNumel};
}

std::optional<ElementType> ElementTypeOf(c10::ScalarType type) {
  using enum c10::ScalarType;
  // In the order of ElementType.
  constexpr c10::ScalarType kTypes[] = {Long,   Int,   Short, Char,    Byte,
                                        Double, Float, Half,  BFloat16};
  const auto* found = std::find(std::begin(kTypes), std::end(kTypes), type);
  return found == std::end(kTypes) ? std::nullopt
                                   : std::optional(static_cast<ElementType>(found - kTypes));
}

static_assert(static_cast<int>(c10::kInt) == 3 && static_cast<int>(c10::kLong) == 4, "See Place.");

}  // namespace

bool IsPlain(const c10::TensorImpl& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers({Key::Python, Key::FuncTorchBatched,
                                           Key::FuncTorchGradWrapper, Key::Batched,
                                           Key::Functionalize, Key::ZeroTensor, Key::Negative});
  return tensor.key_set().has(Key::Dense) && !tensor.key_set().has_any(kWrappers) &&
         !tensor.has_symbolic_sizes_strides() && tensor.unsafe_storage();
}

[[gnu::hot, gnu::flatten]] bool MakeReadable(const c10::TensorImpl& tensor, Readable& readable) {
  const std::optional<ElementType> type = ElementTypeOf(c10::typeMetaToScalarType(tensor.dtype()));
  const auto& shape = tensor.*Fields::kShape;
  if (!type || !IsPlain(tensor) || tensor.*Fields::kNumel == 0 || shape.size() > Elements::kMaxDims)
    return false;
  c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  const auto* data = static_cast<const char*>(storage->_mutable_data_ptr_no_checks().get());
  readable.extent = ExtentOf(tensor);
  // FSDP shrinks a storage under its tensors.
  if (data == nullptr || readable.extent.end > storage->sym_nbytes().maybe_as_int().value_or(0))
    return false;
  Elements& elements = readable.elements;
  elements = {data + readable.extent.begin, 1, *type, true, static_cast<int>(shape.size())};
  for (int i = elements.dims - 1; i >= 0; --i) {
    elements.strides[i] = shape.stride_at(i);
    elements.sizes[i] = elements.strides[i] == 0 ? 1 : shape.size_at(i);
    elements.is_contiguous &= elements.sizes[i] == 1 || elements.strides[i] == elements.count;
    elements.count *= elements.sizes[i];
  }
  readable.extent.has_holes = readable.extent.end - readable.extent.begin >
                              elements.count * static_cast<int64_t>(tensor.dtype().itemsize());
  const c10::VariableVersion& version = tensor.version_counter();
  readable.version = version.enabled() ? int64_t{version.current_version()} : Readable::kNoVersion;
  return true;
}

[[gnu::hot, gnu::flatten]] Device DeviceOf(const c10::TensorImpl& tensor) {
  return FromTorch((tensor.*Fields::kDevice).value_or(c10::kCPU));
}

size_t DeviceOffset() {
  static_assert(sizeof(c10::Device) == 2);
  const auto tensor = c10::make_intrusive<c10::TensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>(), c10::kCPU);
  return reinterpret_cast<const char*>(&((*tensor).*Fields::kDevice).value()) -
         reinterpret_cast<const char*>(tensor.get());
}

[[gnu::hot]] Place PlaceOf(const c10::TensorImpl& tensor) {
  Place place;
  place.device = DeviceOf(tensor);
  place.opaque = tensor.is_python_dispatch();
  place.storage = place.opaque ? nullptr : tensor.unsafe_storage().unsafeGetStorageImpl();
  place.dtype = static_cast<int8_t>(c10::typeMetaToScalarType(tensor.dtype()));
  place.element_bytes = static_cast<uint8_t>(tensor.dtype().itemsize());
  place.scalar = (tensor.*Fields::kShape).size() == 0;
  place.empty = tensor.*Fields::kNumel == 0;
  return place;
}

[[gnu::hot]] TensorFacts FactsOf(const c10::TensorImpl& tensor) {
  TensorFacts facts;
  facts.place = PlaceOf(tensor);
  facts.dtype_name = DtypeName(c10::typeMetaToScalarType(tensor.dtype()));
  const c10::IntArrayRef sizes = (tensor.*Fields::kShape).sizes_arrayref();
  facts.dims = static_cast<int>(sizes.size());
  std::copy_n(sizes.begin(), std::min(facts.dims, TensorFacts::kMaxDims), facts.sizes);
  facts.bytes = tensor.*Fields::kNumel * static_cast<int64_t>(tensor.dtype().itemsize());
  facts.needs_gradient = tensor.requires_grad() && c10::GradMode::is_enabled();
  facts.extent = ExtentOf(tensor);
  if (facts.place.storage != nullptr && facts.place.device.is_cpu()) {
    facts.data =
        static_cast<const char*>(
            tensor.unsafe_storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get()) +
        facts.extent.begin;
  }
  const c10::VariableVersion& version = tensor.version_counter();
  facts.pristine = version.enabled() && version.current_version() == 0;
  facts.trainable_leaf =
      facts.needs_gradient && Handle(const_cast<c10::TensorImpl&>(tensor)).is_leaf();
  facts.sole_owner =
      c10::raw::intrusive_ptr::use_count(const_cast<c10::TensorImpl*>(&tensor)) == 1 &&
      facts.place.storage != nullptr && Users(tensor.unsafe_storage()) == 1;
  return facts;
}

Sharing SharingOf(c10::TensorImpl& tensor) {
  if (PlaceOf(tensor).storage == nullptr) return {};
  const c10::Storage& storage = tensor.unsafe_storage();
  const int64_t bytes = storage.sym_nbytes().maybe_as_int().value_or(0);
  const bool is_referenced = c10::raw::intrusive_ptr::use_count(&tensor) > 1;
  // Pinned memory has a deleter of its own too, but can still be resized.
  return {.users = Users(storage),
          .is_foreign = bytes > 0 && !HasOwnHostMemory(storage) && !storage.resizable(),
          .is_part = FactsOf(tensor).bytes < bytes,
          .is_referenced = is_referenced,
          .is_leaf = Handle(tensor).is_leaf()};
}

size_t Users(const c10::Storage& storage) {
  return storage.use_count() - (compat::IdleWrapperOwns(*storage.unsafeGetStorageImpl()) ? 1 : 0);
}

bool HasOwnHostMemory(const c10::Storage& storage) {
  return storage.data_ptr().get_deleter() == c10::GetCPUAllocator()->raw_deleter();
}

Device FromTorch(c10::Device device) {
  if (device.is_cpu()) return {};
  if (device.is_meta()) return {Device::kMeta};
  return {device.is_cuda() ? Device::kCuda : Device::kOther, device.index()};
}

c10::Device ToTorch(Device device) {
  return device.is_cuda() ? c10::Device(c10::kCUDA, device.index) : c10::Device(c10::kCPU);
}

}  // namespace devguard

#include "guard/simulator/generator.h"

#include <ATen/CPUGeneratorImpl.h>

#include <map>

namespace devguard::simulator {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  Generator(c10::Device device, at::Generator host)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)),
        host_(std::move(host)) {}

  const at::Generator& host() const { return host_; }

  // The seed is mixed, or equal seeds would give the CPU's numbers, which no GPU does.
  void set_current_seed(uint64_t seed) override { host_.set_current_seed(seed ^ kSeedMask); }
  uint64_t current_seed() const override { return host_.current_seed() ^ kSeedMask; }
  uint64_t seed() override { return host_.seed() ^ kSeedMask; }
  void set_offset(uint64_t offset) override { host_.set_offset(offset); }
  uint64_t get_offset() const override { return host_.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host_.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host_.unsafeGetGeneratorImpl()->get_state();
  }

 private:
  static constexpr uint64_t kSeedMask = 0x9e3779b9;

  GeneratorImpl* clone_impl() const override { return new Generator(device_, host_.clone()); }

  at::Generator host_;
};

std::map<c10::DeviceIndex, at::Generator>& Defaults() {
  static auto* const defaults = new std::map<c10::DeviceIndex, at::Generator>;
  return *defaults;
}

}  // namespace

at::Generator NewGenerator(c10::Device device) {
  at::Generator generator = at::make_generator<Generator>(device, at::detail::createCPUGenerator());
  generator.set_current_seed(c10::default_rng_seed_val);
  return generator;
}

const at::Generator& DefaultGenerator(c10::Device device) { return Defaults().at(device.index()); }

void SetDefaultGenerator(at::Generator generator) {
  const c10::DeviceIndex index = generator.device().index();
  Defaults()[index] = std::move(generator);
}

at::Generator HostGenerator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found '", generator.device().type(),
              "'");
  return static_cast<Generator*>(generator.unsafeGetGeneratorImpl())->host();
}

}  // namespace devguard::simulator

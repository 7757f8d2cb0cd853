#include "guard/simulator/generator.h"

#include <ATen/CPUGeneratorImpl.h>

#include <cstring>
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
  // A GPU's stream is a seed and an offset. The CPU's cannot jump, so each offset starts a new one.
  void set_offset(uint64_t offset) override {
    if (offset == 0) return;
    auto* host = host_.get<at::CPUGeneratorImpl>();
    at::mt19937 engine(host->current_seed() + offset * kSeedMask);
    auto data = engine.data();
    data.seed_ = host->current_seed();
    engine.set_data(data);
    host->set_engine(engine);
  }
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override {
    uint64_t real[2];  // A real GPU's state, as in a checkpoint.
    if (state.numel() != sizeof(real) || !state.is_cpu() || !state.is_contiguous())
      return host_.unsafeGetGeneratorImpl()->set_state(state);
    std::memcpy(real, state.data(), sizeof(real));
    set_current_seed(real[0]);
    set_offset(real[1]);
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

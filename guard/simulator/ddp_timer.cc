#include "guard/simulator/ddp_timer.h"

#include <c10/core/Device.h>
#include <c10/util/Registry.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace devguard::simulator {
namespace {

struct NoTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override {
    return std::nullopt;
  }
};

}  // namespace

void ReplaceDdpTimer() {
  c10d::TimerRegistry()->Register(
      c10::kCUDA, [](c10::Device /*device*/) { return std::make_unique<NoTimer>(); },
      c10::REGISTRY_PREFERRED);
}

}  // namespace devguard::simulator

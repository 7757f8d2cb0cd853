// A libtorch program with no Python. Without devguard it stops at its one device bug.
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include <iostream>

namespace {

// The program deals with this error itself, so devguard leaves it alone.
bool CanAdd(const at::Tensor& a, const at::Tensor& b) {
  try {
    return a.add(b).defined();
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape)
  const at::Tensor signal = at::ones({4}, at::kCUDA);
  const at::Tensor ramp = at::arange(4.0);
  for (int step = 0; step < 3; ++step) {
    signal.add_(ramp);
  }
  std::cout << "sum " << signal.sum().item<float>() << ", can add " << CanAdd(signal, ramp) << "\n";
}

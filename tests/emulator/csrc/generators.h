// Random numbers. Each device has a generator of its own, which draws as the CPU's does.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "clocks.h"

namespace emulator {

struct DeviceGenerator : at::CPUGeneratorImpl {
  explicit DeviceGenerator(c10::DeviceIndex index) { device_ = {c10::kCUDA, index < 0 ? current_device : index}; }
};

// By device. Python makes them, since it needs them for `torch.cuda.default_generators`.
inline std::vector<at::Generator>& default_generators = *new std::vector<at::Generator>;

// While this lives, the CPU's kernels draw from `generator` in place of the CPU's default one.
class DrawingFrom {
 public:
  explicit DrawingFrom(at::Generator generator) : generator_(std::move(generator)) { swap_states(); }
  ~DrawingFrom() { swap_states(); }

 private:
  at::Generator generator_;

  void swap_states() {
    auto* ours = generator_.unsafeGetGeneratorImpl();
    auto* cpus = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl();
    auto state = ours->get_state();
    ours->set_state(*cpus->get_state());
    cpus->set_state(*state);
  }
};

}  // namespace emulator

// What the CPU build of torch asks its missing CUDA library.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>

#include "generators.h"
#include "streams.h"

namespace emulator {

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }

  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex current_device() const override { return emulator::current_device; }
  c10::DeviceIndex getCurrentDevice() const override { return emulator::current_device; }

  c10::Allocator* getCUDADeviceAllocator() const override { return &DeviceMemory::get(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedMemory::get(); }
  bool isPinnedPtr(const void* address) const override {
    return PinnedMemory::get().holds({(char*)address, (char*)address});
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generators.at(index < 0 ? emulator::current_device : index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index);
  }
};

}  // namespace emulator

// CPU tensors on the memory of device tensors, so that the CPU's kernels can work on it.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include "device_memory.h"

namespace emulator {

using at::Tensor;

// From the first byte to the last, with any gaps.
inline Range range_of(const Tensor& tensor) {
  char* start = (char*)tensor.storage().data() + tensor.storage_offset() * tensor.itemsize();
  if (!tensor.numel()) return {start, start};
  return {start, start + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
}

// The aliases of one call. Tensors that share a storage on the device share one here, as kernels check for overlap.
class Aliases {
 public:
  Tensor to_cpu(const Tensor& tensor, bool is_written) {
    for (Operand& operand : operands_) {
      if (operand.device.is_same(tensor)) {
        operand.is_written |= is_written;
        return operand.cpu;
      }
    }
    Tensor alias = shaped_like(tensor, cpu_storage(tensor.storage()), c10::DispatchKey::CPU);
    operands_.push_back({tensor, alias, is_written});
    return alias;
  }

  // After the kernel: give outputs the sizes that it chose, and tell the race detector what it touched.
  void finish(const std::optional<Operation>& kernel) {
    for (auto& [device, cpu] : storages_) {
      if (device.data() == cpu.data()) continue;
      device.set_data_ptr_noswap(copy_on_device(cpu));
      device.set_nbytes(cpu.nbytes());
    }
    for (auto& [device, cpu, is_written] : operands_) {
      if (is_written && (device.sizes() != cpu.sizes() || device.strides() != cpu.strides())) copy_shape(device, cpu);
      if (kernel) DeviceMemory::get().touch({range_of(device), is_written, *kernel});
    }
  }

  // The device's tensor for a kernel's `result`: an operand, a view of one, or a copy of new memory.
  Tensor to_device(const Tensor& result, const std::optional<Operation>& kernel) {
    for (Operand& operand : operands_) {
      if (operand.cpu.is_same(result)) return operand.device;
    }
    for (Operand& operand : operands_) {
      if (operand.cpu.storage().is_alias_of(result.storage())) return view_of(operand.device, result);
    }
    for (auto& [device, cpu] : storages_) {
      if (cpu.is_alias_of(result.storage())) return shaped_like(result, device, c10::DispatchKey::CUDA);
    }
    c10::Storage storage({}, result.storage().nbytes(), copy_on_device(result.storage()), &DeviceMemory::get(), true);
    storages_.push_back({storage, result.storage()});
    Tensor copy = shaped_like(result, storage, c10::DispatchKey::CUDA);
    if (kernel) DeviceMemory::get().touch({range_of(copy), true, *kernel});
    return copy;
  }

 private:
  struct Operand {
    Tensor device, cpu;
    bool is_written;
  };
  struct Storages {
    c10::Storage device, cpu;
  };
  std::vector<Operand> operands_;
  std::vector<Storages> storages_;

  c10::Storage cpu_storage(const c10::Storage& storage) {
    for (auto& [device, cpu] : storages_) {
      if (device.is_alias_of(storage)) return cpu;
    }
    c10::DataPtr borrowed((void*)storage.data(), c10::kCPU);
    c10::Storage alias({}, storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), /*resizable=*/true);
    storages_.push_back({storage, alias});
    return alias;
  }

  static c10::DataPtr copy_on_device(const c10::Storage& storage) {
    c10::DataPtr memory = DeviceMemory::get().allocate(storage.nbytes());
    if (storage.nbytes()) memcpy(memory.get(), storage.data(), storage.nbytes());
    return memory;
  }

  static Tensor copy_shape(const Tensor& target, const Tensor& model) {
    target.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
    target._set_conj(model.is_conj());
    target._set_neg(model.is_neg());
    return target;
  }

  static Tensor shaped_like(const Tensor& model, c10::Storage storage, c10::DispatchKey key) {
    c10::DispatchKeySet keys(key);
    return copy_shape(at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype()), model);
  }

  // A view has its base's dispatch keys, also in inference mode.
  static Tensor view_of(const Tensor& base, const Tensor& model) {
    return copy_shape(at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(base.storage()),
                                                               base.key_set(), model.dtype()),
                      model);
  }
};

}  // namespace emulator

// The operators that deal in memory itself: copies, `set_` and `record_stream`.
#pragma once

#include "operators.h"

namespace emulator {

// copy_(target, source, non_blocking)
inline void copy(const c10::OperatorHandle& op, Stack* stack) {
  bool non_blocking = torch::jit::pop(*stack).toBool();
  Tensor source = torch::jit::pop(*stack).toTensor(), target = stack->back().toTensor();
  if (!target.numel()) return;

  bool is_upload = !source.is_cuda(), is_download = !target.is_cuda(), crosses = is_upload || is_download;
  const char* name = is_upload ? "upload" : is_download ? "download" : "aten::copy_";
  const Tensor& host = is_upload ? source : target;
  // Any other layout goes through a temporary tensor, which is not pinned.
  bool is_pinned = crosses && host.is_non_overlapping_and_dense() && PinnedMemory::get().holds(range_of(host));

  Operation operation = launch(name);
  trace(crosses ? kCopy : kKernel, name, host.nbytes(), is_pinned);
  Access to_host_memory{range_of(host), is_download, operation};
  if (is_pinned) PinnedMemory::get().begin_copy(to_host_memory);

  Aliases aliases;
  Stack on_cpu{is_download ? target : aliases.to_cpu(target, /*is_written=*/true),
               is_upload ? source : aliases.to_cpu(source, /*is_written=*/false), /*non_blocking=*/false};
  run_on_cpu(op, &on_cpu);
  aliases.finish(operation);

  // A non-blocking upload of pageable memory returns once the driver has a copy of it. A download has to wait.
  if (is_pinned && non_blocking) {
    PinnedMemory::get().leave_in_flight(to_host_memory, host.storage());
  } else if (is_download || (is_upload && !non_blocking)) {
    host_stalls(name);
  }
}

// set_(tensor, source), and set_(tensor, storage, offset, sizes, strides)
inline void set(const c10::OperatorHandle& op, Stack* stack) {
  size_t count = op.schema().arguments().size();
  auto arguments = std::span(*stack).last(count);
  c10::TensorImpl* tensor = arguments[0].toTensor().unsafeGetTensorImpl();
  c10::Storage storage = arguments[1].isTensor() ? arguments[1].toTensor().storage() : arguments[1].toStorage();
  TORCH_CHECK(storage.device().is_cuda(), "Attempted to set the storage of a tensor on device cuda to a storage on ",
              storage.device());
  tensor->set_storage_keep_dtype(storage);
  if (arguments[1].isTensor()) {
    const Tensor& source = arguments[1].toTensor();
    tensor->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
  } else if (count == 2) {
    int64_t numel = storage.nbytes() / tensor->itemsize();
    tensor->set_sizes_contiguous(numel);
    tensor->set_storage_offset(0);
  } else {
    auto sizes = arguments[3].toDimVector(), strides = arguments[4].toDimVector();
    strides.empty() ? tensor->set_sizes_contiguous(sizes) : tensor->set_sizes_and_strides(sizes, strides);
    tensor->set_storage_offset(arguments[2].toInt());
  }
  torch::jit::drop(*stack, count - 1);
}

// set_(tensor)
inline void set_empty(const c10::OperatorHandle&, Stack* stack) {
  c10::TensorImpl* tensor = stack->back().toTensor().unsafeGetTensorImpl();
  c10::DeviceGuard on_device(tensor->device());
  tensor->set_storage_keep_dtype(c10::Storage({}, 0, &DeviceMemory::get(), true));
  tensor->set_sizes_contiguous({0});
  tensor->set_storage_offset(0);
}

// record_stream(tensor, stream)
inline void record_stream(const c10::OperatorHandle&, Stack* stack) {
  c10::Stream stream = torch::jit::pop(*stack).toStream();
  DeviceMemory::get().record_stream(torch::jit::pop(*stack).toTensor().storage().data(), stream.id());
}

// UntypedStorage.resize_, with which FSDP2 frees and allocates parameters.
inline void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  c10::DeviceGuard on_device(storage->device());
  c10::DataPtr resized = DeviceMemory::get().allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) {
    char *source = (char*)storage->data(), *target = (char*)resized.get();
    Operation operation = launch("UntypedStorage.resize_");
    memcpy(target, source, kept);
    DeviceMemory::get().touch({{source, source + kept}, false, operation});
    DeviceMemory::get().touch({{target, target + kept}, true, operation});
  }
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(bytes);
}

}  // namespace emulator

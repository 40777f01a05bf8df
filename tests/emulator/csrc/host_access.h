// Watching the CPU's operators, for those that touch pinned memory while a copy is in flight.
#pragma once

#include <ATen/record_function.h>

#include "operators.h"

namespace emulator {

// An operator that is made of others is judged by those.
inline bool has_cpu_kernel(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || op.schema().name() == "aten::copy_";
}

inline std::unique_ptr<at::ObserverContext> check_host_access(const at::RecordFunction& call) {
  if (PinnedMemory::get().is_idle()) return nullptr;
  std::vector<std::pair<size_t, Range>> busy;  // With the position of the argument.
  bool is_on_device = false;
  auto inputs = call.inputs();
  for (size_t index = 0; index < inputs.size(); index++) {
    map_tensors(inputs[index], [&](const Tensor& tensor, int) {
      is_on_device |= tensor.is_cuda();
      char* memory = tensor.is_cpu() && tensor.has_storage()
                         ? (char*)tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get()
                         : nullptr;
      if (memory && PinnedMemory::get().holds({memory, memory}) && PinnedMemory::get().is_busy(range_of(tensor))) {
        busy.push_back({index, range_of(tensor)});
      }
      return tensor;
    });
  }
  if (busy.empty() || is_on_device || !call.operator_name()) return nullptr;

  auto op = c10::Dispatcher::singleton().findSchema(*call.operator_name());
  if (!op || !has_cpu_kernel(*op) || touches_no_data(op->schema()) || op->hasTag(at::Tag::inplace_view)) return nullptr;
  for (auto [index, range] : busy) {
    PinnedMemory::get().touch_from_host(range, is_written(op->schema().arguments()[index]), call.name());
  }
  return nullptr;
}

inline void watch_host() {
  at::RecordFunctionCallback callback(check_host_access);
  at::addGlobalCallback(callback.needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

}  // namespace emulator

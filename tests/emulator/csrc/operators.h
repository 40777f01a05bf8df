// Running any operator on the device: the CPU's kernel does the work, under CUDA's rules for devices and waits.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include <span>

#include "aliases.h"
#include "generators.h"
#include "streams.h"

namespace emulator {

using c10::IValue;
using Stack = torch::jit::Stack;

inline bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// Whether it needs only its operands' shapes, and so launches nothing.
inline bool touches_no_data(const c10::FunctionSchema& schema) {
  const auto& results = schema.returns();
  bool is_view = !results.empty() && results[0].alias_info() && !is_written(results[0]);
  return is_view || schema.name().starts_with("aten::empty") ||
         is_among(schema.name(), {"aten::resize_", "aten::is_set_to", "aten::_unsafe_view", "aten::is_pinned"});
}

constexpr int kNotInList = -1;

// Replace each tensor in `value` by `convert(tensor, its position in a list)`.
inline IValue map_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&, int)> convert,
                          int position = kNotInList) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(convert(value.toTensor(), position)) : value;
  if (!value.isList() || value.isIntList() || value.isSymIntList()) return value;
  auto items = value.toListRef();
  c10::impl::GenericList converted(value.toList().elementType());
  for (size_t index = 0; index < items.size(); index++) converted.push_back(map_tensors(items[index], convert, index));
  return converted;
}

inline void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  at::DisableRecordFunctionGuard not_the_hosts_own_work;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// What a call's arguments say about its device, and whether CUDA's kernel would make the host wait.
class Call {
 public:
  std::optional<c10::Device> device;
  bool stalls;

  explicit Call(const std::string& name) : name_(name) {
    // The host needs their result, if only for its size.
    stalls = is_among(name, {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select",
                             "aten::bincount", "aten::_unique", "aten::_unique2", "aten::unique_dim",
                             "aten::unique_consecutive", "aten::repeat_interleave"});
  }

  void note(const c10::Argument& argument, const Tensor& tensor, int position) {
    // An index on the host is uploaded, and a mask is turned into positions.
    bool is_index = argument.name() == "indices" && position != kNotInList;
    if (is_index && (!tensor.is_cuda() || tensor.scalar_type() == at::kBool)) stalls = true;
    // A foreach operator is one call for each position in its lists.
    int part = name_.starts_with("aten::_foreach") ? position : kNotInList;
    if (tensor.is_cuda()) {
      TORCH_CHECK(!device || *device == tensor.device(), "Expected all tensors to be on the same device, but found ",
                  *device, " and ", tensor.device(), " in ", name_);
      device = tensor.device();
      device_parts_.push_back(part);
    } else if (!is_index && !passes_as_number(argument, tensor)) {
      host_parts_.push_back(part);
    }
  }

  void check_devices() const {
    if (name_ == "aten::is_set_to") return;
    for (int host_part : host_parts_) {
      for (int device_part : device_parts_) {
        TORCH_CHECK(device_part != host_part && device_part != kNotInList,
                    "Expected all tensors to be on the same device, but found at least two devices, cuda and cpu, in ",
                    name_);
      }
    }
  }

 private:
  const std::string& name_;
  std::vector<int> host_parts_, device_parts_;

  // Most kernels take a CPU tensor of no dimensions by value. These read every tensor through a device pointer.
  bool passes_as_number(const c10::Argument& argument, const Tensor& tensor) const {
    bool by_pointer = name_.starts_with("aten::_fused_") || name_.starts_with("aten::_amp_") || name_ == "aten::cat";
    return tensor.dim() == 0 && !is_written(argument) && (!by_pointer || argument.name() == "lr");
  }
};

inline void run_operator(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const char* name = schema.name().c_str();
  Call call(schema.name());
  Aliases aliases;
  std::optional<at::Generator> generator;

  IValue* value = stack->data() + stack->size() - schema.arguments().size();
  for (const c10::Argument& argument : schema.arguments()) {
    if (value->isDevice() && value->toDevice().is_cuda()) {
      if (value->toDevice().has_index()) call.device = value->toDevice();
      *value = c10::Device(c10::kCPU);
    } else if (value->isGenerator()) {
      generator = std::exchange(*value, IValue()).toGenerator();
      TORCH_CHECK(generator->device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    } else if (value->isInt() && argument.name() == "output_size") {
      call.stalls = false;
    } else {
      *value = map_tensors(*value, [&](const Tensor& tensor, int position) {
        call.note(argument, tensor, position);
        return tensor.is_cuda() ? aliases.to_cpu(tensor, is_written(argument)) : tensor;
      });
    }
    value++;
  }
  call.check_devices();

  c10::OptionalDeviceGuard on_device(call.device);
  std::optional<Operation> kernel;
  if (!touches_no_data(schema)) {
    kernel = launch(name);
    trace(kKernel, name);
  }
  {
    std::optional<DrawingFrom> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) {
      drawing.emplace(generator.value_or(default_generators.at(current_device)));
    }
    run_on_cpu(op, stack);
  }
  aliases.finish(kernel);
  for (IValue& result : std::span(*stack).last(schema.returns().size())) {
    result = map_tensors(result, [&](const Tensor& tensor, int) { return aliases.to_device(tensor, kernel); });
  }
  if (call.stalls) host_stalls(name);
}

}  // namespace emulator

// Registers the device with torch, and gives native.py its functions.
//
// This is the only translation unit, since nearly all of the compile goes into reading torch's headers.
#include "copies.h"
#include "hooks.h"
#include "host_access.h"

using namespace emulator;

// Torch looks for these once, while it is imported. That is why this library must be loaded first.
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);
namespace at {
using CUDAHooks = emulator::Hooks;
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

namespace {

template <c10::KernelFunction::BoxedKernelFunction* kernel>
void implement(const c10::OperatorName& name) {
  // The handle would undo the registration if it were destroyed.
  new auto(c10::Dispatcher::singleton().registerImpl(
      name, c10::DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunction<kernel>(), {}, nullptr, "the emulator"));
}

// Other operators are composites, which run as the operators that they call.
bool runs_as_one_kernel(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (!name.starts_with("aten::") || op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) ||
      op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
      name == "aten::_foreach_copy_") {  // It may cross devices, so it is left as a loop of copies.
    return false;
  }
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || name.starts_with("aten::_foreach_") ||
         name.starts_with("aten::convolution");
}

thread_local Operation python_kernel;

}  // namespace

extern "C" {

void emulator_start() {
  c10::SetAllocator(c10::kCUDA, &DeviceMemory::get());
  implement<copy>({"aten::copy_", ""});
  implement<record_stream>({"aten::record_stream", ""});
  implement<set_empty>({"aten::set_", ""});
  for (auto overload : {"source_Storage", "source_Storage_storage_offset", "source_Tensor"}) {
    implement<set>({"aten::set_", overload});
  }
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (runs_as_one_kernel(*c10::Dispatcher::singleton().findOp(name))) implement<run_operator>(name);
  }
  watch_host();
}

void emulator_add_default_generator(c10::GeneratorImpl* generator) {
  default_generators.emplace_back(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

void emulator_set_locate(decltype(locate) callback) { locate = callback; }
void emulator_set_observe(decltype(observe) callback) { observe = callback; }
void emulator_set_strict(bool is_strict) { strict = is_strict; }
bool emulator_is_strict() { return strict; }
int emulator_device_count() { return device_count(); }

// Clocks

int emulator_current_stream() { return current_stream; }

void emulator_read_clock(int stream, Clock* clock) {
  Lock lock;
  *clock = stream < 0 ? host_clock() : stream_clocks[stream];
}

void emulator_enter_background() { current_host = kBackgroundThreads; }
bool emulator_is_in_background() { return current_host == kBackgroundThreads; }

void emulator_hand_to_background() {
  Lock lock;
  host_clocks[kBackgroundThreads].follow(host_clock());
}

void emulator_follow_background() {
  Lock lock;
  host_clock().follow(host_clocks[kBackgroundThreads]);
}

// Kernels written in Python. `name` must live for ever.

void emulator_launch(const char* name) { python_kernel = launch(name); }

void emulator_touch(char* start, size_t bytes, bool writes) {
  DeviceMemory::get().touch({{start, start + bytes}, writes, python_kernel});
}

// Races

void emulator_report(const char* race) { report(race); }

// The oldest race, or null. It stays valid until the next call.
const char* emulator_take_race() {
  static std::string taken;
  Lock lock;
  if (races.empty()) return nullptr;
  taken = races.front();
  races.erase(races.begin());
  return taken.c_str();
}

// Memory

int64_t emulator_device_bytes(bool peak) { return peak ? DeviceMemory::get().peak : DeviceMemory::get().allocated; }
int64_t emulator_pinned_bytes(bool peak) { return peak ? PinnedMemory::get().peak : PinnedMemory::get().pinned; }
void emulator_reset_device_peak() { DeviceMemory::get().peak = DeviceMemory::get().allocated; }
void emulator_reset_pinned_peak() { PinnedMemory::get().peak = PinnedMemory::get().pinned; }
void emulator_empty_pinned_cache() { PinnedMemory::get().empty_cache(); }
void emulator_resize_storage(c10::StorageImpl* storage, size_t bytes) { resize_storage(storage, bytes); }
bool emulator_pin(char* start, size_t bytes) { return PinnedMemory::get().pin({start, start + bytes}); }
bool emulator_unpin(char* start) { return PinnedMemory::get().unpin(start); }

void emulator_read_from_host(c10::TensorImpl* tensor, const char* name) {
  Tensor borrowed(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor));
  PinnedMemory::get().touch_from_host(range_of(borrowed), false, name);
}

}  // extern "C"

// Devices, streams and events, behind the interface that autograd, `torch.Stream` and `torch.Event` use.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "pinned_memory.h"

namespace emulator {

inline int device_count() {
  const char* count = getenv("EMULATOR_GPUS");
  return count ? atoi(count) : 4;
}

inline void host_waits_for(const Clock& clock, const char* why) {
  {
    Lock lock;
    host_clock().follow(clock);
    PinnedMemory::get().land_awaited_copies();
  }
  trace(kHostWait, why);
}

// For an operation that stalls the host only as a side effect, such as `item()`.
inline void host_stalls(const char* why) { host_waits_for(strict ? Clock{} : stream_clocks[current_stream], why); }

// The device is as slow as it can be: work is done only once the host has waited for it. But a loop that does nothing
// except ask is a wait too, and must end.
class Polling {
 public:
  bool is_done(const Clock& clock) {
    {
      Lock lock;
      if (host_clock().covers(clock)) return true;
      refusals_ = launches == launches_seen_ ? refusals_ + 1 : 1;
      launches_seen_ = launches;
      if (refusals_ < kPatience) return false;
    }
    host_waits_for(clock, "a loop of queries");
    return true;
  }

 private:
  static constexpr int kPatience = 100;
  int refusals_ = 0;
  int64_t launches_seen_ = -1;
};

struct Event {
  Clock clock;
  Polling polling;
};

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }

  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override { return stream_on(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }

  Stream getNewStream(Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }

  Stream getStreamFromGlobalPool(Device device, bool is_urgent) const override {
    static int taken[2];
    Lock lock;
    return stream_on(device, 1 + is_urgent * kStreamsPerPool + taken[is_urgent]++ % kStreamsPerPool);
  }

  Stream exchangeStream(Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_stream, stream.id()));
  }

  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    Lock lock;
    if (!*event) *event = new Event;
    *(Event*)*event = {clock_of(stream.id()), {}};
  }

  void block(void* event, const Stream& stream) const override {
    Lock lock;
    if (event) stream_clocks[stream.id()].follow(((Event*)event)->clock);
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete (Event*)event; }

  bool queryEvent(void* event) const override {
    return !event || ((Event*)event)->polling.is_done(((Event*)event)->clock);
  }

  bool queryStream(const Stream& stream) const override {
    static Polling polling[kStreams];
    return polling[stream.id()].is_done(stream_clocks[stream.id()]);
  }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits_for(((Event*)event)->clock, "Event.synchronize");
  }

  void synchronizeStream(const Stream& stream) const override {
    host_waits_for(stream_clocks[stream.id()], "Stream.synchronize");
  }

  void synchronizeDevice(c10::DeviceIndex) const override {
    Clock everything;
    {
      Lock lock;
      for (const Clock& clock : stream_clocks) everything.follow(clock);
    }
    host_waits_for(everything, "torch.cuda.synchronize");
  }

  void recordDataPtrOnStream(const c10::DataPtr& memory, const Stream& stream) const override {
    DeviceMemory::get().record_stream(memory.get(), stream.id());
  }

 private:
  static Stream stream_on(Device device, int id) {
    return Stream(Stream::UNSAFE, {c10::kCUDA, device.has_index() ? device.index() : current_device}, id);
  }
};

}  // namespace emulator

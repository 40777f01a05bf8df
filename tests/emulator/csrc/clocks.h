// The order of work on the device, as vector clocks.
//
// Work on one stream is ordered. Work on two is ordered only by an event, or by the host having waited for one. All of
// it really runs at once, on the thread that launches it: the clocks say what a GPU would have guaranteed.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <mutex>

namespace emulator {

// As in torch: the default stream, and a pool of streams for each of two priorities. All devices share them.
constexpr int kStreamsPerPool = 32;
constexpr int kStreams = 1 + 2 * kStreamsPerPool;

// For each stream, how many of its operations are sure to have ended.
struct Clock {
  int64_t ticks[kStreams] = {};

  void follow(const Clock& other) {
    for (int stream = 0; stream < kStreams; stream++) {
      if (other.ticks[stream] > ticks[stream]) ticks[stream] = other.ticks[stream];
    }
  }

  bool covers(const Clock& other) const {
    for (int stream = 0; stream < kStreams; stream++) {
      if (other.ticks[stream] > ticks[stream]) return false;
    }
    return true;
  }
};

// One kernel or copy: the `tick`-th of its stream. The strings live for ever.
struct Operation {
  int stream;
  int64_t tick;
  const char* name;
  const char* place;

  bool ends_before(const Clock& clock) const { return tick <= clock.ticks[stream]; }
};

// Guards all of the emulator's state. Python is never called under it, since that takes the GIL.
// State is made with `new` and never destroyed, because tensors may be freed after static destructors have run.
inline std::recursive_mutex& state_mutex = *new std::recursive_mutex;
struct Lock {
  std::lock_guard<std::recursive_mutex> guard{state_mutex};
};

// In strict mode, only the waits that the program asks for order anything. See `strict` in races.py.
inline bool strict = false;

inline Clock stream_clocks[kStreams];
inline int64_t launches = 0;
inline thread_local int current_stream = 0;
inline thread_local int8_t current_device = 0;

// What the host has waited for. The main thread and autograd's take turns, so they share a clock. Other threads have
// another, since their waits do not hold the main thread back. threads.py says when the two meet.
enum Host { kMainThread, kBackgroundThreads };
inline Clock host_clocks[2];
inline thread_local Host current_host = kMainThread;

inline Clock& host_clock() { return host_clocks[current_host]; }

// What has ended before the next thing that this thread puts on `stream` starts.
inline Clock& clock_of(int stream) {
  stream_clocks[stream].follow(host_clock());
  return stream_clocks[stream];
}

// Set by native.py. `locate` gives the line of Python that is running, and `observe` is set during a trace.
enum Observation { kKernel, kCopy, kHostWait, kPinning };
inline const char* (*locate)() = nullptr;
inline void (*observe)(Observation kind, const char* name, int64_t bytes, bool pinned) = nullptr;

inline const char* current_place() {
  const char* place = locate ? locate() : nullptr;
  return place ? place : "an unknown line";
}

inline void trace(Observation kind, const char* name, int64_t bytes = 0, bool pinned = false) {
  if (auto callback = observe) callback(kind, name, bytes, pinned);
}

// Put an operation on the current stream.
inline Operation launch(const char* name) {
  const char* place = current_place();
  Lock lock;
  launches++;
  return {current_stream, ++clock_of(current_stream).ticks[current_stream], name, place};
}

}  // namespace emulator

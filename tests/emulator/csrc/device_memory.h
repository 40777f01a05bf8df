// Device memory, with the hazards of torch's caching allocator.
//
// That allocator gives a freed block to the next allocation on the stream that allocated it, without waiting for any
// other stream but those named by `record_stream`. Which allocation gets the block depends on sizes and history, so
// here every later allocation on that stream is taken to have got it.
#pragma once

#include <c10/core/Allocator.h>

#include <bitset>
#include <cstring>

#include "races.h"

namespace emulator {

// Memory that holds no result yet is filled with this byte, which makes a NaN of every float and -1 of every integer.
constexpr int kPoison = 0xFF;
constexpr size_t kAlignment = 512;

inline size_t round_up(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

inline char* poisoned_memory(size_t bytes) {
  void* memory = aligned_alloc(kAlignment, round_up(bytes));
  TORCH_CHECK_WITH(OutOfMemoryError, memory, "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
  return (char*)memset(memory, kPoison, bytes);
}

struct DeviceBlock : Block {
  int stream;
  std::bitset<kStreams> recorded_streams;
  // What other streams may still be doing to this memory, on behalf of a tensor that was freed.
  std::vector<Operation> leftovers;
};

class DeviceMemory : public c10::Allocator {
 public:
  int64_t allocated = 0, peak = 0;

  c10::DataPtr allocate(size_t bytes) override {
    char* start = bytes ? poisoned_memory(bytes) : nullptr;
    if (start) add_block({start, start + bytes});
    return {start, start, [](void* freed) { get().release((char*)freed); }, {c10::kCUDA, current_device}};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override { memcpy(target, source, bytes); }

  void touch(const Access& access) {
    Lock lock;
    DeviceBlock* block = access.range.size() ? block_at(blocks_, access.range.start) : nullptr;
    if (!block) return;
    if (access.writes) check_reuse(*block, access.by);
    block->check(access);
    block->remember(access);
  }

  void record_stream(const void* address, int stream) {
    Lock lock;
    if (DeviceBlock* block = block_at(blocks_, address)) block->recorded_streams.set(stream);
  }

  static DeviceMemory& get() {
    static auto& memory = *new DeviceMemory;
    return memory;
  }

 private:
  std::map<char*, DeviceBlock> blocks_;
  std::vector<Operation> leftovers_[kStreams];  // In each stream's pool of free blocks.

  void add_block(Range range) {
    Lock lock;
    const Clock& clock = clock_of(current_stream);
    auto& leftovers = leftovers_[current_stream];
    std::erase_if(leftovers, [&](const Operation& use) { return use.ends_before(clock); });
    // The block's last user may be anything that its own stream has yet to run.
    Operation last_user{current_stream, clock.ticks[current_stream], "the memory's last user", "before its allocation"};
    blocks_[range.start] = {{range, {{range, true, last_user}}}, current_stream, {}, leftovers};
    peak = std::max(peak, allocated += round_up(range.size()));
  }

  void check_reuse(DeviceBlock& block, const Operation& writer) {
    for (const Operation& use : block.leftovers) {
      if (!use.ends_before(stream_clocks[writer.stream])) {
        report(describe(writer) + " may reuse memory that was freed while " + describe(use) + " was using it");
        // One report for each free is enough.
        std::erase_if(leftovers_[block.stream], [&](const Operation& other) { return other.stream == use.stream; });
      }
    }
    block.leftovers.clear();
  }

  void release(char* start) {
    if (!start) return;
    Lock lock;
    DeviceBlock& block = blocks_.at(start);
    // Whichever thread drops the last reference, it does so after the others have dropped theirs.
    Clock reusable = stream_clocks[block.stream];
    for (const Clock& awaited : host_clocks) reusable.follow(awaited);
    for (int stream = 0; stream < kStreams && block.recorded_streams.any(); stream++) {
      if (block.recorded_streams[stream]) reusable.follow(stream_clocks[stream]);
    }
    for (const Access& access : block.accesses) {
      if (access.by.ends_before(reusable)) continue;
      if (strict) {
        report("memory of stream " + std::to_string(block.stream) + " was freed while " + describe(access.by) +
               " was using it");
      } else {
        leave(leftovers_[block.stream], access.by);
      }
    }
    allocated -= round_up(block.range.size());
    blocks_.erase(start);
    free(start);
  }

  // Whatever waits for a stream's latest use has waited for its earlier ones.
  static void leave(std::vector<Operation>& leftovers, const Operation& use) {
    for (Operation& other : leftovers) {
      if (other.stream != use.stream) continue;
      if (use.tick > other.tick) other = use;
      return;
    }
    leftovers.push_back(use);
  }
};

}  // namespace emulator

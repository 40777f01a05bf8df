// Pinned host memory, and the copies that are in flight between it and the device.
//
// A copy is in flight until the host has waited for it. Until then a download's target holds poison, so that even code
// that reads through a raw pointer gets wrong numbers, as it might on a GPU.
#pragma once

#include <c10/core/Storage.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <list>

#include "device_memory.h"

namespace emulator {

struct PinnedBlock : Block {
  enum State { kAllocated, kCached, kRegistered } state;
};

struct CopyInFlight {
  Access access;  // To the host's memory, so a download writes.
  std::string bytes;
  // The storage that owns the memory, where torch's pinned allocator does not look after it.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> owner;
};

class PinnedMemory : public c10::Allocator {
 public:
  int64_t pinned = 0, peak = 0;  // With the cache and registered memory: all that the system cannot page out.

  // As torch's, it rounds up to a power of two, and reuses a block of that size once its copies are known to be done.
  c10::DataPtr allocate(size_t bytes) override {
    char* start = nullptr;
    if (bytes && !(start = take_cached(std::bit_ceil(bytes)))) {
      start = poisoned_memory(std::bit_ceil(bytes));
      add_block({start, start + std::bit_ceil(bytes)}, PinnedBlock::kAllocated);
    }
    return {start, start, [](void* freed) { get().cache((char*)freed); }, c10::kCPU};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override { memcpy(target, source, bytes); }

  void empty_cache() {
    Lock lock;
    std::erase_if(blocks_, [&](auto& entry) {
      if (!is_reusable(entry.second)) return false;
      pinned -= entry.second.range.size();
      free(entry.first);
      return true;
    });
  }

  // cudaHostRegister. It fails if any of the memory is pinned already.
  bool pin(Range range) {
    {
      Lock lock;
      for (auto& [start, block] : blocks_) {
        if (block.range.overlaps(range)) return false;
      }
    }
    add_block(range, PinnedBlock::kRegistered);
    return true;
  }

  // cudaHostUnregister. It fails unless a registered range starts at `start`.
  bool unpin(char* start) {
    const char* place = current_place();
    Lock lock;
    auto found = blocks_.find(start);
    if (found == blocks_.end() || found->second.state != PinnedBlock::kRegistered) return false;
    Range range = found->second.range;
    if (auto* copy = found->second.conflict(range, true, host_clock())) {
      report(std::string("memory was unregistered (") + place + ") while " + describe(copy->by) + " was using it");
    }
    land_if([&](const Access& copy) { return copy.range.overlaps(range); });
    pinned -= range.size();
    blocks_.erase(found);
    return true;
  }

  bool holds(Range range) {
    Lock lock;
    PinnedBlock* block = block_at(blocks_, range.start);
    return block && block->range.contains(range);
  }

  // Before a copy moves its data: give it what earlier copies have brought.
  void begin_copy(const Access& access) {
    Lock lock;
    block_at(blocks_, access.range.start)->check(access);
    land_if([&](const Access& copy) { return (copy.writes || access.writes) && copy.range.overlaps(access.range); });
  }

  // After a non-blocking copy has moved its data.
  void leave_in_flight(const Access& access, const c10::Storage& storage) {
    Lock lock;
    PinnedBlock* block = block_at(blocks_, access.range.start);
    block->remember(access);
    latest_copies_.ticks[access.by.stream] = access.by.tick;
    in_flight_.push_back({access, {access.range.start, access.range.size()}, {}});
    if (block->state == PinnedBlock::kRegistered && storage.resizable()) {
      in_flight_.back().owner = storage.getWeakStorageImpl();
    }
    if (access.writes) memset(access.range.start, kPoison, access.range.size());
  }

  void land_awaited_copies() {
    Lock lock;
    land_if([](const Access& copy) { return copy.by.ends_before(host_clock()); });
  }

  // Whether this thread has waited for every copy.
  bool is_idle() {
    Lock lock;
    return host_clock().covers(latest_copies_);
  }

  bool is_busy(Range range) {
    Lock lock;
    PinnedBlock* block = block_at(blocks_, range.start);
    return block && block->conflict(range, true, host_clock());
  }

  void touch_from_host(Range range, bool writes, const std::string& name) {
    if (!is_busy(range)) return;
    const char* place = current_place();
    Lock lock;
    PinnedBlock* block = block_at(blocks_, range.start);
    if (auto* copy = block ? block->conflict(range, writes, host_clock()) : nullptr) {
      block->report_conflict(name + " (" + place + ") on the host", range, writes, *copy);
    }
  }

  static PinnedMemory& get() {
    static auto& memory = *new PinnedMemory;
    return memory;
  }

 private:
  std::map<char*, PinnedBlock> blocks_;
  std::list<CopyInFlight> in_flight_;
  Clock latest_copies_;

  void add_block(Range range, PinnedBlock::State state) {
    {
      Lock lock;
      blocks_[range.start] = {{range, {}}, state};
      peak = std::max(peak, pinned += range.size());
    }
    trace(kPinning, state == PinnedBlock::kRegistered ? "cudaHostRegister" : "cudaHostAlloc", range.size());
  }

  void cache(char* start) {
    Lock lock;
    if (start) blocks_.at(start).state = PinnedBlock::kCached;
  }

  static bool is_reusable(const PinnedBlock& block) {
    return block.state == PinnedBlock::kCached && !block.conflict(block.range, true, host_clock());
  }

  char* take_cached(size_t bytes) {
    Lock lock;
    for (auto& [start, block] : blocks_) {
      if (block.range.size() == bytes && is_reusable(block)) {
        block.state = PinnedBlock::kAllocated;
        block.accesses.clear();
        return (char*)memset(start, kPoison, bytes);
      }
    }
    return nullptr;
  }

  template <class Predicate>
  void land_if(Predicate is_due) {
    in_flight_.remove_if([&](const CopyInFlight& copy) {
      if (!is_due(copy.access)) return false;
      land(copy);
      return true;
    });
  }

  static void land(const CopyInFlight& copy) {
    const auto& [range, is_download, by] = copy.access;
    if ((copy.owner && copy.owner->expired()) || !is_mapped(range)) {
      report("registered memory was freed while " + describe(by) + " was using it");
    } else if (is_download ? !is_poison(range) : memcmp(range.start, copy.bytes.data(), range.size()) != 0) {
      report("the host changed pinned memory while " + describe(by) + " was using it");
    } else if (is_download) {
      memcpy(range.start, copy.bytes.data(), range.size());
    }
  }

  static bool is_poison(Range range) {
    return *range.start == (char)kPoison && memcmp(range.start, range.start + 1, range.size() - 1) == 0;
  }

  static bool is_mapped(Range range) {
    char* page = range.start - (uintptr_t)range.start % getpagesize();
    return msync(page, range.stop - page, MS_ASYNC) == 0;
  }
};

}  // namespace emulator

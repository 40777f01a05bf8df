// Finding races: two accesses to the same bytes that are not ordered and not both reads, however seldom a GPU would
// get them wrong.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "clocks.h"

namespace emulator {

inline std::vector<std::string>& races = *new std::vector<std::string>;

// Each race is kept once. It goes to the log at once, so that it outlives a process that is killed.
inline void report(const std::string& race) {
  Lock lock;
  if (std::find(races.begin(), races.end(), race) != races.end()) return;
  races.push_back(race);
  const char* path = getenv("EMULATOR_RACE_LOG");
  if (FILE* log = path ? fopen(path, "a") : nullptr) {
    fprintf(log, "%s\n", race.c_str());
    fclose(log);
  }
}

inline std::string describe(const Operation& operation) {
  return std::string(operation.name) + " (" + operation.place + ") on stream " + std::to_string(operation.stream);
}

struct Range {
  char *start, *stop;

  size_t size() const { return stop - start; }
  bool overlaps(Range other) const { return start < other.stop && other.start < stop; }
  bool contains(Range other) const { return start <= other.start && other.stop <= stop; }
};

struct Access {
  Range range;
  bool writes;
  Operation by;
};

// One allocation, with the latest access of each stream to each range of it.
struct Block {
  Range range;
  std::vector<Access> accesses;

  // The first access that conflicts with one to `part`, and that `clock` does not cover.
  const Access* conflict(Range part, bool writes, const Clock& clock) const {
    for (const Access& earlier : accesses) {
      if ((writes || earlier.writes) && !earlier.by.ends_before(clock) && earlier.range.overlaps(part)) return &earlier;
    }
    return nullptr;
  }

  void report_conflict(const std::string& who, Range part, bool writes, const Access& earlier) const {
    auto start = std::max(part.start, earlier.range.start) - range.start;
    auto stop = std::min(part.stop, earlier.range.stop) - range.start;
    report(who + (writes ? " may write" : " may read") + " bytes [" + std::to_string(start) + ", " +
           std::to_string(stop) + ") before " + describe(earlier.by) + (earlier.writes ? " has written" : " has read") +
           " them");
  }

  void check(const Access& access) const {
    if (auto* earlier = conflict(access.range, access.writes, stream_clocks[access.by.stream])) {
      report_conflict(describe(access.by), access.range, access.writes, *earlier);
    }
  }

  void remember(const Access& access) {
    std::erase_if(accesses, [&](const Access& earlier) {
      return earlier.by.stream == access.by.stream && access.range.contains(earlier.range) &&
             (access.writes || !earlier.writes);
    });
    accesses.push_back(access);
  }
};

// The block that holds `address`, in a map by start address.
template <class AnyBlock>
AnyBlock* block_at(std::map<char*, AnyBlock>& blocks, const void* address) {
  auto found = blocks.upper_bound((char*)address);
  if (found == blocks.begin()) return nullptr;
  --found;
  return address < found->second.range.stop ? &found->second : nullptr;
}

}  // namespace emulator

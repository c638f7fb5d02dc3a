// Count what a warp's accesses cost. The nth access of each lane at one instruction is one request.
#pragma once
#include <stdint.h>

#include <algorithm>
#include <map>
#include <set>
#include <vector>

namespace emulator {

// Python reads these, in this order.
struct Counts {
  uint64_t shared_wavefronts, bank_conflicts, global_bytes, uncoalesced_bytes;
};

class Traffic {
 public:
  bool is_counted = false;
  Counts counts = {};

  void note(const void* instruction, unsigned lane, const void* address, unsigned bytes, bool shared) {
    Site site = {instruction, shared};
    requests_[{site, seen_[{site, lane}]++}].push_back({lane, (uintptr_t)address, bytes});
  }

  // When every lane of the warp waits.
  void settle() {
    for (auto& [request, lanes] : requests_) request.first.second ? count_shared(lanes) : count_global(lanes);
    requests_.clear();
    seen_.clear();
  }

 private:
  static constexpr unsigned BANKS = 32, SECTOR = 32;
  using Site = std::pair<const void*, bool>;
  struct Lane {
    unsigned number;
    uintptr_t address;
    unsigned bytes;
  };

  // Lanes are served in groups that ask for up to 128 bytes. Each bank gives one word in a wavefront.
  void count_shared(const std::vector<Lane>& lanes) {
    std::map<unsigned, std::set<uintptr_t>> groups;
    for (const Lane& lane : lanes)
      for (unsigned at = 0; at < lane.bytes; at += 4)
        groups[lane.number * std::max(lane.bytes, 4u) / (4 * BANKS)].insert((lane.address + at) / 4);
    for (auto& [group, words] : groups) {
      unsigned asked[BANKS] = {}, most = 0;
      for (uintptr_t word : words) most = std::max(most, ++asked[word % BANKS]);
      counts.shared_wavefronts += most;
      counts.bank_conflicts += most - 1;
    }
  }

  // Global memory moves whole sectors.
  void count_global(const std::vector<Lane>& lanes) {
    std::set<uintptr_t> sectors, addresses;
    for (const Lane& lane : lanes) sectors.insert(lane.address / SECTOR), addresses.insert(lane.address);
    uint64_t needed = (addresses.size() * lanes[0].bytes + SECTOR - 1) / SECTOR;
    counts.global_bytes += sectors.size() * SECTOR;
    counts.uncoalesced_bytes += (sectors.size() - needed) * SECTOR;
  }

  std::map<std::pair<Site, unsigned>, std::vector<Lane>> requests_;
  std::map<std::pair<Site, unsigned>, unsigned> seen_;
};

}  // namespace emulator

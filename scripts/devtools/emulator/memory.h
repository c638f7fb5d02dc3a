// The device's memory. Each tensor is copied to the middle of a vast slot of addresses, so that an
// overrun cannot land in a neighbour, and an address tells which tensor was meant.
#pragma once
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include <vector>

#include "shadow.h"

namespace emulator {

struct Region {
  void* host = nullptr;  // none for shared memory
  char* start = nullptr;
  uint64_t bytes = 0;
  bool written = false;
  char name[64] = "a tensor";
  Shadow shadow;
};

class Memory {
 public:
  // The first region is the shared array.
  std::vector<Region> regions = std::vector<Region>(1);

  Region& shared() { return regions[0]; }

  Region* find_host(const void* host) {
    for (Region& region : regions)
      if (&region != &shared() && region.host == host) return &region;
    return nullptr;
  }

  Region* find(const void* address) {
    uint64_t offset = (uintptr_t)address - (uintptr_t)slots_;
    return offset < reserved_bytes_ ? &regions[offset / SLOT_BYTES] : nullptr;
  }

  // A tensor that is passed twice is one region, so that races between its two names show.
  void add(void* host, uint64_t bytes) {
    Region* region = find_host(host);
    if (!region) region = &regions.emplace_back();
    region->host = host;
    if (bytes > region->bytes) region->bytes = bytes;
  }

  // Returns false when memory has run out.
  bool copy_in(uint64_t shared_bytes) {
    void* slots = mmap(nullptr, regions.size() * SLOT_BYTES, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (slots == MAP_FAILED) return false;
    slots_ = (char*)slots;
    reserved_bytes_ = regions.size() * SLOT_BYTES;
    shared().bytes = shared_bytes;
    char* middle = slots_ + SLOT_BYTES / 2;
    for (Region& region : regions) {
      region.start = middle;
      middle += SLOT_BYTES;
      region.shadow.reset(region.bytes);
      if (region.bytes > SLOT_BYTES / 2 || mprotect(region.start, region.bytes, PROT_READ | PROT_WRITE))
        return false;
      if (region.host) memcpy(region.start, region.host, region.bytes);
    }
    return true;
  }

  void copy_out() {
    for (Region& region : regions)
      if (region.host && region.written) memcpy(region.host, region.start, region.bytes);
  }

  void clear() {
    for (Region& region : regions) region.shadow.reset(0);
    regions.assign(1, Region());
    if (reserved_bytes_) munmap(slots_, reserved_bytes_);
    reserved_bytes_ = 0;
  }

 private:
  static constexpr uint64_t SLOT_BYTES = 1ull << 36;
  char* slots_ = nullptr;
  uint64_t reserved_bytes_ = 0;
};

}  // namespace emulator

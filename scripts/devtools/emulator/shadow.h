// Who last touched each piece of memory, and whether that is ordered before the present access.
#pragma once
#include <stdint.h>
#include <stdlib.h>

#include "runtime.h"

namespace emulator {

// A thread in a phase, which is the time between two barriers of a block. 0 is "never".
using Stamp = uint32_t;

// Blocks run one after another. Each phase takes a stamp for each thread, and one for "several".
struct Clock {
  Stamp launch = 1, block = 1, phase = 1, several = 1, now = 0;
  unsigned threads = 0;

  // Returns false when the stamps have run out.
  bool next_phase() {
    phase = several + 1;
    several = phase + threads;
    return several < UINT32_MAX - 2048;
  }

  // Stamps before `origin` are from earlier launches or, in shared memory, from earlier blocks.
  bool unordered(Stamp stamp, Stamp origin) const {
    return stamp >= origin && (stamp < block || (stamp >= phase && stamp != now));
  }

  // A stamp of an earlier block stays, as no barrier orders it.
  void record(Stamp& stamp, Stamp origin) const {
    if (!unordered(stamp, origin)) stamp = now;
    else if (stamp >= phase) stamp = several;
  }

  unsigned thread_of(Stamp stamp) const { return (stamp - launch) % (threads + 1); }
};

struct Cell {
  Stamp last[3];  // by Access

  bool written_since(Stamp origin) const { return last[WRITE] >= origin || last[ATOMIC] >= origin; }
};

// A cell stands for as many bytes as the narrowest access so far, which is exact and mostly 4.
class Shadow {
 public:
  void reset(uint64_t bytes) {
    free(cells_);
    cells_ = nullptr;
    bytes_ = bytes;
    shift_ = UNTOUCHED;
  }

  // Returns false when memory has run out.
  bool resolve(unsigned access_bytes) {
    return access_bytes >> shift_ || split(__builtin_ctz(access_bytes));
  }

  unsigned cell_bytes() const { return 1u << shift_; }
  Cell& at(uint64_t offset) const { return cells_[offset >> shift_]; }

 private:
  static constexpr int UNTOUCHED = 31;

  [[gnu::noinline]] bool split(int shift) {
    uint64_t count = (bytes_ >> shift) + 1;
    Cell* finer = (Cell*)calloc(count, sizeof(Cell));
    if (!finer) return false;
    if (cells_)
      for (uint64_t n = 0; n < count; ++n) finer[n] = at(n << shift);
    free(cells_);
    cells_ = finer;
    shift_ = shift;
    return true;
  }

  Cell* cells_ = nullptr;
  uint64_t bytes_ = 0;
  int shift_ = UNTOUCHED;
};

}  // namespace emulator

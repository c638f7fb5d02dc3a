// The one emulated device. Python lets one call use it at a time.
#pragma once
#include "fiber.h"
#include "memory.h"
#include "runtime.h"
#include "shadow.h"
#include "traffic.h"

#pragma GCC visibility push(hidden)
namespace emulator {

constexpr int MOST_THREADS = 1024;

// Python reads these numbers.
enum Outcome { FINE = 0, FAULT = 1, TRAP = 2 };

// An asynchronous copy that has been started, and not yet awaited.
struct Copy {
  char* to;
  unsigned bytes, group;
  char content[16];
};

// A product of a warp group that has been started, and not yet awaited.
struct Product {
  ptx::GroupForm form;
  void* sums;
  uint64_t left, right;  // the descriptions; the left one is 0 if `rows` came from registers
  bool adds;
  unsigned group;
  float rows[2][32];
};

struct Thread {
  enum State { READY, AT_WARP, AT_BARRIER, EXITED };
  Fiber fiber;
  State state;
  const char* operation;  // what it waits at, and on which line
  int line;
  unsigned number, meetings, closed_groups, closed_products;
  std::vector<Copy> copies;
  std::vector<Product> products;
};

struct Device {
  Memory memory;
  Clock clock;
  Outcome outcome = FINE;
  char message[512];

  const char* kernel_name = "";
  void (*kernel)() = nullptr;
  std::vector<Value> parameters;
  Index grid, threads;
  unsigned block = 0;
  bool checks = true;  // of accesses; the stand-in driver runs without them
  Thread* running = nullptr;
  std::vector<bool> awaited;  // for each word of shared memory, whether a copy to it is under way
  Traffic traffic;
};

extern Device device;

// Keep the first fault of a call.
[[gnu::format(printf, 1, 2)]] void report(const char* format, ...);
// Report what the running thread does wrong, and stop it.
[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// Run `device.kernel` for `device.block`, until it ends or faults.
void run_block();

}  // namespace emulator
#pragma GCC visibility pop

// Run one block. Each thread runs until it waits; a warp goes on when all its lanes wait at the
// same operation, and the block when all its threads wait at the same barrier.
#include <stdio.h>

#include "state.h"

namespace emulator {
namespace {

Thread threads[MOST_THREADS];
// Two sets in turn: the first lane makes its next offer before the last has read the present ones.
Offer offers[2][WARP];

void wait(Thread::State state, const char* operation, int line) {
  Thread& thread = *device.running;
  thread.state = state;
  thread.operation = operation;
  thread.line = line;
  thread.fiber.suspend();
}

// A fiber serves one thread after another, since starting one is slow.
void serve() {
  for (;;) {
    device.kernel();
    wait(Thread::EXITED, nullptr, 0);
  }
}

struct Whereabouts {
  char text[96] = "has exited";
  explicit Whereabouts(const Thread& thread) {
    if (thread.state != Thread::EXITED)
      snprintf(text, sizeof text, "waits at %s on line %d", thread.operation, thread.line);
  }
};

bool together(const Thread* first, const Thread* end) {
  for (const Thread* other = first; other < end; ++other) {
    if (other->operation == first->operation && other->line == first->line) continue;
    report("block %u, thread %u: divergent: it %s, but thread %u %s", device.block, other->number,
           Whereabouts(*other).text, first->number, Whereabouts(*first).text);
    return false;
  }
  return true;
}

// Up to the next barrier, or the end. Returns false after a fault.
bool run_warp(Thread* first, Thread* end) {
  for (;;) {
    for (Thread* thread = first; thread < end; ++thread) {
      device.running = thread;
      device.clock.now = device.clock.phase + thread->number;
      thread->fiber.resume(serve);
      device.running = nullptr;
      if (device.outcome) return false;
    }
    device.traffic.settle();
    if (!together(first, end)) return false;
    if (first->state != Thread::AT_WARP) return true;
    if (end - first < WARP) {
      report("block %u, thread %u: divergent: it %s, in a warp of only %d threads", device.block,
             first->number, Whereabouts(*first).text, (int)(end - first));
      return false;
    }
  }
}

bool run_phase(Thread* end) {
  if (!device.clock.next_phase()) {
    report("the launch is too long to emulate");
    return false;
  }
  for (Thread* first = threads; first < end; first += WARP)
    if (!run_warp(first, end - first < WARP ? end : first + WARP)) return false;
  return together(threads, end);
}

}  // namespace

void run_block() {
  for (unsigned number = 0; number < device.clock.threads; ++number) {
    Thread& thread = threads[number];
    // A fault leaves threads in the middle of their kernel.
    if (thread.state != Thread::EXITED && !thread.fiber.reset(number))
      return report("the emulator ran out of memory");
    thread.state = Thread::READY;
    thread.number = number;
    thread.meetings = thread.closed_groups = thread.closed_products = 0;
    thread.copies.clear(), thread.products.clear();
  }
  device.awaited.assign(device.memory.shared().bytes / 4 + 1, false);
  device.clock.block = device.clock.several + 1;
  while (run_phase(threads + device.clock.threads) && threads[0].state != Thread::EXITED) {
  }
}

void barrier(int line) { wait(Thread::AT_BARRIER, "a barrier", line); }

const Offer* meet_warp(const char* operation, int line, const Offer& offer) {
  Thread& thread = *device.running;
  Offer* all = offers[thread.meetings++ % 2];
  all[thread.number % WARP] = offer;
  wait(Thread::AT_WARP, operation, line);
  return all;
}

void shuffle_xor(unsigned members, void* value, unsigned bytes, int mask, int line) {
  if (members != 0xffffffff) fail("shuffles among lanes %#x, and only whole warps are emulated", members);
  if (mask < 0 || mask >= WARP) fail("shuffles with the lane mask %d, which leaves the warp", mask);
  Offer offer;
  memcpy(offer.bytes, value, bytes);
  const Offer* all = meet_warp("a shuffle", line, offer);
  memcpy(value, all[(device.running->number % WARP) ^ mask].bytes, bytes);
}

Value parameter(int position) { return device.parameters[position]; }
static Index place(unsigned number, Index size) {
  return {number % size.x, number / size.x % size.y, number / size.x / size.y};
}
Index thread_index() { return place(device.running->number, device.threads); }
Index block_index() { return place(device.block, device.grid); }
Index block_size() { return device.threads; }
Index grid_size() { return device.grid; }
void* shared_memory() { return device.memory.shared().start; }

}  // namespace emulator

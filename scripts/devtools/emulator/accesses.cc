// Check each access before it happens. Kernels are compiled with -fsanitize=thread, which makes
// g++ call a hook ahead of every load and store; the hooks are ours, and libtsan is not used.
#include <inttypes.h>
#include <stdio.h>

#include <utility>

#include "state.h"

namespace emulator {
namespace {

const char* const VERBS[] = {"reads", "writes", "atomically adds to"};
const char* const PAST_VERBS[] = {"read", "wrote", "atomically added to"};

[[noreturn, gnu::cold]] void refuse(const Region& region, int64_t offset, unsigned bytes, Access access,
                                    const char* reason) {
  fail("%s %u bytes at byte %" PRId64 " of %s (%" PRIu64 " bytes): %s", VERBS[access], bytes, offset,
       region.name, region.bytes, reason);
}

[[noreturn, gnu::cold]] void refuse_race(const Region& region, int64_t offset, unsigned bytes, Access access,
                                         Access earlier, Stamp stamp) {
  const Clock& clock = device.clock;
  char other[32] = "another thread", reason[128];
  if (clock.thread_of(stamp) < clock.threads)
    snprintf(other, sizeof other, "thread %u", clock.thread_of(stamp));
  if (stamp < clock.block)
    snprintf(reason, sizeof reason, "a race, as another block %s them", PAST_VERBS[earlier]);
  else
    snprintf(reason, sizeof reason, "a race, as %s %s them with no barrier since", other,
             PAST_VERBS[earlier]);
  refuse(region, offset, bytes, access, reason);
}

[[gnu::always_inline]] inline void check(const void* address, unsigned bytes, Access access) {
  if (!device.checks) return;
  Region* region = device.memory.find(address);
  if (!region) {
    if (!device.running || device.running->fiber.holds(address)) return;
    fail("%s %u bytes at %p: out of bounds, far from every argument", VERBS[access], bytes, address);
  }
  int64_t offset = (const char*)address - region->start;
  if (offset < 0 || (uint64_t)offset + bytes > region->bytes)
    refuse(*region, offset, bytes, access, "out of bounds");
  if (offset % bytes) refuse(*region, offset, bytes, access, "misaligned");
  if (!region->shadow.resolve(bytes)) fail("the emulator ran out of memory");

  const Clock& clock = device.clock;
  bool shared = region == &device.memory.shared();
  if (shared && (device.awaited[offset / 4] || device.awaited[(offset + bytes - 1) / 4]))
    refuse(*region, offset, bytes, access, "a race, as an asynchronous copy to them has not been awaited");
  if (device.traffic.is_counted)
    device.traffic.note((char*)__builtin_return_address(0) + access, device.running->number % WARP, address, bytes,
                        shared);
  Stamp origin = shared ? clock.block : clock.launch;
  Cell *cell = &region->shadow.at(offset), *last = &region->shadow.at(offset + bytes - 1);
  for (; cell <= last; ++cell) {
#pragma GCC unroll 3
    for (int earlier = READ; earlier <= ATOMIC; ++earlier)
      if ((earlier != access || access == WRITE) && clock.unordered(cell->last[earlier], origin))
        refuse_race(*region, offset, bytes, access, (Access)earlier, cell->last[earlier]);
    if (shared && access != WRITE && !cell->written_since(origin))
      refuse(*region, offset, bytes, access, "uninitialised, or a race with a later write");
    clock.record(cell->last[access], origin);
  }
  if (access != READ) region->written = true;
}

template <class T> void add(T* address, T value, T* old) {
  check_access(address, sizeof(T), ATOMIC);
  *old = *address;
  *address += value;
}

void check_bytes(const char* address, size_t bytes, Access access) {
  for (size_t n = 0; n < bytes; ++n) check_access(address + n, 1, access);
}

}  // namespace

void check_access(const void* address, unsigned bytes, Access access) { check(address, bytes, access); }

void check_row_read(const void* address, unsigned bytes) {
  if (device.memory.find(address) != &device.memory.shared()) fail("a matrix instruction reads outside shared memory");
  // One lane names the row, and others receive it.
  Stamp lane = device.clock.now;
  device.clock.now = device.clock.several;
  check(address, bytes, READ);
  device.clock.now = lane;
}

void copy_vector(void* to, const void* from, unsigned bytes) {
  check(from, bytes, READ);
  check(to, bytes, WRITE);
  if (((uintptr_t)to | (uintptr_t)from) % bytes) fail("copies %u bytes of a local array: misaligned", bytes);
  memmove(to, from, bytes);
}

void copy_later(void* to, const void* from, unsigned bytes, bool inside) {
  Region *shared = &device.memory.shared(), *source = device.memory.find(from);
  if (device.memory.find(to) != shared || (inside && device.checks && (!source || source == shared)))
    fail("copies asynchronously, but not from global to shared memory");
  Copy copy = {(char*)to, bytes, device.running->closed_groups, {}};
  if (inside) {
    check(from, bytes, READ);
    memcpy(copy.content, from, bytes);
  }
  check(to, bytes, WRITE);
  std::fill_n(device.awaited.begin() + (copy.to - shared->start) / 4, bytes / 4, true);
  device.running->copies.push_back(copy);
}

void ptx::close_copies() { ++device.running->closed_groups; }

// A copy lands as late as it may, so other threads need a barrier after the wait.
void await_groups(unsigned pending) {
  std::vector<Copy>& copies = device.running->copies;
  bool was_counted = std::exchange(device.traffic.is_counted, false);
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending < device.running->closed_groups; ++copy) {
    std::fill_n(device.awaited.begin() + (copy->to - device.memory.shared().start) / 4, copy->bytes / 4, false);
    check(copy->to, copy->bytes, WRITE);
    memcpy(copy->to, copy->content, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
  device.traffic.is_counted = was_counted;
}

void atomic_add(float* address, float value, float* old) { add(address, value, old); }
void atomic_add(double* address, double value, double* old) { add(address, value, old); }

#define HOOKS(bytes)                                                                  \
  extern "C" void __tsan_read##bytes(void* address) { check(address, bytes, READ); } \
  extern "C" void __tsan_write##bytes(void* address) { check(address, bytes, WRITE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

extern "C" void __tsan_read_range(char* address, size_t bytes) { check_bytes(address, bytes, READ); }
extern "C" void __tsan_write_range(char* address, size_t bytes) { check_bytes(address, bytes, WRITE); }
extern "C" void __tsan_init() {}

// A GPU would go on with an arbitrary value; this processor would end the process.
extern "C" void __ubsan_handle_divrem_overflow() { fail("divides an integer by zero"); }

}  // namespace emulator

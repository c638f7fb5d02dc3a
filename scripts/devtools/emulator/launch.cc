// A call of a host function, from its tensors through its launches to its outcome.
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "state.h"

namespace emulator {

Device device;

namespace {

using OnLaunch = void (*)(const char* name, int64_t grid, int64_t block, int64_t shared_bytes);
OnLaunch on_launch;
int64_t shared_limit;

bool is_valid(int64_t grid, int64_t block, int64_t shared_bytes, int most_threads) {
  if (most_threads > MOST_THREADS) most_threads = MOST_THREADS;
  if (grid < 1 || grid > INT32_MAX)
    report("invalid launch: %" PRId64 " blocks, not 1 to %d", grid, INT32_MAX);
  if (block < 1 || block > most_threads)
    report("invalid launch: %" PRId64 " threads in a block, not 1 to %d", block, most_threads);
  if (shared_bytes < 0 || shared_bytes > shared_limit)
    report("invalid launch: %" PRId64 " bytes of shared memory, not 0 to %" PRId64, shared_bytes,
           shared_limit);
  return !device.outcome;
}

// Point the parameters at the device's copies, and name each copy. Every name ends with a space.
void bind_parameters(const char* names) {
  for (Value& value : device.parameters) {
    int length = strcspn(names, " ");
    if (value.type == Value::POINTER) {
      Region* region = device.memory.find_host(value.pointer);
      if (!region) return report("argument %.*s is no tensor of the call", length, names);
      snprintf(region->name, sizeof region->name, "argument %.*s", length, names);
      value.pointer = region->start;
    }
    names += length + 1;
  }
}

void check_written_in_full(const Region& region) {
  for (uint64_t offset = 0; offset < region.bytes; offset += region.shadow.cell_bytes())
    if (!region.shadow.at(offset).written_since(1))
      return report("leaves byte %" PRIu64 " of %s (%" PRIu64 " bytes) unwritten", offset, region.name,
                    region.bytes);
}

}  // namespace

void report(const char* format, ...) {
  if (device.outcome) return;
  device.outcome = FAULT;
  int length = snprintf(device.message, sizeof device.message, "%.200s: ", device.kernel_name);
  va_list values;
  va_start(values, format);
  vsnprintf(device.message + length, sizeof device.message - length, format, values);
  va_end(values);
}

void fail(const char* format, ...) {
  char deed[256];
  va_list values;
  va_start(values, format);
  vsnprintf(deed, sizeof deed, format, values);
  va_end(values);
  report("block %u, thread %u: %s", device.block, device.running->number, deed);
  device.running->fiber.abandon();
}

void trap() {
  device.outcome = TRAP;
  device.running->fiber.abandon();
}

void launch(const Entry& entry, const Value* values, int count) {
  auto [name, parameter_names, kinds, most_threads, kernel] = entry;
  if (device.outcome) return;
  device.kernel_name = name;
  device.kernel = kernel;
  int parameters = strlen(kinds);
  int sizes = count - parameters;
  if (sizes != 2 && sizes != 3)
    return report("invalid launch: the grid and the block must have one axis each");
  int64_t grid = values[parameters].integer, block = values[parameters + 1].integer;
  int64_t shared_bytes = sizes == 3 ? values[parameters + 2].integer : 0;
  if (grid == 0) grid = 1;  // as TVM's launcher does
  on_launch(name, grid, block, shared_bytes);
  if (!is_valid(grid, block, shared_bytes, most_threads)) return;

  device.parameters.assign(values, values + parameters);
  bind_parameters(parameter_names);
  Region& shared = device.memory.shared();
  strcpy(shared.name, "shared memory");
  shared.bytes = shared_bytes;
  shared.shadow.reset(shared_bytes);
  device.grid = {(unsigned)grid, 1, 1};
  device.threads = {(unsigned)block, 1, 1};
  device.clock.threads = block;
  device.clock.launch = device.clock.several + 1;
  for (device.block = 0; device.block < grid && !device.outcome; ++device.block) run_block();
}

// Python brackets each call of a host function with these two.
extern "C" void begin_call(int tensors, void** addresses, const uint64_t* bytes, int64_t most_shared_bytes,
                           OnLaunch callback) {
  device.memory.clear();
  device.clock = Clock();
  device.outcome = FINE;
  device.kernel_name = "the emulator";
  on_launch = callback;
  shared_limit = most_shared_bytes;
  for (int n = 0; n < tensors; ++n) device.memory.add(addresses[n], bytes[n]);
  if (!device.memory.copy_in(shared_limit)) report("cannot reserve addresses for the tensors");
}

// Returns what has been counted, and starts anew.
extern "C" void count_traffic(bool from_now_on, Counts* so_far) {
  *so_far = device.traffic.counts;
  device.traffic = Traffic();
  device.traffic.is_counted = from_now_on;
}

extern "C" int end_call(const char** message) {
  for (const Region& region : device.memory.regions)
    if (region.host && region.written && !device.outcome) check_written_in_full(region);
  if (!device.outcome) device.memory.copy_out();
  device.memory.clear();
  *message = device.message;
  return device.outcome;
}

}  // namespace emulator

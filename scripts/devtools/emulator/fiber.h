// A stack of its own for each CUDA thread, so that one thread of ours can run a whole block.
#pragma once
#include <stdint.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace emulator {

class Fiber {
 public:
  // Returns whether there is a stack. The next `resume` starts afresh.
  bool reset(int number) {
    started_ = false;
    // Stacks whose tops were a power of two apart would share a few cache sets.
    usable_bytes_ = STACK_BYTES - number % 64 * 320;
    if (stack_) return true;
    void* memory = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || mprotect((char*)memory + GUARD_BYTES, STACK_BYTES, PROT_READ | PROT_WRITE))
      return false;
    stack_ = (char*)memory + GUARD_BYTES;
    return true;
  }

  bool holds(const void* address) const { return (uintptr_t)address - (uintptr_t)stack_ < STACK_BYTES; }

  // Run until `suspend`. `body` never returns.
  [[gnu::noinline]] void resume(void (*body)()) {
    if (__builtin_setjmp(scheduler_)) return;
    if (started_) jump(place_);
    start(body);
  }

  [[gnu::noinline]] void suspend() {
    if (!__builtin_setjmp(place_)) jump(scheduler_);
  }

  [[noreturn]] void abandon() {
    started_ = false;
    jump(scheduler_);
  }

 private:
  static constexpr uintptr_t STACK_BYTES = 512 << 10, GUARD_BYTES = 64 << 10;
  using Place = void* [5];

  // Only the first switch uses ucontext, which makes a system call each time.
  [[gnu::noinline]] void start(void (*body)()) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack_;
    context.uc_stack.ss_size = usable_bytes_;
    context.uc_link = nullptr;
    makecontext(&context, body, 0);
    started_ = true;
    setcontext(&context);
  }

  [[noreturn, gnu::noinline]] static void jump(Place place) { __builtin_longjmp(place, 1); }

  static inline Place scheduler_;
  Place place_;
  char* stack_ = nullptr;
  uintptr_t usable_bytes_ = 0;
  bool started_ = false;
};

}  // namespace emulator

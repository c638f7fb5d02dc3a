/* The runtime of every model, whether Python or C calls it. Its parts are compiled as this one file. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

#include "description.h"
#include "launches.h"

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)
#define ADD(place, value) __atomic_fetch_add(&(place), value, __ATOMIC_SEQ_CST)

static int swap(int* place, int from, int to) {
  return __atomic_compare_exchange_n(place, &from, to, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static int64_t time_on(clockid_t clock) {
  struct timespec time = {0};
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000ll + time.tv_nsec;
}

static int64_t now(void) { return time_on(CLOCK_MONOTONIC); }

#include "values.c"
#include "machine.c"
#include "files.c"
#include "pool.c"
#include "forks.c"
#include "gpu.c"
#include "undo.c"
#include "gpu_launches.c"
#include "launches.c"
#include "model.c"
#include "state.c"
#ifdef EXPORTED
#include "folder.c"
#else
#include "python.c"
#include "numpy.c"
#endif

/* `pthread_atfork` is this call, but lies in a static part of glibc, which is not at hand when we link. */
int __register_atfork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void), void* library);

__attribute__((constructor)) static void prepare_process(void) {
  __register_atfork(apollo_close_gate, apollo_open_gate, continue_in_child, 0);
  offer("apollo_tvm.remember", remember);
  prepare_caller();
}

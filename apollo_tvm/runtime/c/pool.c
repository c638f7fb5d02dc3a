/* One pool of threads for a whole process, behind TVM's hook for parallel loops.
 *
 * TVM's own is one for each calling thread, spins for tens of milliseconds, and does not survive a fork.
 *
 * Each thread has one share of a loop, so that its cache keeps its data from one kernel to the next. While
 * some core lags, a share is cut into chunks: a thread takes its own from the front, and then the others'
 * from the back. A tile's result does not depend on who computes it.
 */

#define MOST_THREADS 256
#define SPIN_NANOSECONDS 100000      /* longer than the gap between two calls in most loops */
#define LONG_SPIN_NANOSECONDS 500000 /* for the others: a sleeper wakes too late for its share */
#define STALL_NANOSECONDS 20000
#define CHUNKS 4
#define WORTH_CUTTING_NANOSECONDS 50000
#define LAG_MEMORY_NANOSECONDS 50e6 /* how much of the recent work says whether a core lags */
#define TOLERATED_LAG 0.15          /* of the time that the caller works */

typedef struct {
  void* barrier;
  int tasks;
} Team;
typedef int (*Task)(int number, Team* team, void* closure);

enum { IDLE, POSTED, TAKEN };

/* Share n belongs to worker n, and share 0 to the caller. If a worker is late, the caller takes its share. */
typedef struct __attribute__((aligned(128))) {
  int state, is_asleep, is_awaited;
  int chunks_left; /* the first in the low byte, and the end in the next */
  clockid_t clock; /* of the time that its worker has had on a core */
  pid_t id;
} Share;

static Share shares[MOST_THREADS];
static struct __attribute__((aligned(128))) {
  Task task;
  void* closure;
  Team team;
  int threads, chunks, status, is_running, workers, callers, callers_cpu;
} job;
static double lag;
static __thread int wanted = 1;

static void sleep_while(int* state, int value) { syscall(SYS_futex, state, FUTEX_WAIT_PRIVATE, value, 0); }
static void wake(int* state) { syscall(SYS_futex, state, FUTEX_WAKE_PRIVATE, INT_MAX); }

/* Spins for a few microseconds. If it `yields`, any thread that needs this core then has it. */
static int spin_until(int* state, int awaited, int yields) {
  for (int turn = 0; turn < 128; ++turn) {
    if (LOAD(*state) == awaited) return 1;
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("isb");
#endif
  }
  if (yields) sched_yield();
  return 0;
}

static void run_task(int number) {
  int status = job.task(number, &job.team, job.closure);
  if (status) STORE(job.status, status);
}

static void run_share(int number) {
  if (job.chunks == 1) return run_task(number);
  for (int step = 0; step < job.threads; ++step) {
    int owner = (number + step) % job.threads;
    for (int left; (left = LOAD(shares[owner].chunks_left)) % 256 < left / 256;)
      if (swap(&shares[owner].chunks_left, left, step ? left - 256 : left + 1))
        run_task(owner * CHUNKS + (step ? left / 256 - 1 : left % 256));
  }
}

static void take(int number) {
  if (!swap(&shares[number].state, POSTED, TAKEN)) return;
  run_share(number);
  STORE(shares[number].state, IDLE);
  if (LOAD(shares[number].is_awaited)) wake(&shares[number].state), sched_yield(); /* the core is only lent */
}

/* With no core idle, Linux leaves a worker on the caller's, where it adds nothing. Half of a busy one is more. */
static void send_away(pid_t worker, const cpu_set_t* allowed) {
  cpu_set_t others = *allowed;
  CPU_CLR(LOAD(job.callers_cpu), &others);
  if (CPU_COUNT(&others)) sched_setaffinity(worker, sizeof others, &others);
  sched_setaffinity(worker, sizeof *allowed, allowed);
}

/* A thread that yields to a busy one loses the rest of its turn, so between chunks a worker waits a little first. */
static void* work(void* own) {
  Share* share = own;
  int number = share - shares;
  share->id = syscall(SYS_gettid);
  for (int64_t patience = SPIN_NANOSECONDS, is_cut = 0;;) {
    for (int64_t since = now(), ended = since;
         !spin_until(&share->state, POSTED, !is_cut || now() - ended > LONG_SPIN_NANOSECONDS);) {
      if (LOAD(job.is_running) && number < LOAD(job.threads)) since = now();
      if (now() - since < patience) continue;
      STORE(share->is_asleep, 1), sleep_while(&share->state, IDLE), STORE(share->is_asleep, 0);
      patience = now() - since < LONG_SPIN_NANOSECONDS ? LONG_SPIN_NANOSECONDS : SPIN_NANOSECONDS;
      since = now();
    }
    cpu_set_t allowed;
    is_cut = LOAD(job.chunks) > 1;
    if (is_cut && sched_getcpu() == LOAD(job.callers_cpu) && !sched_getaffinity(0, sizeof allowed, &allowed))
      send_away(0, &allowed);
    take(number);
  }
}

/* Returns how many of `threads` there are. Signals are left to the program's own threads. */
static int hire(int threads) {
  while (job.workers + 1 < threads) {
    shares[job.workers + 1] = (Share){IDLE};
    sigset_t all, before;
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int failed = pthread_create(&thread, 0, work, shares + job.workers + 1);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    if (failed) return job.workers + 1;
    pthread_getcpuclockid(thread, &shares[++job.workers].clock), pthread_detach(thread);
  }
  return threads;
}

/* Sleeps while the worker finishes on the caller's core. Linux would leave it waiting for its own. */
static void lend_core(Share* share) {
  cpu_set_t allowed, here;
  CPU_ZERO(&here);
  STORE(job.callers_cpu, sched_getcpu()), CPU_SET(job.callers_cpu, &here);
  int is_moved = !sched_getaffinity(share->id, sizeof allowed, &allowed) && CPU_ISSET(job.callers_cpu, &allowed) &&
                 !sched_setaffinity(share->id, sizeof here, &here);
  STORE(share->is_awaited, 1), sleep_while(&share->state, TAKEN), STORE(share->is_awaited, 0);
  if (is_moved) send_away(share->id, &allowed);
}

/* A worker whose own clock stands still has lost its core to another program. */
static void await_share(Share* share) {
  for (int64_t since = now(), used = -1, before; !spin_until(&share->state, IDLE, job.chunks == 1);) {
    if (now() - since < STALL_NANOSECONDS) continue;
    before = used, used = time_on(share->clock), since = now();
    if (used == before && LOAD(share->state) == TAKEN) lend_core(share);
  }
}

static int run_together(Task task, void* closure, int threads) {
  job.task = task, job.closure = closure, job.status = 0;
  job.chunks = lag > TOLERATED_LAG ? CHUNKS : 1, job.team.tasks = threads * job.chunks;
  job.callers_cpu = sched_getcpu(), STORE(job.threads, threads);
  for (int number = 0; job.chunks > 1 && number < threads; ++number) STORE(shares[number].chunks_left, CHUNKS * 256);
  for (Share* share = shares + 1; share < shares + threads; ++share) {
    STORE(share->state, POSTED);
    if (LOAD(share->is_asleep)) wake(&share->state);
  }
  int64_t start = now();
  run_share(0);
  int64_t worked = now() - start;
  for (int number = 1; number < threads; ++number) take(number);
  for (int number = 1; number < threads; ++number) await_share(shares + number);
  if (worked > WORTH_CUTTING_NANOSECONDS) {
    double whole = now() - start, weight = whole < LAG_MEMORY_NANOSECONDS ? whole / LAG_MEMORY_NANOSECONDS : 1;
    lag += weight * (job.chunks > 1 ? -0.1 * lag : 1 - worked / whole - lag); /* chunks hide it, so it only fades */
  }
  return job.status;
}

/* Each other caller keeps a core busy, and one that finds the pool taken works alone. */
int apollo_launch(Task task, void* closure, int tasks) {
  int status, threads = wanted - ADD(job.callers, 1);
  if (threads > 1 && swap(&job.is_running, 0, 1)) {
    status = run_together(task, closure, hire(threads));
    STORE(job.is_running, 0);
  } else {
    status = task(0, &(Team){0, 1}, closure);
  }
  return ADD(job.callers, -1), status;
}

/* Sets the number of threads for the calling thread's launches. */
void apollo_use_threads(int threads) { wanted = threads < MOST_THREADS ? threads : MOST_THREADS; }

/* Points the kernels of a library that TVM has just loaded at this pool. */
void apollo_join_pool(const char* path) {
  void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD), **hook = dlsym(library, "__TVMBackendParallelLaunch");
  if (hook) *hook = apollo_launch;
  dlclose(library);
}

/* One pool of threads for a whole process, behind TVM's hook for parallel loops.
 *
 * TVM's own is one for each calling thread, spins for tens of milliseconds, and does not survive a fork.
 * Every library holds a copy of this one, and the loader points them all at the first. The 1 in the names
 * is the version of that agreement.
 */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <time.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MOST_THREADS 256
#define SPIN_NANOSECONDS 100000      /* longer than the gap between two calls in most loops */
#define LONG_SPIN_NANOSECONDS 500000 /* for the others: a sleeper wakes too late for its share */
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)

typedef struct {
  void* barrier;
  int tasks;
} Team;
typedef int (*Task)(int number, Team* team, void* closure);

enum { IDLE, POSTED, TAKEN };

/* Share n belongs to worker n, whose cache then has its data. If that is late, the caller takes it. */
typedef struct __attribute__((aligned(128))) {
  int state, is_asleep;
  pthread_mutex_t lock;
  pthread_cond_t posted;
} Share;

static Share shares[MOST_THREADS];
static struct __attribute__((aligned(128))) {
  Task task;
  void* closure;
  Team team;
  int status, is_running, workers, callers;
} job;
static __thread int wanted = 1;

static int swap(int* place, int from, int to) {
  return __atomic_compare_exchange_n(place, &from, to, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ll + time.tv_nsec;
}

/* For a few microseconds, and then any thread that needs this core has it. */
static int spin_until(int* state, int awaited) {
  for (int turn = 0; turn < 128; ++turn) {
    if (LOAD(*state) == awaited) return 1;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }
  sched_yield();
  return 0;
}

static void take(int number) {
  if (!swap(&shares[number].state, POSTED, TAKEN)) return;
  int status = job.task(number, &job.team, job.closure);
  if (status) STORE(job.status, status);
  STORE(shares[number].state, IDLE);
}

static void* work(void* own) {
  Share* share = (Share*)own;
  int number = (int)(share - shares);
  for (int64_t patience = SPIN_NANOSECONDS;;) {
    for (int64_t since = now(); !spin_until(&share->state, POSTED);) {
      if (LOAD(job.is_running) && number < LOAD(job.team.tasks)) since = now();
      if (now() - since < patience) continue;
      pthread_mutex_lock(&share->lock);
      STORE(share->is_asleep, 1);
      if (LOAD(share->state) != POSTED) pthread_cond_wait(&share->posted, &share->lock);
      STORE(share->is_asleep, 0);
      pthread_mutex_unlock(&share->lock);
      patience = now() - since < LONG_SPIN_NANOSECONDS ? LONG_SPIN_NANOSECONDS : SPIN_NANOSECONDS;
      since = now();
    }
    take(number);
  }
  return 0;
}

static void forget_workers(void) { job.workers = job.is_running = job.callers = 0; }
static void watch_forks(void) { pthread_atfork(0, 0, forget_workers); }

/* Returns how many of `threads` there are. Signals are left to the program's own threads. */
static int hire(int threads) {
  while (job.workers + 1 < threads) {
    Share* share = &shares[job.workers + 1];
    share->state = IDLE, share->is_asleep = 0;
    pthread_mutex_init(&share->lock, 0), pthread_cond_init(&share->posted, 0);
    sigset_t all, before;
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int failed = pthread_create(&thread, 0, work, share);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    if (failed) return job.workers + 1;
    pthread_detach(thread), ++job.workers;
  }
  return threads;
}

static int run_together(Task task, void* closure, int threads) {
  job.task = task, job.closure = closure, job.status = 0;
  STORE(job.team.tasks, threads);
  for (Share* share = shares + 1; share < shares + threads; ++share) {
    STORE(share->state, POSTED);
    if (!LOAD(share->is_asleep)) continue;
    pthread_mutex_lock(&share->lock), pthread_mutex_unlock(&share->lock);
    pthread_cond_signal(&share->posted);
  }
  int status = task(0, &job.team, closure);
  for (int number = 1; number < threads; ++number) take(number);
  for (int number = 1; number < threads; ++number)
    while (!spin_until(&shares[number].state, IDLE)) {
    }
  return status ? status : job.status;
}

/* Each other caller keeps a core busy, and one that finds the pool taken works alone. */
int apollo_pool1_launch(Task task, void* closure, int tasks) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  int status, threads = wanted - __atomic_fetch_add(&job.callers, 1, __ATOMIC_SEQ_CST);
  if (threads > 1 && swap(&job.is_running, 0, 1)) {
    status = run_together(task, closure, hire(threads));
    STORE(job.is_running, 0);
  } else {
    Team alone = {0, 1};
    status = task(0, &alone, closure);
  }
  __atomic_fetch_sub(&job.callers, 1, __ATOMIC_SEQ_CST);
  return status;
}

/* For the launches of the calling thread. */
void apollo_pool1_use(int threads) { wanted = threads < MOST_THREADS ? threads : MOST_THREADS; }

#ifdef __cplusplus
}
#endif

/* TVM's parallel launch, on an OpenMP runtime that is already in the process. */

typedef struct {
  void* barrier;
  int tasks;
} Team;
typedef int (*Task)(int number, Team* team, void* closure);
typedef struct {
  Task task;
  void* closure;
  int status;
} Job;
typedef void (*Parallel)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);

/* Kernels launch through this pointer, which TVM sets when it loads the library. */
__attribute__((weak)) int (*__TVMBackendParallelLaunch)(Task, void*, int);

static Parallel parallel;
static int (*thread_number)(void);
static int (*thread_count)(void);

static void run_share(void* argument) {
  Job* job = (Job*)argument;
  Team team = {0, thread_count()};
  int status = job->task(thread_number(), &team, job->closure);
  if (status) __atomic_store_n(&job->status, status, __ATOMIC_RELAXED);
}

static int launch(Task task, void* closure, int tasks) {
  Job job = {task, closure, 0};
  parallel(run_share, &job, tasks, 0);
  return job.status;
}

void apollo_use_openmp(Parallel start, int (*number)(void), int (*count)(void)) {
  parallel = start;
  thread_number = number;
  thread_count = count;
  __TVMBackendParallelLaunch = launch;
}

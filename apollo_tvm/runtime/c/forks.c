/* Hold a fork back until no call is under way. A child would inherit the locks that such a call holds. */

#define FORK_PATIENCE_NANOSECONDS 10000000000ll /* a call may be a loop that never ends */

static int gate_is_closed, calls, generation = 1;
static __thread int own_calls, own_closings;

static void enter(void) {
  while (ADD(calls, 1), LOAD(gate_is_closed) && !own_calls && !own_closings) ADD(calls, -1), usleep(200);
  ++own_calls;
}

static void leave(void) { --own_calls, ADD(calls, -1); }

/* Python closes it before the fork's own handler does, while the calls can still get its lock. */
void apollo_close_gate(void) {
  if (own_closings++) return;
  while (!swap(&gate_is_closed, 0, 1)) usleep(200);
  for (int64_t since = now(); LOAD(calls) > own_calls && now() - since < FORK_PATIENCE_NANOSECONDS;) usleep(200);
}

void apollo_open_gate(void) {
  if (own_closings && !--own_closings) STORE(gate_is_closed, 0);
}

static void continue_in_child(void) {
  job.workers = job.is_running = job.callers = gate_is_closed = own_closings = 0;
  calls = own_calls, ++generation;
}

/* A lock holds the generation of the process that took it. Returns whether its holder was lost in a fork. */
static int take_lock(int* lock) {
  for (int turn = 0;; ++turn < 100 ? sched_yield() : usleep(100)) {
    int holder = LOAD(*lock);
    if (holder != generation && swap(lock, holder, generation)) return holder != 0;
  }
}

static void leave_lock(int* lock) { STORE(*lock, 0); }

/* What a model keeps from one call to the next. A call happens whole, or not at all. */

#define MOST_POSITIONS (1ll << 31)

struct apollo_state {
  apollo_model* model;
  int64_t capacity, length;
  UndoLog log;
  int lock;
  int has_run; /* until the first call tells the batch, `tensors` has only what was restored, without spare room */
  apollo_tensor tensors[];
};

static void release_all(apollo_tensor* tensors, int count) {
  while (count) apollo_release(tensors + --count);
}

static void hold_state(apollo_state* state) {
  enter();
  if (take_lock(&state->lock)) undo(&state->log);
}

static int leave_state(apollo_state* state, int status) { return leave_lock(&state->lock), leave(), status; }

int apollo_new_state(apollo_model* model, int64_t capacity, apollo_state** made) {
  if (!model || !made) return reported(fail("apollo_new_state needs a model, and a place for the state"));
  int count = model->description->kept_count;
  if (!count) return reported(fail("this model keeps no state: compile it with `state`"));
  if (capacity < 1 || capacity > MOST_POSITIONS) return reported(fail("a state's capacity must be from 1 to 2^31"));
  if (!(*made = calloc(1, sizeof **made + count * sizeof(apollo_tensor)))) return reported(lacks_memory());
  return **made = (apollo_state){model, capacity}, 0;
}

void apollo_free_state(apollo_state* state) {
  if (!state) return;
  enter(), release_all(state->tensors, state->model->description->kept_count), leave();
  free(state->log.bytes), free(state);
}

int64_t apollo_state_length(apollo_state* state) { return state ? LOAD(state->length) : 0; }

const apollo_port* apollo_state_port(const apollo_model* model, int n) {
  int count = model && model->description->version > 1 ? model->description->named_count : 0;
  return n >= 0 && n < count ? &model->description->named[n].port : 0;
}

/* Copies a tensor, with `length` positions along `axis` if that is not -1. The first `used` are filled. */
static int resized(const apollo_tensor* x, int axis, int64_t length, int64_t used, apollo_tensor* copy) {
  int64_t shape[x->rank + 1];
  for (int a = 0; a < x->rank; ++a) shape[a] = a == axis ? length : x->shape[a];
  Any tensor;
  TRY(make_tensor(0, x->dtype, x->rank, shape, &tensor));
  *copy = view_of(tensor);
  int64_t row = elements(shape, axis + 1, x->rank) * element_bytes(tensor);
  if (axis < 0) TRY(copy_bytes(copy->data, x->data, row));
  for (int64_t n = 0; axis >= 0 && used && row && n < elements(shape, 0, axis); ++n)
    TRY(copy_bytes((char*)copy->data + n * length * row, (char*)x->data + n * x->shape[axis] * row, used * row));
  return 0;
}

/* How many positions tensor n has in use, if it grows in place. */
static int64_t used_by(const Description* described, const apollo_tensor* tensors, int has_run, int n) {
  int counter = described->kept[n].counter;
  if (counter < 0) return 0;
  return has_run ? tensors[counter].shape[0] : tensors[n].dtype ? tensors[n].shape[described->named[n].axis] : 0;
}

static void replace_tensors(apollo_state* state, const apollo_tensor* tensors, int has_run) {
  const Description* described = state->model->description;
  int64_t longest = 0;
  for (int n = 0; n < described->kept_count; ++n) {
    int64_t used = used_by(described, tensors, has_run, n);
    apollo_release(state->tensors + n), state->tensors[n] = tensors[n], longest = used > longest ? used : longest;
  }
  state->has_run = has_run, STORE(state->length, longest), forget(&state->log);
}

static int first_tensors(const apollo_state* state, const apollo_tensor* inputs, apollo_tensor* tensors) {
  const Description* described = state->model->description;
  int axes = 1;
  for (int n = 0; n < described->kept_count; ++n) axes += described->kept[n].rank;
  int64_t lengths[axes], *shape = lengths, counts[described->kept_count];
  described->first_shapes(inputs, state->capacity, lengths), memset(counts, 0, sizeof counts);
  for (int n = 0; n < described->kept_count; shape += described->kept[n++].rank) {
    Kept kept = described->kept[n];
    int64_t used = used_by(described, state->tensors, 0, n);
    if (kept.counter >= 0) counts[kept.counter] = used; /* the counters come last */
    if (counts[n]) *shape = counts[n];
    Any zeros;
    if (state->tensors[n].dtype) TRY(resized(state->tensors + n, described->named[n].axis, state->capacity, used, tensors + n));
    else if (make_tensor(0, kept.dtype, kept.rank, shape, &zeros)) return -1;
    else tensors[n] = view_of(zeros);
  }
  return 0;
}

/* The results are the outputs alone: one value, or an array if there are more or fewer. */
static int advance(apollo_state* state, const apollo_tensor* inputs, Any* results) {
  const Description* described = state->model->description;
  int count = described->kept_count, status = 0;
  apollo_tensor given[described->input_count + count], *old = given + described->input_count, new[count];
  memcpy(given, inputs, described->input_count * sizeof *given), memset(old, 0, sizeof new);
  hold_state(state);
  int has_run = state->has_run, remembers = described->version > 1 && described->remembers;
  if (has_run) memcpy(old, state->tensors, sizeof new);
  else status = first_tensors(state, inputs, old);
  for (int n = 0; has_run && !remembers && n < count && !status; ++n)
    if (described->kept[n].counter < 0)
      status = note(&state->log, old[n].data, elements(old[n].shape, 0, old[n].rank) * element_bytes(object(old[n].owner)));
  UndoLog* outer = current_log;
  Any all = {0};
  current_log = has_run ? &state->log : 0, status = status || run(state->model, given, &all), current_log = outer;
  int shown = status ? 0 : count_of(all) - count;
  if (shown == 1) *results = held(*items_of(all));
  else if (!status) status = make_array(items_of(all), shown, results);
  for (int n = 0; n < count && !status; ++n) new[n] = view_of(held(items_of(all)[shown + n]));
  if (status) undo(&state->log);
  else replace_tensors(state, new, 1);
  if (!has_run) release_all(old, count);
  return drop(all), leave_state(state, -!!status);
}

static int check_state_call(const apollo_state* state, const apollo_tensor* tensors, int count) {
  if (!state || !tensors) return fail("this needs a state, and a place for its tensors");
  const Description* described = state->model->description;
  if (described->version < 2) return fail("the state of an export of format 1 cannot be read: export the model again");
  return count == described->named_count ? 0 : fail("the state has %d tensors, not %d", described->named_count, count);
}

int apollo_read_state(apollo_state* state, apollo_tensor* tensors, int count) {
  TRY(reported(check_state_call(state, tensors, count)));
  const Description* described = state->model->description;
  int status = 0;
  Gpu gpu = state->model->gpu;
  memset(tensors, 0, count * sizeof *tensors), hold_state(state), enter_gpu(gpu);
  if (gpu.context) status = CUDA(cuCtxSynchronize); /* the last call may have had any stream */
  for (int n = 0; n < count && !status; ++n) {
    int64_t used = used_by(described, state->tensors, state->has_run, n);
    if (state->tensors[n].dtype) status = resized(state->tensors + n, described->named[n].axis, used, used, tensors + n);
  }
  if (status) release_all(tensors, count);
  return leave_gpu(gpu), reported(leave_state(state, status));
}

static int check_restored(const apollo_state* state, const apollo_tensor* tensors, int n) {
  const Description* described = state->model->description;
  const apollo_port* port = &described->named[n].port;
  if (tensors[n].dtype) TRY(check_tensor(port, tensors + n));
  for (int axis = 0; tensors[n].dtype && axis < port->rank; ++axis)
    if (port->shape[axis] >= 0 && tensors[n].shape[axis] != port->shape[axis])
      return fail("'%s': axis %d has length %ld, but must have %ld", port->name, axis, tensors[n].shape[axis], port->shape[axis]);
  int64_t used = used_by(described, tensors, 0, n), others;
  if (used > state->capacity) return fail("'%s' has more positions than the capacity, %ld", port->name, state->capacity);
  for (int other = 0; other < n; ++other)
    if (described->kept[other].counter == described->kept[n].counter && (others = used_by(described, tensors, 0, other)) != used)
      return fail("'%s' starts with %ld positions, and others with %ld", port->name, used, others);
  return 0;
}

int apollo_restore_state(apollo_state* state, const apollo_tensor* tensors, int count) {
  TRY(reported(check_state_call(state, tensors, count)));
  apollo_tensor copies[state->model->description->kept_count];
  int status = 0;
  memset(copies, 0, sizeof copies), hold_state(state);
  for (int n = 0; n < count && !status; ++n)
    status = check_restored(state, tensors, n) || (tensors[n].dtype && resized(tensors + n, -1, 0, 0, copies + n));
  if (status) release_all(copies, count);
  else replace_tensors(state, copies, 0);
  return reported(leave_state(state, status));
}

/* The part of apollo.c that does what runtime/state.py does for Python. */

#define MOST_POSITIONS (1ll << 31)

struct apollo_state {
  apollo_model* model;
  int64_t capacity;
  pthread_mutex_t lock;
  apollo_tensor kept[]; /* made by the first call that succeeds, whose inputs tell the batch */
};

int apollo_new_state(apollo_model* model, int64_t capacity, apollo_state** made) {
  if (!model || !made) return fail("apollo_new_state needs a model, and a place for the state");
  if (!model->description->kept_count) return fail("this model keeps no state: compile it with --state");
  if (capacity < 1 || capacity > MOST_POSITIONS) return fail("a state's capacity must be from 1 to 2^31");
  apollo_state* state = *made = calloc(1, sizeof *state + model->description->kept_count * sizeof *state->kept);
  if (!state) return fail("there is not enough memory");
  state->model = model, state->capacity = capacity;
  return pthread_mutex_init(&state->lock, 0), 0;
}

static void release_all(apollo_tensor* tensors, int count) {
  while (count) apollo_release(tensors + --count);
}

void apollo_free_state(apollo_state* state) {
  if (!state) return;
  release_all(state->kept, state->model->description->kept_count);
  pthread_mutex_destroy(&state->lock), free(state);
}

static int fill_with_zeros(apollo_state* state, const apollo_tensor* inputs) {
  const Description* described = state->model->description;
  int axes = 1;
  for (int n = 0; n < described->kept_count; ++n) axes += described->kept[n].rank;
  int64_t lengths[axes], *shape = lengths;
  described->first_shapes(inputs, state->capacity, lengths);
  apollo_tensor *next = state->kept, *end = next + described->kept_count;
  for (const Kept* each = described->kept; next < end; shape += each++->rank) {
    double size = 1;
    for (int axis = 0; axis < each->rank; ++axis) size *= shape[axis];
    int bits = atoi(each->dtype + strcspn(each->dtype, "123456789"));
    void* zeros = size > MOST_ELEMENTS ? 0 : calloc(size + 8, bits ? bits / 8 : 1);
    if (!zeros) return fail("there is not enough memory for a state of this capacity");
    Any tensor;
    TRY(wrap(zeros, 1, each->dtype, each->rank, shape, &tensor) || collect(tensor, &next, end));
  }
  return 0;
}

int apollo_step(apollo_state* state, const apollo_tensor* inputs, int input_count, apollo_tensor* outputs,
                int output_count) {
  TRY(check_call(state ? state->model : 0, inputs, input_count, outputs, output_count));
  int count = state->model->description->kept_count;
  apollo_tensor given[input_count + count], got[output_count + count];
  pthread_mutex_lock(&state->lock);
  int is_new = !state->kept->owner, status = is_new ? fill_with_zeros(state, inputs) : 0;
  memcpy(given, inputs, input_count * sizeof *given), memcpy(given + input_count, state->kept, count * sizeof *given);
  if (!status) status = run(state->model, given, got);
  if (!status || is_new) release_all(state->kept, count);
  if (!status) memcpy(outputs, got, output_count * sizeof *got), memcpy(state->kept, got + output_count, count * sizeof *got);
  return pthread_mutex_unlock(&state->lock), status;
}

int64_t apollo_state_length(apollo_state* state) {
  if (!state) return 0;
  int64_t longest = 0;
  const Description* described = state->model->description;
  pthread_mutex_lock(&state->lock);
  for (const Kept* each = described->kept; state->kept->owner && each < described->kept + described->kept_count; ++each)
    if (each->counter >= 0 && state->kept[each->counter].shape[0] > longest) longest = state->kept[each->counter].shape[0];
  return pthread_mutex_unlock(&state->lock), longest;
}

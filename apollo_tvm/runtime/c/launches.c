/* Run a model that is only a list of kernels: place its tensors, launch each kernel, and hand over the results. */

/* Memory that no call or result holds, by the power of two that its size was rounded up to. */
typedef struct Block {
  struct Block* next;
  int power;
} Block;

enum { LINE = 64 };
static Block* spare[64];
static int spare_lock;

/* The memory starts a line after the block. */
static Block* take_block(uint64_t size) {
  int power = 64 - __builtin_clzll(size + LINE - 1 | LINE);
  if (take_lock(&spare_lock)) memset(spare, 0, sizeof spare);
  Block* block = spare[power];
  if (block) spare[power] = block->next;
  leave_lock(&spare_lock);
  if (!block && size <= 16 * MOST_ELEMENTS && (block = aligned_alloc(LINE, 1ull << power))) block->power = power;
  return block ? block : (lacks_memory(), NULL);
}

static void return_block(Block* block) {
  if (take_lock(&spare_lock)) memset(spare, 0, sizeof spare);
  block->next = spare[block->power], spare[block->power] = block, leave_lock(&spare_lock);
}

static void free_spare_blocks(void) {
  take_lock(&spare_lock);
  for (Block **first = spare, *block; first < spare + 64; ++first)
    for (; (block = *first); free(block)) *first = block->next;
  leave_lock(&spare_lock);
}

static void drop_result(DLManagedTensor* managed) { return_block(managed->manager_ctx), free(managed); }

/* Gives `tensor` memory of its own, which the result holds. */
static int place_on_host(DLTensor* tensor, int number, Any* result) {
  Block* block = take_block(bytes_of(tensor));
  DLManagedTensor* managed = block ? new_managed(tensor->dtype, tensor->ndim, tensor->shape) : 0;
  if (!managed) return block ? return_block(block) : (void)0, -1;
  tensor->data = managed->dl_tensor.data = (char*)block + LINE, managed->manager_ctx = block, managed->deleter = drop_result;
  return adopt(managed, result);
}

/* Fills in a tensor for each place, and makes the results. `scratch` holds the buffers. */
static int place_tensors(const LaunchList* list, Any weights, const apollo_tensor* inputs, int64_t* lengths,
                         DLTensor* tensors, Any* results, Any* scratch) {
  int (*give_memory)(DLTensor*, int, Any*) = working.gpu.context ? place_on_gpu : place_on_host;
  static _Alignas(LINE) char nothing[LINE]; /* a gather's idle lanes read element 0 */
  uint64_t starts[list->buffer_count + 1], total = 0, gap = working.gpu.context ? 2 * LINE : LINE;
  memset(starts, 0, sizeof starts);
  for (int n = 0; n < list->place_count; ++n) {
    Place place = list->places[n];
    DLTensor* tensor = tensors + n;
    *tensor = (DLTensor){0, {kDLCPU, 0}, place.rank, {place.code, place.bits, 1}, lengths + place.shape};
    uint64_t size = bytes_of(tensor);
    if (place.home == INPUT) tensor->data = size || working.gpu.context ? inputs[place.number].data : nothing;
    if (place.home == WEIGHT) tensor->data = (char*)view_of(items_of(weights)[place.number]).data + place.offset;
    if (place.home == BUFFER && size > starts[place.number]) starts[place.number] = size;
    if (place.home == RESULT) TRY(give_memory(tensor, place.number, results + place.number));
  }
  for (uint64_t n = 0, size; n < list->buffer_count; ++n) size = starts[n], starts[n] = total, total += (size + 2 * gap - 1) & -gap;
  DLTensor whole = {.ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = (int64_t*)&total};
  if (total) TRY(give_memory(&whole, -1, scratch));
  for (int n = 0; n < list->place_count; ++n)
    if (list->places[n].home == BUFFER) tensors[n].data = (char*)whole.data + starts[list->places[n].number];
  return 0;
}

/* While `explain` profiles a model, each kernel that this thread launches leaves its nanoseconds here. */
static __thread struct {
  int64_t *next, *end;
} laps;

static int launch(const Launch* step, DLTensor* tensors, const int64_t* lengths) {
  Any arguments[step->argument_count + 1], result = {0};
  for (int n = 0; n < step->argument_count; ++n) {
    int at = step->arguments[n];
    arguments[n] = at < 0 ? integer(lengths[~at]) : (Any){.type_index = kTVMFFIDLTensorPtr, .v_ptr = tensors + at};
  }
  int64_t start = step->kernel && laps.next < laps.end ? now() : 0;
  int status = (step->kernel ? (TVMFFISafeCallType)step->kernel : remember)(0, arguments, step->argument_count, &result);
  if (start) *laps.next++ = now() - start;
  return status;
}

static int run_launches(const LaunchList* list, Loaded* loaded, Any weights, const apollo_tensor* inputs, Any* result) {
  DLTensor* tensors = malloc(list->place_count * sizeof *tensors + (list->length_count + 1) * sizeof(int64_t));
  if (!tensors) return lacks_memory();
  int64_t* lengths = (int64_t*)(tensors + list->place_count);
  Any results[list->result_count + 1], scratch = {0};
  memset(results, 0, sizeof results), list->work_out(inputs, lengths);
  int status = place_tensors(list, weights, inputs, lengths, tensors, results, &scratch);
  if (working.gpu.context && !status) status = launch_on_gpu(list, loaded, tensors, lengths);
  for (int n = 0; n < list->launch_count && !working.gpu.context && !status; ++n) status = launch(list->launches + n, tensors, lengths);
  for (int n = 0; n < list->result_count; ++n) {
    Place place = list->places[list->results[n]];
    if (place.home == INPUT) results[n] = held(object(inputs[place.number].owner)); /* a tensor of the state */
  }
  if (!status && list->is_tuple) status = make_array(results, list->result_count, result);
  else if (!status) *result = held(*results);
  for (int n = 0; n < list->result_count; ++n) drop(results[n]);
  return drop(scratch), free(tensors), status;
}

/* Check the inputs of a call, choose the variant that fits them, and run it. */

/* A virtual machine, or else a list of launches. It serves one call at a time, so there may be several. */
typedef struct Machine {
  struct Machine* next;
  Any module, main, release;
  const LaunchList* launches;
  Loaded loaded; /* on a GPU */
} Machine;

/* A variant that is open. */
typedef struct {
  const Variant* variant;
  Any source; /* what its caller's `start_machine` makes a machine from */
  Any weights;
  Machine* idle;
} Runner;

/* A file of an export, in memory. */
typedef struct {
  int descriptor;
  char* bytes;
  size_t size;
} Copy;

struct apollo_model {
  const Description* description;
  void* library; /* that has the description */
  Copy weights;
  Gpu gpu;
  int threads, lock, runner_count;
  Runner runners[];
};

static int start_machine(const apollo_model* model, const Runner* runner, Any* module);

static apollo_model* new_model(const Description* description, int threads) {
  apollo_model* model = calloc(1, sizeof *model + description->variant_count * sizeof(Runner));
  if (model) *model = (apollo_model){description, .threads = threads ? threads : apollo_default_threads()};
  return model;
}

static void stop(Machine* machine) {
  unload(&machine->loaded), drop(machine->main), drop(machine->release), drop(machine->module), free(machine);
}

static void let_go(Copy copy) {
  if (copy.bytes) munmap(copy.bytes, copy.size), close(copy.descriptor);
}

/* After a trap a GPU's model is kept, since TVM would abort the process on failing to free its memory. */
void apollo_close(apollo_model* model) {
  if (!model) return;
  Gpu gpu = model->gpu;
  if (gpu.context) {
    DRIVER(cuCtxPushCurrent_v2, gpu.context);
    if (DRIVER(cuCtxSynchronize)) return (void)DRIVER(cuCtxPopCurrent_v2, &gpu.context);
  }
  enter();
  for (Runner* runner = model->runners; runner < model->runners + model->runner_count; ++runner) {
    for (Machine* machine; (machine = runner->idle); stop(machine)) runner->idle = machine->next;
    drop(runner->source), drop(runner->weights);
  }
  let_go(model->weights), dlclose(model->library), free(model);
  call_global("vm.builtin.memory_manager.clear", 0, 0, 0), free_spare_blocks(), malloc_trim(0); /* all keep what they get back */
  if (gpu.context) free_spare_pieces(), DRIVER(cuCtxPopCurrent_v2, &gpu.context);
  leave();
}

const apollo_port* apollo_input(const apollo_model* model, int n) {
  return model && n >= 0 && n < model->description->input_count ? model->description->inputs + n : 0;
}

const apollo_port* apollo_output(const apollo_model* model, int n) {
  return model && n >= 0 && n < model->description->output_count ? model->description->outputs + n : 0;
}

static Machine* take_machine(apollo_model* model, Runner* runner) {
  take_lock(&model->lock);
  Machine* machine = runner->idle;
  if (machine) runner->idle = machine->next;
  leave_lock(&model->lock);
  if (machine) return machine;
  if (!(machine = calloc(1, sizeof *machine))) return lacks_memory(), NULL;
  Any list = {0};
  int status = start_machine(model, runner, &machine->module);
  if (!runner->variant->bytecode_bytes) status = status || call_method(machine->module, "apollo_launches", &list, 0, 0);
  else status = status || method(machine->module, "main", &machine->main) || method(machine->module, "apollo_release", &machine->release);
  machine->launches = list.v_ptr;
  if (machine->launches && model->gpu.context) status = load_kernels(machine->launches, &machine->loaded);
  return status ? stop(machine), NULL : machine;
}

static void return_machine(apollo_model* model, Runner* runner, Machine* machine) {
  take_lock(&model->lock), machine->next = runner->idle, runner->idle = machine, leave_lock(&model->lock);
}

static int check_tensor(const apollo_port* port, const apollo_tensor* given) {
  if (!given->dtype || strcmp(given->dtype, port->dtype))
    return fail("input '%s': expected dtype %s, got %s", port->name, port->dtype, given->dtype ? given->dtype : "none");
  if (given->rank != port->rank || (given->rank && !given->shape))
    return fail("input '%s': expected a shape of rank %d, got rank %d", port->name, port->rank, given->rank);
  double size = 1;
  for (int axis = 0; axis < given->rank; size *= given->shape[axis++])
    if (given->shape[axis] < 0 || given->shape[axis] > MOST_ELEMENTS)
      return fail("input '%s': axis %d has length %lld", port->name, axis, (long long)given->shape[axis]);
  if (size > MOST_ELEMENTS) return fail("input '%s' has more than 2^48 elements", port->name);
  return size && !given->data ? fail("input '%s' has no data", port->name) : 0;
}

/* A `Wording`, for the generated checks. */
static const char* worded(const char* text, int64_t first, int64_t second, const Length* sizes) {
  FILE* out = fmemopen(reason, sizeof reason - 1, "w");
  for (; out && *text; ++text)
    if (*text == FIRST_NUMBER || *text == SECOND_NUMBER) fprintf(out, "%ld", *text == FIRST_NUMBER ? first : second);
    else if (*text != ALL_SIZES) fputc(*text, out);
    else for (const Length* each = sizes; each->name; ++each) fprintf(out, "%s%s is %ld", each > sizes ? ", " : "", each->name, each->value);
  return out ? fclose(out), reason : text;
}

static int check_lengths(const Variant* variant, const apollo_tensor* tensors) {
  const char* broken = variant->check(tensors, worded);
  return broken ? fail("%s", broken) : 0;
}

/* A tensor that has an `owner` is passed on as that. */
static int run_bytecode(Machine* machine, const Runner* runner, const apollo_tensor* tensors, int given, Any* results) {
  Any arguments[given + 1];
  int count = 0, status = 0;
  if (runner->variant->weight_count) arguments[count++] = held(runner->weights);
  for (const apollo_tensor* x = tensors; x < tensors + given && !status; ++x)
    if (x->owner) arguments[count++] = held(object(x->owner));
    else count += !(status = make_tensor(elements(x->shape, 0, x->rank) ? x->data : 0, x->dtype, x->rank, x->shape, arguments + count));
  if (!status) status = call(machine->main, results, arguments, count);
  call(machine->release, 0, 0, 0);
  while (count) drop(arguments[--count]);
  return status;
}

/* The state's tensors follow the checked inputs. For a GPU, those that lie on the host are uploaded. */
static int run(apollo_model* model, const apollo_tensor* tensors, Any* results) {
  Runner* runner = model->runners;
  while (runner->variant->fits && !runner->variant->fits(tensors)) ++runner;
  TRY(check_lengths(runner->variant, tensors));
  Machine* machine = take_machine(model, runner);
  if (!machine) return -1;
  apollo_use_threads(model->threads);
  int inputs = model->description->input_count, count = inputs + model->description->kept_count, status = 0;
  int on_gpu = model->gpu.context ? count : 0;
  apollo_tensor placed[on_gpu + 1];
  Any copies[on_gpu + 1];
  memset(copies, 0, sizeof copies);
  for (int n = 0; n < on_gpu && !status; ++n)
    if (is_on_gpu(tensors + n)) placed[n] = tensors[n];
    else if (!(status = upload(tensors + n, n < inputs, copies + n))) placed[n] = view_of(copies[n]);
  if (on_gpu) tensors = placed;
  if (!status) status = machine->launches ? run_launches(machine->launches, &machine->loaded, runner->weights, tensors, results)
                                          : run_bytecode(machine, runner, tensors, count, results);
  while (on_gpu) drop(copies[--on_gpu]);
  return return_machine(model, runner, machine), status;
}

/* apollo.h, on the C interface of TVM's runtime. It does what runtime/model.py does for Python. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>
#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#include "description.h"

#define TRY(call) do { if (call) return -1; } while (0)
#define ARGUMENTS(...) (Any[]){__VA_ARGS__}, sizeof (Any[]){__VA_ARGS__} / sizeof(Any)
#define MOST_ELEMENTS (1ll << 48)
enum { POOLED_ALLOCATOR = 2 };

typedef TVMFFIAny Any;
int apollo_pool1_launch(void* task, void* closure, int tasks);
void apollo_pool1_use(int threads);

/* A virtual machine serves one call at a time. */
typedef struct Machine {
  struct Machine* next;
  Any machine, main, release;
} Machine;

/* A variant that is open. */
typedef struct {
  const Variant* variant;
  Any code, weights;
  Machine* idle;
} Runner;

struct apollo_model {
  void* described;
  const Description* description;
  char* memory;
  int threads, runner_count;
  Runner* runners;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread char reason[1024];

const char* apollo_error(void) { return reason; }

static int fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(reason, sizeof reason, format, values);
  va_end(values);
  return -1;
}

/* Values of TVM's. */

static Any integer(int64_t value) { return (Any){.type_index = kTVMFFIInt, .v_int64 = value}; }
static Any text(const char* value) { return (Any){.type_index = kTVMFFIRawStr, .v_c_str = value}; }
static Any object(void* handle) { return (Any){.type_index = ((TVMFFIObject*)handle)->type_index, .v_obj = handle}; }
static void* cell(Any value) { return value.v_obj + 1; }

static void drop(Any value) {
  if (value.type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(value.v_obj);
}

static int checked(int status) {
  if (!status) return 0;
  TVMFFIObjectHandle error = 0;
  TVMFFIErrorMoveFromRaised(&error);
  if (!error) return fail("TVM failed, and gave no reason");
  TVMFFIByteArray message = ((TVMFFIErrorCell*)cell(object(error)))->message;
  fail("%.*s", (int)message.size, message.data);
  if (strstr(reason, "bad_alloc")) fail("there is not enough memory for the model's results at these sizes");
  return TVMFFIObjectDecRef(error), -1;
}

/* Without `result` it is dropped. */
static int call(Any function, Any* result, Any* arguments, int count) {
  Any got = {0};
  TRY(checked(TVMFFIFunctionCall(function.v_obj, arguments, count, &got)));
  if (result) *result = got;
  else drop(got);
  return 0;
}

static int call_global(const char* name, Any* result, Any* arguments, int count) {
  TVMFFIObjectHandle function = 0;
  TRY(checked(TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function)));
  if (!function) return fail("TVM's runtime has no %s", name);
  int status = call(object(function), result, arguments, count);
  return TVMFFIObjectDecRef(function), status;
}

static int method(Any module, const char* name, Any* function) {
  return call_global("ffi.ModuleGetFunction", function, ARGUMENTS(module, text(name), integer(0)));
}

static int call_method(Any module, const char* name, Any* result, Any* arguments, int count) {
  Any function;
  TRY(method(module, name, &function));
  int status = call(function, result, arguments, count);
  return drop(function), status;
}

static void free_managed(DLManagedTensor* managed) { free(managed->manager_ctx), free(managed); }

/* Over `data`, which is freed with it if it is `owned`. */
static int wrap(void* data, int owned, const char* dtype, int rank, const int64_t* shape, Any* tensor) {
  DLDataType type;
  TRY(checked(TVMFFIDataTypeFromString(&(TVMFFIByteArray){dtype, strlen(dtype)}, &type)));
  DLManagedTensor* managed = malloc(sizeof *managed + 2 * rank * sizeof(int64_t));
  if (!managed) return fail("there is not enough memory");
  int64_t *lengths = (int64_t*)(managed + 1), *strides = lengths + rank;
  for (int64_t axis = rank - 1, stride = 1; axis >= 0; stride *= shape[axis--]) lengths[axis] = shape[axis], strides[axis] = stride;
  *managed = (DLManagedTensor){{data, {kDLCPU, 0}, rank, type, lengths, strides, 0}, owned ? data : 0, free_managed};
  TVMFFIObjectHandle handle;
  TRY(checked(TVMFFITensorFromDLPack(managed, 0, 0, &handle)));
  return *tensor = object(handle), 0;
}

/* The functions that bytecode expects of its host. */

static int raised(void) { return TVMFFIErrorSetRaisedFromCStr("RuntimeError", reason), -1; }

static int64_t* integers(int64_t count) { return aligned_alloc(64, (count + 8) / 8 * 64); }

static int shape_to_tensor(void* self, const Any* arguments, int32_t count, Any* result) {
  const TVMFFIShapeCell* shape = cell(arguments[0]);
  int64_t rank = shape->size, *lengths = integers(rank);
  if (!lengths) return fail("there is not enough memory"), raised();
  return wrap(memcpy(lengths, shape->data, rank * sizeof *lengths), 1, "int64", 1, &rank, result) ? raised() : 0;
}

static int is_set(const DLTensor* x, int64_t at) {
  uint64_t bits = 0, bytes = (x->dtype.bits + 7) / 8;
  memcpy(&bits, (char*)x->data + x->byte_offset + at * bytes, bytes);
  int has_signed_zero = x->dtype.code == kDLFloat || x->dtype.code == kDLBfloat;
  return (has_signed_zero ? bits << (65 - x->dtype.bits) : bits) != 0;
}

static int nonzero(void* self, const Any* arguments, int32_t count, Any* result) {
  const DLTensor* x = cell(arguments[0]);
  int64_t size = 1, shape[2] = {x->ndim ? x->ndim : 1, 0};
  for (int axis = 0; axis < x->ndim; ++axis) size *= x->shape[axis];
  for (int64_t at = 0; at < size; ++at) shape[1] += is_set(x, at);
  int64_t* places = integers(shape[0] * shape[1]);
  if (!places) return fail("there is not enough memory"), raised();
  for (int64_t at = 0, found = 0; at < size; ++at) {
    if (!is_set(x, at)) continue;
    int64_t rest = at;
    for (int axis = x->ndim - 1; axis > 0; rest /= x->shape[axis--]) places[axis * shape[1] + found] = rest % x->shape[axis];
    places[found++] = rest;
  }
  return wrap(places, 1, "int64", 2, shape, result) ? raised() : 0;
}

static void offer(const char* name, TVMFFISafeCallType body) {
  TVMFFIObjectHandle function;
  TVMFFIFunctionCreate(0, body, 0, &function);
  TVMFFIFunctionSetGlobal(&(TVMFFIByteArray){name, strlen(name)}, function, 1);
  TVMFFIObjectDecRef(function);
}

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void leave_lock(void) { pthread_mutex_unlock(&lock); }

static void prepare_process(void) {
  offer("relax.run.shape_to_tensor", shape_to_tensor), offer("relax.run.nonzero", nonzero);
  pthread_atfork(take_lock, leave_lock, leave_lock);
}

/* This machine. */

static void list_features(char* listed, size_t size) {
#ifdef __aarch64__
  static const char* const names[] = {[0] = "fp", [1] = "asimd", [8] = "atomics", [10] = "asimdhp", [12] = "asimdrdm",
    [20] = "asimddp", [22] = "sve", [23] = "asimdfhm", [33] = "sve2", [37] = "sve-bitperm", [45] = "i8mm", [46] = "bf16"};
  uint64_t bits = (uint32_t)getauxval(AT_HWCAP) | (uint64_t)getauxval(AT_HWCAP2) << 32;
  strcpy(listed, " ");
  for (int n = 0; n < sizeof names / sizeof *names; ++n)
    if (names[n] && bits >> n & 1) strcat(strcat(listed, names[n]), " ");
#else
  FILE* file = fopen("/proc/cpuinfo", "r");
  for (*listed = 0; file && fgets(listed, size, file) && strncmp(listed, "flags", 5);) {
  }
  char* to = listed;
  for (char* from = listed; *from; ++from)
    if (*from != '_') *to++ = *from == '\n' ? ' ' : *from;
  *to = 0;
  if (file) fclose(file);
#endif
}

static int choose_variant(const Description* described, const Variant** chosen) {
  char listed[16384], word[64];
  list_features(listed, sizeof listed);
  for (int n = 0; n < described->variant_count; ++n) {
    *chosen = described->variants + n;
    const char* feature = (*chosen)->features;
    for (int length; *feature; feature += length) {
      length = strcspn(feature, " ") + 1;
      snprintf(word, sizeof word, " %.*s", length, feature);
      if (!strstr(listed, word)) break;
    }
    if (!*feature) return 0;
  }
  return fail("this model was compiled for %s, and this CPU lacks%s", (*chosen)->cpu, word);
}

static int default_threads(void) {
  const char* setting = getenv("TVM_NUM_THREADS");
  if (setting && atoi(setting) > 0) return atoi(setting);
  cpu_set_t usable;
  long threads = sched_getaffinity(0, sizeof usable, &usable) ? 1 : CPU_COUNT(&usable), quota, period;
  FILE* file = fopen("/sys/fs/cgroup/cpu.max", "r");
  if (file && fscanf(file, "%ld %ld", &quota, &period) == 2 && quota / period < threads) threads = quota / period;
  if (file) fclose(file);
  return threads > 1 ? threads : 1;
}

/* Opening. */

static int map_weights(apollo_model* model, const char* path) {
  struct stat facts;
  size_t size = model->description->weights_bytes;
  int file = open(path, O_RDONLY | O_CLOEXEC), whole = file >= 0 && !fstat(file, &facts) && facts.st_size == size;
  char* memory = whole ? mmap(0, size, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
  if (file >= 0) close(file);
  if (memory == MAP_FAILED) return fail("%s is missing, cut short or of another model", path);
  return model->memory = memory, 0;
}

static int open_runner(Runner* runner, const char* folder, char* memory) {
  char path[PATH_MAX + 32];
  int count = 0, status = 0;
  Any weights[runner->variant->weight_count + 1];
  for (const Weight* w = runner->variant->weights; count < runner->variant->weight_count && !status; ++w)
    count += !(status = wrap(memory + w->offset, 0, w->dtype, w->rank, w->shape, weights + count));
  if (!status && count) status = call_global("ffi.Array", &runner->weights, weights, count);
  while (count) drop(weights[--count]);
  TRY(status);
  snprintf(path, sizeof path, "%s/%s", folder, runner->variant->library);
  TRY(call_global("ffi.ModuleLoadFromFile", &runner->code, ARGUMENTS(text(path))));
  void *code = dlopen(path, RTLD_NOW), **hook = dlsym(code, "__TVMBackendParallelLaunch");
  if (hook) *hook = apollo_pool1_launch;
  return dlclose(code), 0;
}

static int open_parts(apollo_model* model, const char* folder) {
  char path[PATH_MAX + 32];
  snprintf(path, sizeof path, "%s/model.so", folder);
  if (!(model->described = dlopen(path, RTLD_NOW))) return fail("cannot open the model: %s", dlerror());
  model->description = dlsym(model->described, "apollo_description");
  if (!model->description || model->description->version != APOLLO_EXPORT_VERSION)
    return fail("%s is not of the format that this library reads", path);
  const Variant* variant;
  TRY(choose_variant(model->description, &variant));
  snprintf(path, sizeof path, "%s/weights.bin", folder);
  TRY(map_weights(model, path));
  if (!(model->runners = calloc(model->description->variant_count, sizeof(Runner)))) return fail("there is not enough memory");
  do {
    Runner* runner = model->runners + model->runner_count++;
    runner->variant = variant;
    TRY(open_runner(runner, folder, model->memory));
  } while (variant++->fits);
  return 0;
}

int apollo_open(const char* folder, int threads, apollo_model** opened) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (!folder || !opened || threads < 0) return fail("apollo_open needs a folder, 0 or more threads, and a place for the model");
  pthread_once(&once, prepare_process);
  apollo_model* model = *opened = calloc(1, sizeof *model);
  if (!model) return fail("there is not enough memory");
  model->threads = threads ? threads : default_threads();
  if (!open_parts(model, folder)) return 0;
  return apollo_close(model), *opened = 0, -1;
}

static void stop(Machine* machine) { drop(machine->main), drop(machine->release), drop(machine->machine), free(machine); }

void apollo_close(apollo_model* model) {
  if (!model) return;
  for (Runner* runner = model->runners; runner < model->runners + model->runner_count; ++runner) {
    for (Machine* machine; (machine = runner->idle); stop(machine)) runner->idle = machine->next;
    drop(runner->code), drop(runner->weights);
  }
  free(model->runners);
  if (model->memory) munmap(model->memory, model->description->weights_bytes);
  if (model->described) dlclose(model->described);
  free(model);
  call_global("vm.builtin.memory_manager.clear", 0, 0, 0);
}

const apollo_port* apollo_input(const apollo_model* model, int n) {
  return model && n >= 0 && n < model->description->input_count ? model->description->inputs + n : 0;
}

const apollo_port* apollo_output(const apollo_model* model, int n) {
  return model && n >= 0 && n < model->description->output_count ? model->description->outputs + n : 0;
}

/* Running. */

static int start(apollo_model* model, Runner* runner, Machine* machine) {
  TVMFFIByteArray bytes = {model->memory + runner->variant->bytecode_offset, runner->variant->bytecode_bytes};
  Any executable, bytecode = {.type_index = kTVMFFIByteArrayPtr, .v_ptr = &bytes};
  TRY(call_global("ffi.Module.load_from_bytes.relax.VMExecutable", &executable, &bytecode, 1));
  int status = call_global("ffi.ModuleImportModule", 0, ARGUMENTS(executable, runner->code)) ||
               call_method(executable, "vm_load_executable", &machine->machine, 0, 0);
  drop(executable);
  TRY(status);
  TRY(call_method(machine->machine, "vm_initialization", 0, ARGUMENTS(integer(kDLCPU), integer(0), integer(POOLED_ALLOCATOR))));
  TRY(method(machine->machine, "main", &machine->main));
  return method(machine->machine, "apollo_release", &machine->release);
}

static Machine* take_machine(apollo_model* model, Runner* runner) {
  take_lock();
  Machine* machine = runner->idle;
  if (machine) runner->idle = machine->next;
  else if (!(machine = calloc(1, sizeof *machine))) fail("there is not enough memory");
  else if (start(model, runner, machine)) stop(machine), machine = 0;
  return leave_lock(), machine;
}

static int check_input(const apollo_port* port, const apollo_tensor* given) {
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

static const char* dtype_name(DLDataType type) {
  static const char* const names[][4] = {
    [kDLInt] = {"int8", "int16", "int32", "int64"}, [kDLUInt] = {"uint8", "uint16", "uint32", "uint64"},
    [kDLFloat] = {0, "float16", "float32", "float64"}, [kDLBfloat] = {0, "bfloat16"}, [kDLBool] = {"bool"}};
  return type.code <= kDLBool && type.bits >= 8 ? names[type.code][__builtin_ctz(type.bits / 8)] : 0;
}

/* Nested results are flattened. It takes over `value`. */
static int collect(Any value, apollo_tensor** next, apollo_tensor* end) {
  Any item = value, length = {0};
  int status = 0;
  if (value.type_index == kTVMFFIArray) {
    status = call_global("ffi.ArraySize", &length, &value, 1);
    for (int n = 0; n < length.v_int64 && !status; ++n)
      status = call_global("ffi.ArrayGetItem", &item, ARGUMENTS(value, integer(n))) || collect(item, next, end);
    return drop(value), status;
  }
  if (value.type_index == kTVMFFIShape) {
    status = checked(shape_to_tensor(0, &value, 1, &item)), drop(value);
    TRY(status);
  }
  if (item.type_index != kTVMFFITensor || *next == end) return drop(item), fail("a result of this model is not one tensor");
  DLTensor* x = cell(item);
  *(*next)++ = (apollo_tensor){(char*)x->data + x->byte_offset, dtype_name(x->dtype), x->ndim, x->shape, item.v_obj};
  return 0;
}

static int check_call(const apollo_model* model, const apollo_tensor* inputs, int input_count, apollo_tensor* outputs,
                      int output_count) {
  if (!model || (input_count && !inputs) || (output_count && !outputs))
    return fail("a call needs a model, inputs and a place for outputs");
  const Description* described = model->description;
  if (input_count != described->input_count || output_count != described->output_count)
    return fail("the model has %d inputs and %d outputs, not %d and %d", described->input_count, described->output_count,
                input_count, output_count);
  memset(outputs, 0, output_count * sizeof *outputs);
  for (int n = 0; n < input_count; ++n) TRY(check_input(described->inputs + n, inputs + n));
  return 0;
}

static int call_main(apollo_model* model, Runner* runner, const apollo_tensor* inputs, Machine* machine, Any* results) {
  static int64_t nothing[8]; /* a gather's idle lanes read element 0 */
  const Description* described = model->description;
  Any arguments[described->input_count + described->kept_count + 1];
  int first = runner->variant->weight_count > 0, count = first, status = 0;
  arguments[0] = runner->weights;
  for (const apollo_tensor* x = inputs; count - first < described->input_count && !status; ++x)
    count += !(status = wrap(x->data ? x->data : nothing, 0, x->dtype, x->rank, x->shape, arguments + count));
  for (int n = 0; n < described->kept_count; ++n) arguments[count + n] = object(inputs[described->input_count + n].owner);
  apollo_pool1_use(model->threads);
  if (!status) status = call(machine->main, results, arguments, count + described->kept_count);
  call(machine->release, 0, 0, 0);
  while (count > first) drop(arguments[--count]);
  return status;
}

/* The state's tensors follow the inputs, and the outputs. */
static int run(apollo_model* model, const apollo_tensor* inputs, apollo_tensor* outputs) {
  Runner* runner = model->runners;
  while (runner->variant->fits && !runner->variant->fits(inputs)) ++runner;
  const char* broken = runner->variant->check(inputs);
  if (broken) return fail("%s", broken);
  Machine* machine = take_machine(model, runner);
  if (!machine) return -1;
  Any results;
  apollo_tensor *next = outputs, *end = outputs + model->description->output_count + model->description->kept_count;
  int status = call_main(model, runner, inputs, machine, &results) || collect(results, &next, end);
  take_lock(), machine->next = runner->idle, runner->idle = machine, leave_lock();
  while (status && next > outputs) apollo_release(--next);
  return -status;
}

int apollo_run(apollo_model* model, const apollo_tensor* inputs, int input_count, apollo_tensor* outputs,
               int output_count) {
  TRY(check_call(model, inputs, input_count, outputs, output_count));
  return model->description->kept_count ? fail("this model keeps state: call apollo_step") : run(model, inputs, outputs);
}

void apollo_release(apollo_tensor* output) {
  if (output && output->owner) TVMFFIObjectDecRef(output->owner), *output = (apollo_tensor){0};
}

#include "state.h"

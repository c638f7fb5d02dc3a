/* C's way in: open an exported folder, and call it with the tensors of apollo.h. */
#include <link.h>

enum { POOLED_ALLOCATOR = 2 };

/* The functions that bytecode expects of its host. */

static int is_set(const DLTensor* x, int64_t at) {
  uint64_t bits = 0, bytes = (x->dtype.bits + 7) / 8;
  memcpy(&bits, (char*)x->data + x->byte_offset + at * bytes, bytes);
  int has_signed_zero = x->dtype.code == kDLFloat || x->dtype.code == kDLBfloat;
  return (has_signed_zero ? bits << (65 - x->dtype.bits) : bits) != 0;
}

static int nonzero(void* self, const Any* arguments, int32_t count, Any* result) {
  const DLTensor* x = cell(arguments[0]);
  int64_t size = elements(x->shape, 0, x->ndim), shape[2] = {x->ndim ? x->ndim : 1, 0};
  for (int64_t at = 0; at < size; ++at) shape[1] += is_set(x, at);
  TRY(make_tensor(0, "int64", 2, shape, result));
  int64_t* places = view_of(*result).data;
  for (int64_t at = 0, found = 0; at < size; ++at) {
    if (!is_set(x, at)) continue;
    int64_t rest = at;
    for (int axis = x->ndim - 1; axis > 0; rest /= x->shape[axis--]) places[axis * shape[1] + found] = rest % x->shape[axis];
    places[found++] = rest;
  }
  return 0;
}

/* Moves a library to private memory, if it is this one or TVM's beside it. Overwriting its file would wipe its pages. */
static int leave_file(struct dl_phdr_info* library, size_t size, void* own_path) {
  const char *path = library->dlpi_name, *name = strrchr(path, '/');
  int is_beside = name && !strncmp(path, own_path, name - path + 1) && !strchr((char*)own_path + (name - path + 1), '/');
  if (!is_beside || (strcmp(path, own_path) && strncmp(name, "/libtvm_", 8))) return 0;
  uintptr_t page = getpagesize();
  for (const Elf64_Phdr* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; ++part) {
    uintptr_t first = library->dlpi_addr + part->p_vaddr, start = first & -page, end = first + part->p_memsz;
    int rights = PROT_READ | (part->p_flags & PF_W ? PROT_WRITE : 0) | (part->p_flags & PF_X ? PROT_EXEC : 0);
    if (part->p_type == PT_GNU_RELRO) mprotect((void*)start, (end & -page) - start, PROT_READ);
    size_t length = ((end + page - 1) & -page) - start;
    char* copy = part->p_type == PT_LOAD ? mmap(0, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : MAP_FAILED;
    if (copy == MAP_FAILED) continue;
    memcpy(copy, (void*)start, end - start);
    if (mprotect(copy, length, rights) || mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED)
      munmap(copy, length);
  }
  return 0;
}

/* It takes the place of TVM's own, which would read the libraries' files whenever a call fails. */
const TVMFFIByteArray* TVMFFIBacktrace(const char* file, int line, const char* function, int crosses_boundary) {
  static const TVMFFIByteArray none = {"", 0};
  return &none;
}

static void prepare_caller(void) {
  offer("relax.run.shape_to_tensor", shape_to_tensor), offer("relax.run.nonzero", nonzero);
  Dl_info own;
  if (dladdr(leave_file, &own)) dl_iterate_phdr(leave_file, (void*)own.dli_fname);
}

/* Opening. */

static int damaged(const char* folder, const char* name) {
  return fail("%s/%s is missing, cut short, damaged or of another model", folder, name);
}

/* Format 1 has no checksums. */
static int read_part(const char* folder, const char* name, const uint64_t* checksum, Copy* copy) {
  char path[PATH_MAX + 32];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0 || size_of(file) <= 0) return file >= 0 && close(file), damaged(folder, name);
  int descriptor = apollo_sealed_copy(file);
  size_t size = size_of(descriptor);
  char* bytes = descriptor < 0 ? MAP_FAILED : mmap(0, size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, descriptor, 0);
  if (bytes == MAP_FAILED) return fail("cannot read %s: %m", path), close(file), close(descriptor), -1;
  close(file), *copy = (Copy){descriptor, bytes, size};
  return checksum && *checksum != apollo_checksum(bytes, size) ? damaged(folder, name) : 0;
}

/* A library ends with its table of sections. Returns how many bytes follow that, or -1 if it is cut short. */
static int64_t bytes_after_library(Copy copy) {
  const Elf64_Ehdr* header = (void*)copy.bytes;
  if (copy.size < sizeof *header || memcmp(header, ELFMAG, SELFMAG) || header->e_shoff > copy.size) return -1;
  return copy.size - header->e_shoff - header->e_shnum * header->e_shentsize;
}

/* The loader knows a library by its path, so the path spells out the copy's inode, which no other has. */
static const char* path_of(Copy copy, char path[static 192]) {
  struct stat facts;
  syscall(SYS_fstat, copy.descriptor, &facts);
  char* end = stpcpy(path, "/proc/self/fd/");
  for (uint64_t bits = facts.st_ino; bits; bits /= 2) end = stpcpy(end, bits % 2 ? "./" : "/");
  return sprintf(end, "%d", copy.descriptor), path;
}

/* From format 2 on, the checksum of model.so follows it. */
static int open_description(const char* folder, void** library, const Description** described) {
  Copy copy = {0};
  char path[192];
  TRY(read_part(folder, "model.so", 0, &copy));
  int64_t extra = bytes_after_library(copy);
  uint64_t checksum = apollo_checksum(copy.bytes, copy.size - (extra == 8 ? 8 : 0));
  int is_whole = !extra || (extra == 8 && !memcmp(&checksum, copy.bytes + copy.size - 8, 8));
  *library = is_whole ? dlopen(path_of(copy, path), RTLD_NOW) : 0;
  let_go(copy);
  if (!*library) return is_whole ? fail("cannot open %s/model.so: %s", folder, dlerror()) : damaged(folder, "model.so");
  *described = dlsym(*library, "apollo_description");
  int version = *described ? (*described)->version : 0;
  if (version == 1 + !!extra) return 0;
  dlclose(*library);
  return version > DESCRIPTION_VERSION ? fail("%s is of a later format than this library reads", folder) : damaged(folder, "model.so");
}

static int choose_variant(const Description* described, const Variant** chosen) {
  const char* feature = "";
  for (int n = 0; n < described->variant_count; ++n) {
    *chosen = described->variants + n;
    for (feature = (*chosen)->features; *feature && apollo_has_extension(feature, strcspn(feature, " ")) > 0;)
      feature += strcspn(feature, " ") + 1;
    if (!*feature) return 0;
  }
  return fail("this model was compiled for %s, and this CPU lacks %.*s", (*chosen)->cpu, (int)strcspn(feature, " "), feature);
}

static int open_runner(apollo_model* model, Runner* runner, const char* folder) {
  const Description* described = model->description;
  const Variant* variant = runner->variant;
  Any weights[variant->weight_count + 1];
  int count = 0, status = 0;
  for (const Weight* w = variant->weights; count < variant->weight_count && !status; ++w)
    count += !(status = make_tensor(model->weights.bytes + w->offset, w->dtype, w->rank, w->shape, weights + count));
  if (!status) status = make_array(weights, count, &runner->weights);
  while (count) drop(weights[--count]);
  Copy code = {0};
  char path[192];
  const uint64_t* checksum = described->version > 1 ? described->checksums + 1 + (variant - described->variants) : 0;
  status = status || read_part(folder, variant->library, checksum, &code) ||
           (bytes_after_library(code) && damaged(folder, variant->library)) ||
           call_global("ffi.Module.load_from_file.so", &runner->source, ARGUMENTS(text(path_of(code, path)), text("so")));
  if (!status) apollo_join_pool(path);
  return let_go(code), status;
}

static int open_folder(const char* folder, int threads, apollo_model** opened) {
  void* library;
  const Description* described;
  const Variant* variant;
  TRY(open_description(folder, &library, &described));
  apollo_model* model = *opened = new_model(described, threads);
  if (!model) return dlclose(library), lacks_memory();
  model->library = library;
  TRY(choose_variant(described, &variant));
  TRY(read_part(folder, "weights.bin", described->version > 1 ? described->checksums : 0, &model->weights));
  if (model->weights.size != described->weights_bytes) return damaged(folder, "weights.bin");
  do {
    model->runners[model->runner_count].variant = variant;
    TRY(open_runner(model, model->runners + model->runner_count++, folder));
  } while (variant++->fits);
  return 0;
}

int apollo_open(const char* folder, int threads, apollo_model** opened) {
  if (!folder || !opened || threads < 0)
    return reported(fail("apollo_open needs a folder, 0 or more threads, and a place for the model"));
  enter(), *opened = 0;
  int status = reported(open_folder(folder, threads, opened));
  if (status) apollo_close(*opened), *opened = 0;
  return leave(), status;
}

/* Running. */

/* A runner's source is its library of kernels. */
static int start_machine(const apollo_model* model, const Runner* runner, Any* module) {
  if (!runner->variant->bytecode_bytes) return *module = held(runner->source), 0;
  TVMFFIByteArray bytes = {model->weights.bytes + runner->variant->bytecode_offset, runner->variant->bytecode_bytes};
  Any executable, bytecode = {.type_index = kTVMFFIByteArrayPtr, .v_ptr = &bytes};
  TRY(call_global("ffi.Module.load_from_bytes.relax.VMExecutable", &executable, &bytecode, 1));
  int status = call_global("ffi.ModuleImportModule", 0, ARGUMENTS(executable, runner->source)) ||
               call_method(executable, "vm_load_executable", module, 0, 0) ||
               call_method(*module, "vm_initialization", 0, ARGUMENTS(integer(kDLCPU), integer(0), integer(POOLED_ALLOCATOR)));
  return drop(executable), status;
}

/* Nested results are flattened. */
static int collect(Any value, apollo_tensor** next, apollo_tensor* end) {
  if (value.type_index == kTVMFFIArray) {
    for (int n = 0; n < count_of(value); ++n) TRY(collect(items_of(value)[n], next, end));
    return 0;
  }
  if (*next == end || (value.type_index != kTVMFFITensor && value.type_index != kTVMFFIShape))
    return fail("a result of this model is not one tensor");
  Any tensor;
  if (value.type_index == kTVMFFIShape) TRY(shape_to_tensor(0, &value, 1, &tensor));
  else tensor = held(value);
  return *(*next)++ = view_of(tensor), 0;
}

static int serve(apollo_model* model, apollo_state* state, const apollo_tensor* inputs, int input_count,
                 apollo_tensor* outputs, int output_count) {
  if (!model || (input_count && !inputs) || (output_count && !outputs))
    return fail("a call needs a model, inputs and a place for outputs");
  const Description* described = model->description;
  if (input_count != described->input_count || output_count != described->output_count)
    return fail("the model has %d inputs and %d outputs, not %d and %d", described->input_count, described->output_count,
                input_count, output_count);
  if (described->kept_count && !state) return fail("this model keeps state: call apollo_step");
  apollo_tensor given[input_count + 1], *next = outputs;
  memset(outputs, 0, output_count * sizeof *outputs);
  for (int n = 0; n < input_count; given[n] = inputs[n], given[n++].owner = 0) TRY(check_tensor(described->inputs + n, inputs + n));
  Any results = {0};
  enter();
  int status = (state ? advance(state, given, &results) : run(model, given, &results)) || collect(results, &next, outputs + output_count);
  if (status) release_all(outputs, output_count);
  return drop(results), leave(), status;
}

int apollo_run(apollo_model* model, const apollo_tensor* inputs, int input_count, apollo_tensor* outputs,
               int output_count) {
  return reported(serve(model, 0, inputs, input_count, outputs, output_count));
}

int apollo_step(apollo_state* state, const apollo_tensor* inputs, int input_count, apollo_tensor* outputs,
                int output_count) {
  return reported(serve(state ? state->model : 0, state, inputs, input_count, outputs, output_count));
}

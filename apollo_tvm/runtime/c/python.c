/* Python's way in: TVM's functions, which take its arrays and give it the errors as they were raised. */

/* A runner's source is a function of Python's, which supplies what the bytecode expects of its host. */
static int start_machine(const apollo_model* model, const Runner* runner, Any* module) {
  return call(runner->source, module, 0, 0);
}

/* Takes the path of the description, the threads and a GPU's index or -1, and then a source and the weights for each variant. */
static int open_model(void* self, const Any* arguments, int32_t count, Any* result) {
  const char* path = arguments[0].type_index == kTVMFFIStr ? ((TVMFFIByteArray*)cell(arguments[0]))->data : arguments[0].v_c_str;
  void* library = dlopen(path, RTLD_NOW);
  if (!library) return fail("%s", dlerror());
  apollo_model* model = new_model(dlsym(library, "apollo_description"), arguments[1].v_int64);
  if (!model) return dlclose(library), lacks_memory();
  model->library = library;
  if (arguments[2].v_int64 >= 0 && open_gpu(arguments[2].v_int64, &model->gpu)) return apollo_close(model), -1;
  for (const Any* each = arguments + 3; each < arguments + count; each += 2, ++model->runner_count)
    model->runners[model->runner_count] = (Runner){model->description->variants + model->runner_count, held(each[0]), held(each[1])};
  return *result = integer((intptr_t)model), 0;
}

/* Starts the machine for any call, so that bytecode that cannot run is refused now. */
static int start_model(void* self, const Any* arguments, int32_t count, Any* result) {
  apollo_model* model = arguments[0].v_ptr;
  Runner* runner = model->runners + model->runner_count - 1;
  enter(), enter_gpu(model->gpu);
  Machine* machine = take_machine(model, runner);
  if (machine) return_machine(model, runner, machine);
  return leave_gpu(model->gpu), leave(), -!machine;
}

/* Takes a model, a state or 0, and the inputs. */
static int call_model(void* self, const Any* arguments, int32_t count, Any* result) {
  apollo_model* model = arguments[0].v_ptr;
  apollo_tensor inputs[count];
  for (int n = 0; n < count - 2; ++n) {
    const apollo_port* port = model->description->inputs + n;
    inputs[n] = view_of(arguments[n + 2]), inputs[n].dtype = port->dtype; /* which Python has compared */
    if (!elements(inputs[n].shape, 0, inputs[n].rank)) inputs[n].owner = 0; /* TVM would object to its strides */
    TRY(check_tensor(port, inputs + n));
  }
  enter();
  int status = arguments[1].v_ptr ? advance(arguments[1].v_ptr, inputs, result) : run(model, inputs, result);
  return leave(), status;
}

/* Takes a stream, a function that allocates or None, and whether the results go to the host, and then what `call_model` does. */
static int call_on_gpu(void* self, const Any* arguments, int32_t count, Any* result) {
  Gpu gpu = ((apollo_model*)arguments[3].v_ptr)->gpu;
  Any made = {0};
  enter_gpu(gpu), working.stream = arguments[0].v_ptr, working.allocate = arguments[1];
  int status = call_model(self, arguments + 3, count - 3, &made);
  if (!status && !arguments[2].v_int64) *result = held(made);
  else if (!status && (status = download(made, result))) drop(*result), *result = (Any){0};
  return drop(made), leave_gpu(gpu), status;
}

/* Takes a tensor, and a GPU's index or -1 for the host, and returns a copy there. Between calls, it waits for the whole GPU. */
static int move(void* self, const Any* arguments, int32_t count, Any* result) {
  apollo_tensor x = view_of(arguments[0]);
  int index = arguments[1].v_int64;
  Gpu gpu = {0};
  if (!working.gpu.context) TRY(open_gpu(index < 0 ? tensor_of(arguments[0])->device.device_id : index, &gpu));
  enter_gpu(gpu);
  int status = gpu.context ? CUDA(cuCtxSynchronize) : 0;
  if (!status) status = index < 0 ? download(arguments[0], result) : upload(&x, !gpu.context, result);
  if (!status) status = CUDA(cuStreamSynchronize, working.stream);
  if (status) drop(*result), *result = (Any){0};
  return leave_gpu(gpu), status;
}

/* Takes the address of the next laps, and how many there is room for. */
static int time_launches(void* self, const Any* arguments, int32_t count, Any* result) {
  return laps.next = arguments[0].v_ptr, laps.end = laps.next + arguments[1].v_int64, 0;
}

static void prepare_caller(void) {
  offer("apollo_tvm.open", open_model), offer("apollo_tvm.start", start_model), offer("apollo_tvm.call", call_model);
  offer("apollo_tvm.call_on_gpu", call_on_gpu), offer("apollo_tvm.move", move), offer("apollo_tvm.time_launches", time_launches);
}

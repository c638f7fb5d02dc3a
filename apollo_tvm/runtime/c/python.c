/* Python's way in: TVM's functions, which take its arrays and give it the errors as they were raised. */

/* A runner's source is a function of Python's, which supplies what the bytecode expects of its host. */
static int start_machine(const apollo_model* model, const Runner* runner, Any* module) {
  return call(runner->source, module, 0, 0);
}

/* Takes the path of the description and the threads, and then a source and the weights for each variant. */
static int open_model(void* self, const Any* arguments, int32_t count, Any* result) {
  const char* path = arguments[0].type_index == kTVMFFIStr ? ((TVMFFIByteArray*)cell(arguments[0]))->data : arguments[0].v_c_str;
  void* library = dlopen(path, RTLD_NOW);
  if (!library) return fail("%s", dlerror());
  apollo_model* model = new_model(dlsym(library, "apollo_description"), arguments[1].v_int64);
  if (!model) return dlclose(library), lacks_memory();
  model->library = library;
  for (const Any* each = arguments + 2; each < arguments + count; each += 2, ++model->runner_count)
    model->runners[model->runner_count] = (Runner){model->description->variants + model->runner_count, held(each[0]), held(each[1])};
  return *result = integer((intptr_t)model), 0;
}

/* Starts the machine for any call, so that bytecode that cannot run is refused now. */
static int start_model(void* self, const Any* arguments, int32_t count, Any* result) {
  apollo_model* model = arguments[0].v_ptr;
  Runner* runner = model->runners + model->runner_count - 1;
  enter();
  Machine* machine = take_machine(model, runner);
  if (machine) return_machine(model, runner, machine);
  return leave(), -!machine;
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

/* For a GPU's model, which Python launches. Takes the model, and the inputs' shapes. */
static int check_shapes(void* self, const Any* arguments, int32_t count, Any* result) {
  apollo_tensor inputs[count];
  for (int n = 0; n < count - 1; ++n) inputs[n].shape = ((TVMFFIShapeCell*)cell(arguments[n + 1]))->data;
  return check_lengths(((apollo_model*)arguments[0].v_ptr)->description->variants, inputs);
}

static void prepare_caller(void) {
  offer("apollo_tvm.open", open_model), offer("apollo_tvm.start", start_model);
  offer("apollo_tvm.call", call_model), offer("apollo_tvm.check", check_shapes);
}

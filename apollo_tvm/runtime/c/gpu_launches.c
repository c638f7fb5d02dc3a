/* Run a list of launches on a GPU. A long one is a CUDA graph, whose nodes follow each call's addresses and sizes.
 *
 * The graph is built node by node. Capturing it from a stream would make other threads' synchronizations fail.
 */

enum { LEAST_FOR_A_GRAPH = 4, MOST_DYNAMIC_SHARED_BYTES = 8 };

/* CUDA_KERNEL_NODE_PARAMS_v2 */
typedef struct {
  void* function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, *unused[3];
} NodeParameters;

/* What the driver has made of a list. For each launch, `values` has the grid and the arguments that its node holds. */
typedef struct {
  void **modules, **functions, **nodes, *graph, *executable;
  int64_t* values;
  int kernel_count, value_count;
} Loaded;

static void drop_graph(Loaded* loaded) {
  if (loaded->executable) DRIVER(cuGraphExecDestroy, loaded->executable);
  if (loaded->graph) DRIVER(cuGraphDestroy, loaded->graph);
  loaded->graph = loaded->executable = 0;
}

static void unload(Loaded* loaded) {
  drop_graph(loaded);
  for (int n = 0; n < loaded->kernel_count; ++n)
    if (loaded->modules[n]) DRIVER(cuModuleUnload, loaded->modules[n]);
  free(loaded->modules);
}

static int load_kernels(const LaunchList* list, Loaded* loaded) {
  for (int n = 0; n < list->launch_count; ++n) loaded->value_count += list->launches[n].argument_count;
  if (!(loaded->modules = calloc(2 * list->gpu_kernel_count + list->launch_count + loaded->value_count + 1, 8))) return lacks_memory();
  loaded->kernel_count = list->gpu_kernel_count, loaded->functions = loaded->modules + loaded->kernel_count;
  loaded->nodes = loaded->functions + loaded->kernel_count, loaded->values = (int64_t*)(loaded->nodes + list->launch_count);
  for (int n = 0; n < loaded->kernel_count; ++n) {
    const GpuKernel* kernel = list->gpu_kernels + n;
    TRY(CUDA(cuModuleLoadData, loaded->modules + n, kernel->fatbin));
    TRY(CUDA(cuModuleGetFunction, loaded->functions + n, loaded->modules[n], kernel->name));
    TRY(CUDA(cuFuncSetAttribute, loaded->functions[n], MOST_DYNAMIC_SHARED_BYTES, kernel->shared_bytes));
  }
  return 0;
}

/* Launches one kernel, or else adds or changes its node. */
static int issue(const LaunchList* list, Loaded* loaded, int n, int64_t* values, int in_graph) {
  const GpuKernel* kernel = list->launches[n].kernel;
  void *function = loaded->functions[kernel - list->gpu_kernels], *arguments[list->launches[n].argument_count], **node = loaded->nodes + n;
  for (int a = 1; a < list->launches[n].argument_count; ++a) arguments[a - 1] = values + a;
  NodeParameters launch = {function, {*values, 1, 1}, {kernel->threads, 1, 1}, kernel->shared_bytes, arguments};
  if (!in_graph)
    return CUDA(cuLaunchKernel, function, *launch.grid, 1, 1, *launch.block, 1, 1, launch.shared_bytes, working.stream, arguments, NULL);
  if (loaded->executable) return CUDA(cuGraphExecKernelNodeSetParams_v2, loaded->executable, *node, &launch);
  return CUDA(cuGraphAddKernelNode_v2, node, loaded->graph, n ? node - 1 : NULL, (size_t)!!n, &launch);
}

static int replay(const LaunchList* list, Loaded* loaded, int64_t* values) {
  if (!loaded->graph) TRY(CUDA(cuGraphCreate, &loaded->graph, 0));
  for (int n = 0, at = 0; n < list->launch_count; at += list->launches[n++].argument_count)
    if (!loaded->executable || memcmp(values + at, loaded->values + at, list->launches[n].argument_count * sizeof *values))
      TRY(issue(list, loaded, n, values + at, 1));
  if (!loaded->executable) TRY(CUDA(cuGraphInstantiateWithFlags, &loaded->executable, loaded->graph, 0ull));
  memcpy(loaded->values, values, loaded->value_count * sizeof *values);
  return CUDA(cuGraphLaunch, loaded->executable, working.stream);
}

/* A node cannot have an empty grid, and a graph cannot be launched while the caller captures one of its own. */
static int launch_on_gpu(const LaunchList* list, Loaded* loaded, const DLTensor* tensors, const int64_t* lengths) {
  int64_t *values = malloc((loaded->value_count + 1) * sizeof *values), *next = values;
  if (!values) return lacks_memory();
  int is_plain = list->launch_count < LEAST_FOR_A_GRAPH, status = 0;
  for (const Launch* step = list->launches; step < list->launches + list->launch_count; ++step) {
    is_plain |= lengths[~*step->arguments] <= 0;
    if (lengths[~*step->arguments] > INT_MAX) status = fail("a kernel would need more than 2^31 blocks for these sizes");
    for (const int* at = step->arguments; at < step->arguments + step->argument_count; ++at)
      *next++ = *at < 0 ? lengths[~*at] : (intptr_t)tensors[*at].data;
  }
  if (!status && !is_plain) status = CUDA(cuStreamIsCapturing, working.stream, &is_plain);
  if (!status && !is_plain && (status = replay(list, loaded, values))) drop_graph(loaded);
  for (int n = 0, at = 0; is_plain && !status && n < list->launch_count; at += list->launches[n++].argument_count)
    if (values[at] > 0) status = issue(list, loaded, n, values + at, 0);
  return free(values), status;
}

/* Gives `tensor` memory: the caller's, if it allocates, or else ours, which `holder` then holds.
 *
 * The caller is told the result's number, or -1 for the scratch, with its type and its lengths.
 */
static int place_on_gpu(DLTensor* tensor, int number, Any* holder) {
  if (!working.allocate.type_index) return gpu_tensor(tensor, 1, holder) ? -1 : (tensor->data = view_of(*holder).data, 0);
  Any arguments[tensor->ndim + 2], address;
  arguments[0] = integer(number), arguments[1] = text(dtype_name(tensor->dtype));
  for (int axis = 0; axis < tensor->ndim; ++axis) arguments[axis + 2] = integer(tensor->shape[axis]);
  TRY(call(working.allocate, &address, arguments, tensor->ndim + 2));
  return tensor->data = address.v_ptr, 0;
}

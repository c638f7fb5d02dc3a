/* A GPU's memory, through CUDA's driver alone. Freeing never fails, since after a trap every call of the driver does. */

typedef struct {
  void* context; /* the primary one, which PyTorch and TVM use too; NULL for the CPU */
  int index;
} Gpu;

/* Where the calling thread works now. */
static __thread struct {
  Gpu gpu;
  void* stream;
  Any allocate; /* the caller's, for a list of launches; or None */
} working;

enum { OUT_OF_MEMORY = 2, FIRST_LASTING_ERROR = 700, LAST_LASTING_ERROR = 719 };

static void* driver_function(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

/* The driver's status, and then the same as one of ours. No header is at hand, so arguments must have their exact types. */
#define DRIVER(name, ...) ({ static int (*known)(); (known = known ? known : driver_function(#name))(__VA_ARGS__); })
#define CUDA(name, ...) of_driver(DRIVER(name, __VA_ARGS__), #name)

static int of_driver(int status, const char* name) {
  if (!status || status == OUT_OF_MEMORY) return status ? lacks_memory() : 0;
  const char *cause = 0, *lasting = "; a kernel has failed, perhaps on a bad index, and this process can no longer use the GPU";
  char message[1024];
  DRIVER(cuGetErrorString, status, &cause);
  snprintf(message, sizeof message, "CUDA's %s failed: %s%s", name, cause ? cause : "unknown error",
           status >= FIRST_LASTING_ERROR && status <= LAST_LASTING_ERROR ? lasting : "");
  return TVMFFIErrorSetRaisedFromCStr("RuntimeError", message), -1;
}

static int open_gpu(int index, Gpu* gpu) {
  int device;
  return gpu->index = index, CUDA(cuDeviceGet, &device, index) || CUDA(cuDevicePrimaryCtxRetain, &gpu->context, device) ? -1 : 0;
}

static void enter_gpu(Gpu gpu) {
  if (gpu.context) working.gpu = gpu, DRIVER(cuCtxPushCurrent_v2, gpu.context);
}

static void leave_gpu(Gpu gpu) {
  if (gpu.context) DRIVER(cuCtxPopCurrent_v2, &gpu.context), memset(&working, 0, sizeof working);
}

/* Copies between the host and the GPU that is being worked on, either way, after the work that is under way. */
static int copy_bytes(void* to, const void* from, size_t size) {
  if (!working.gpu.context || !size) return memcpy(to, from, size), 0;
  return CUDA(cuMemcpyAsync, to, from, size, working.stream) || CUDA(cuStreamSynchronize, working.stream) ? -1 : 0;
}

/* Some of a GPU's memory. The next call may take it at once, since Python makes each wait for the stream of the last. */
typedef struct Piece {
  struct Piece* next;
  void *context, *memory;
  uint64_t size;
  int is_reused;
} Piece;

static Piece* spare_pieces;
static int pieces_lock;

static void free_piece(Piece* piece) {
  DRIVER(cuCtxPushCurrent_v2, piece->context), DRIVER(cuMemFree_v2, piece->memory);
  DRIVER(cuCtxPopCurrent_v2, &piece->context), free(piece);
}

static void free_spare_pieces(void) {
  take_lock(&pieces_lock);
  for (Piece* piece; (piece = spare_pieces); free_piece(piece)) spare_pieces = piece->next;
  leave_lock(&pieces_lock);
}

static void drop_piece(DLManagedTensor* managed) {
  Piece* piece = managed->manager_ctx;
  if (!piece->is_reused) free_piece(piece);
  else take_lock(&pieces_lock), piece->next = spare_pieces, spare_pieces = piece, leave_lock(&pieces_lock);
  free(managed);
}

/* What is reused is rounded up to a power of two, so that the spare pieces stay few whatever the sizes. */
static Piece* take_piece(uint64_t size, int is_reused) {
  size = size < 256 ? 256 : is_reused ? 2ull << (63 - __builtin_clzll(size - 1)) : size;
  take_lock(&pieces_lock);
  Piece **link = &spare_pieces, *piece;
  while ((piece = *link) && (piece->size != size || piece->context != working.gpu.context)) link = &piece->next;
  if (piece) *link = piece->next;
  leave_lock(&pieces_lock);
  if (piece) return piece->is_reused = is_reused, piece;
  void* memory;
  int status = DRIVER(cuMemAlloc_v2, &memory, size);
  if (status == OUT_OF_MEMORY) free_spare_pieces(), status = DRIVER(cuMemAlloc_v2, &memory, size);
  if (of_driver(status, "cuMemAlloc")) return 0;
  if (!(piece = malloc(sizeof *piece))) return DRIVER(cuMemFree_v2, memory), lacks_memory(), NULL;
  return *piece = (Piece){0, working.gpu.context, memory, size, is_reused}, piece;
}

static uint64_t bytes_of(const DLTensor* x) { return elements(x->shape, 0, x->ndim) * ((x->dtype.bits + 7) / 8); }

/* Makes a tensor like `model` on the GPU that is being worked on. */
static int gpu_tensor(const DLTensor* model, int is_reused, Any* tensor) {
  DLManagedTensor* managed = new_managed(model->dtype, model->ndim, model->shape);
  Piece* piece = managed ? take_piece(bytes_of(model), is_reused) : 0;
  if (!piece) return free(managed), -1;
  managed->dl_tensor.data = piece->memory, managed->dl_tensor.device = (DLDevice){kDLCUDA, working.gpu.index};
  return managed->manager_ctx = piece, managed->deleter = drop_piece, adopt(managed, tensor);
}

static int is_on_gpu(const apollo_tensor* x) { return x->owner && tensor_of(object(x->owner))->device.device_type == kDLCUDA; }

/* The driver has read memory of the host that is not pinned when it returns. Python waits for the rest. */
static int upload(const apollo_tensor* x, int is_reused, Any* copy) {
  DLTensor model = {.ndim = x->rank, .shape = (int64_t*)x->shape};
  TRY(TVMFFIDataTypeFromString(&(TVMFFIByteArray){x->dtype, strlen(x->dtype)}, &model.dtype));
  TRY(gpu_tensor(&model, is_reused, copy));
  return bytes_of(&model) ? CUDA(cuMemcpyAsync, view_of(*copy).data, x->data, bytes_of(&model), working.stream) : 0;
}

/* Copies the tensors among a call's results to the host. */
static int download(Any value, Any* copy) {
  if (value.type_index == kTVMFFITensor) {
    apollo_tensor x = view_of(value);
    TRY(make_tensor(0, x.dtype, x.rank, x.shape, copy));
    return copy_bytes(view_of(*copy).data, x.data, bytes_of(tensor_of(value)));
  }
  if (value.type_index != kTVMFFIArray) return *copy = held(value), 0;
  Any items[count_of(value) + 1];
  int status = 0;
  memset(items, 0, sizeof items);
  for (int n = 0; n < count_of(value) && !status; ++n) status = download(items_of(value)[n], items + n);
  status = status ? status : make_array(items, count_of(value), copy);
  for (int n = 0; n < count_of(value); ++n) drop(items[n]);
  return status;
}

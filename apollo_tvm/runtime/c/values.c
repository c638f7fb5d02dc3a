/* TVM's values and errors, through its C interface. A function that fails returns -1, with an error raised. */

#define TRY(call) do { if (call) return -1; } while (0)
#define ARGUMENTS(...) (Any[]){__VA_ARGS__}, sizeof (Any[]){__VA_ARGS__} / sizeof(Any)
#define MOST_ELEMENTS (1ll << 48)

typedef TVMFFIAny Any;

static __thread char reason[4096];

const char* apollo_error(void) { return reason; }

static int fail(const char* format, ...) {
  char message[sizeof reason];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  TVMFFIObjectHandle error; /* without a backtrace, which takes longer than most calls */
  TVMFFIByteArray kind = {"Refused", 7}, whole = {message, strlen(message)}, backtrace = {"", 0};
  if (!TVMFFIErrorCreate(&kind, &whole, &backtrace, &error)) TVMFFIErrorSetRaised(error), TVMFFIObjectDecRef(error);
  return -1;
}

static int lacks_memory(void) { return TVMFFIErrorSetRaisedFromCStr("RuntimeError", "bad_alloc"), -1; }

static Any integer(int64_t value) { return (Any){.type_index = kTVMFFIInt, .v_int64 = value}; }
static Any text(const char* value) { return (Any){.type_index = kTVMFFIRawStr, .v_c_str = value}; }
static Any object(void* handle) { return (Any){.type_index = ((TVMFFIObject*)handle)->type_index, .v_obj = handle}; }
static void* cell(Any value) { return value.v_obj + 1; }
static Any* items_of(Any array) { return ((TVMFFISeqCell*)cell(array))->data; }
static int count_of(Any array) { return ((TVMFFISeqCell*)cell(array))->size; }

static Any held(Any value) {
  if (value.type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectIncRef(value.v_obj);
  return value;
}

static void drop(Any value) {
  if (value.type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(value.v_obj);
}

/* Ends a function of apollo.h: the raised error, if there is one, becomes the text of `apollo_error`. */
static int reported(int status) {
  if (!status) return 0;
  TVMFFIObjectHandle error = 0;
  TVMFFIErrorMoveFromRaised(&error);
  if (!error) return strcpy(reason, "TVM failed, and gave no reason"), -1;
  TVMFFIByteArray message = ((TVMFFIErrorCell*)cell(object(error)))->message;
  snprintf(reason, sizeof reason, "%.*s", (int)message.size, message.data);
  if (strstr(reason, "bad_alloc")) strcpy(reason, "there is not enough memory for tensors of these sizes");
  return TVMFFIObjectDecRef(error), -1;
}

/* Without a place for the `result`, it is dropped. */
static int call(Any function, Any* result, Any* arguments, int count) {
  Any got = {0};
  TRY(TVMFFIFunctionCall(function.v_obj, arguments, count, &got));
  if (result) *result = got;
  else drop(got);
  return 0;
}

static int call_global(const char* name, Any* result, Any* arguments, int count) {
  TVMFFIObjectHandle function = 0;
  TRY(TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function));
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

/* Registers a global function, where bytecode and Python find it. */
static void offer(const char* name, TVMFFISafeCallType body) {
  TVMFFIObjectHandle function;
  TVMFFIFunctionCreate(0, body, 0, &function);
  TVMFFIFunctionSetGlobal(&(TVMFFIByteArray){name, strlen(name)}, function, 1);
  TVMFFIObjectDecRef(function);
}

static const char* dtype_name(DLDataType type) {
  static const char* const names[][4] = {
    [kDLInt] = {"int8", "int16", "int32", "int64"}, [kDLUInt] = {"uint8", "uint16", "uint32", "uint64"},
    [kDLFloat] = {0, "float16", "float32", "float64"}, [kDLBfloat] = {0, "bfloat16"}, [kDLBool] = {"bool"}};
  return type.code <= kDLBool && type.bits >= 8 ? names[type.code][__builtin_ctz(type.bits / 8)] : 0;
}

static int make_array(Any* items, int count, Any* array) { return call_global("ffi.Array", array, items, count); }

static DLTensor* tensor_of(Any value) { return value.type_index == kTVMFFIDLTensorPtr ? value.v_ptr : cell(value); }

/* A view of one of TVM's tensors, which takes no reference. */
static apollo_tensor view_of(Any tensor) {
  DLTensor* x = tensor_of(tensor);
  return (apollo_tensor){(char*)x->data + x->byte_offset, dtype_name(x->dtype), x->ndim, x->shape, tensor.v_obj};
}

static int64_t elements(const int64_t* shape, int from, int to) {
  uint64_t count = 1;
  while (from < to) count *= shape[from++];
  return count;
}

static int element_bytes(Any tensor) { return (tensor_of(tensor)->dtype.bits + 7) / 8; }

static void free_managed(DLManagedTensor* managed) { free(managed->manager_ctx), free(managed); }

/* A dense tensor that has no data yet. */
static DLManagedTensor* new_managed(DLDataType type, int rank, const int64_t* shape) {
  DLManagedTensor* managed = malloc(sizeof *managed + 2 * rank * sizeof(int64_t));
  if (!managed) return lacks_memory(), NULL;
  int64_t *lengths = (int64_t*)(managed + 1), *strides = lengths + rank;
  for (int axis = 0; axis < rank; ++axis) lengths[axis] = shape[axis], strides[axis] = elements(shape, axis + 1, rank);
  return *managed = (DLManagedTensor){{0, {kDLCPU, 0}, rank, type, lengths, strides, 0}, 0, free_managed}, managed;
}

static int adopt(DLManagedTensor* managed, Any* tensor) {
  TVMFFIObjectHandle handle;
  if (TVMFFITensorFromDLPack(managed, 0, 0, &handle)) return managed->deleter(managed), -1;
  return *tensor = object(handle), 0;
}

/* Makes a tensor over `data`, which stays the caller's. Without data, the tensor has zeros of its own. */
static int make_tensor(void* data, const char* dtype, int rank, const int64_t* shape, Any* tensor) {
  DLDataType type;
  TRY(TVMFFIDataTypeFromString(&(TVMFFIByteArray){dtype, strlen(dtype)}, &type));
  double size = (type.bits + 7) / 8;
  for (int axis = 0; axis < rank; ++axis) size *= shape[axis];
  /* The system provides a page only when it is first written. A gather's idle lanes read element 0. */
  char* zeros = data || size > MOST_ELEMENTS ? 0 : calloc(size + 128, 1);
  DLManagedTensor* managed = data || zeros ? new_managed(type, rank, shape) : 0;
  if (!managed) return free(zeros), lacks_memory();
  managed->dl_tensor.data = data ? data : zeros + -(uintptr_t)zeros % 64, managed->manager_ctx = zeros;
  return adopt(managed, tensor);
}

static int shape_to_tensor(void* self, const Any* arguments, int32_t count, Any* result) {
  const TVMFFIShapeCell* shape = cell(arguments[0]);
  TRY(make_tensor(0, "int64", 1, &(int64_t){shape->size}, result));
  return memcpy(view_of(*result).data, shape->data, shape->size * sizeof(int64_t)), 0;
}

void apollo_release(apollo_tensor* output) {
  if (output && output->owner) TVMFFIObjectDecRef(output->owner), *output = (apollo_tensor){0};
}

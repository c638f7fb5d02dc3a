/* Take and return NumPy's arrays directly. Through DLPack each costs a microsecond, which a small model feels.
 *
 * No header of Python's or NumPy's is at hand, so this declares the few parts of their stable ABIs that it uses.
 */

typedef void* Object;
Object PyTuple_New(ssize_t), PyTuple_GetItem(Object, ssize_t), PyObject_Type(Object),
    PyCapsule_New(void*, const char*, void (*)(Object)), PyCFunction_NewEx(void*, Object, Object), PyLong_FromLong(long);
void *PyCapsule_GetPointer(Object, const char*), *PyLong_AsVoidPtr(Object), *PyEval_SaveThread(void),
    PyEval_RestoreThread(void*), Py_DecRef(Object), PyTuple_SetItem(Object, ssize_t, Object);

/* What follows the header of an `ndarray`. */
typedef struct {
  void* data;
  int rank;
  int64_t *shape, *strides;
  Object base, dtype;
  int flags;
} Array;

enum { ARRAY_TYPE = 2, DTYPE_FROM_NUMBER = 45, NEW_ARRAY = 94, EQUAL_DTYPES = 182, SET_BASE = 282 }; /* places in NumPy's table */
enum { DENSE = 0x1 | 0x100, WRITABLE = 0x400, FAST_CALL = 0x80 };
enum { NOT_PLAIN, LEFT_FOR_TVM };

static void** numpy;
static int header_bytes;
static __thread Any left_result;
static __thread int left_status;

/* NumPy's number for the type, or -1. */
static int type_number(DLDataType type) {
  static const int numbers[][4] = {[kDLInt] = {2, 4, 6, 8}, [kDLUInt] = {3, 5, 7, 9}, [kDLFloat] = {0, 24, 12, 13}, [kDLBool] = {1}};
  return type.code <= kDLBool ? numbers[type.code][__builtin_ctz(type.bits / 8)] - 1 : -1;
}

static void drop_tensor(Object capsule) { TVMFFIObjectDecRef(PyCapsule_GetPointer(capsule, 0)); }

static Object as_array(Any tensor) {
  DLTensor* x = tensor_of(tensor);
  Object dtype = ((Object(*)(int))numpy[DTYPE_FROM_NUMBER])(type_number(x->dtype));
  Object array = ((Object(*)(Object, Object, int, int64_t*, void*, void*, int, Object))numpy[NEW_ARRAY])(
      numpy[ARRAY_TYPE], dtype, x->ndim, x->shape, 0, x->data, DENSE | WRITABLE, 0);
  Object owner = array ? PyCapsule_New(tensor.v_obj, 0, drop_tensor) : 0;
  if (!owner) return Py_DecRef(array), NULL;
  return held(tensor), ((int (*)(Object, Object))numpy[SET_BASE])(array, owner), array;
}

static Object as_arrays(Any results) {
  if (results.type_index == kTVMFFITensor) return as_array(results);
  Object tuple = PyTuple_New(count_of(results)), array;
  for (int n = 0; tuple && n < count_of(results); ++n)
    if ((array = as_array(items_of(results)[n]))) PyTuple_SetItem(tuple, n, array);
    else Py_DecRef(tuple), tuple = 0;
  return tuple;
}

static int numpy_has_types(Any results) {
  if (results.type_index == kTVMFFITensor) return type_number(tensor_of(results)->dtype) >= 0;
  for (int n = 0; n < count_of(results); ++n)
    if (!numpy_has_types(items_of(results)[n])) return 0;
  return 1;
}

/* Takes a model whose variants are all launch lists, a state or 0, the inputs' dtypes, and the inputs.
 *
 * It returns NOT_PLAIN, and has run nothing, unless each is a dense array of its dtype. An error, or a result of
 * a type that NumPy lacks, is LEFT_FOR_TVM to hand over.
 */
static Object call_with_arrays(Object self, Object* arguments, ssize_t count) {
  apollo_model* model = PyLong_AsVoidPtr(arguments[0]);
  apollo_state* state = PyLong_AsVoidPtr(arguments[1]);
  apollo_tensor inputs[count];
  int64_t axes = 1;
  for (int n = 0; n < count - 3; ++n) axes += model->description->inputs[n].rank;
  int64_t lengths[axes], *shape = lengths; /* a copy, since another thread may reshape an array meanwhile */
  for (int n = 0; n < count - 3; ++n) {
    const apollo_port* port = model->description->inputs + n;
    Object type = PyObject_Type(arguments[n + 3]);
    Array* x = (Array*)((char*)arguments[n + 3] + header_bytes);
    Py_DecRef(type);
    if (type != numpy[ARRAY_TYPE] || (x->flags & DENSE) != DENSE || x->rank != port->rank ||
        !((unsigned char (*)(Object, Object))numpy[EQUAL_DTYPES])(x->dtype, PyTuple_GetItem(arguments[2], n)))
      return PyLong_FromLong(NOT_PLAIN);
    inputs[n] = (apollo_tensor){x->data, port->dtype, x->rank, shape};
    for (int axis = 0; axis < x->rank; ++axis) *shape++ = x->shape[axis];
    if (check_tensor(port, inputs + n)) return left_status = -1, PyLong_FromLong(LEFT_FOR_TVM);
  }
  Any results = {0};
  void* thread = PyEval_SaveThread();
  enter();
  int status = state ? advance(state, inputs, &results) : run(model, inputs, &results);
  leave(), PyEval_RestoreThread(thread);
  if (status || !numpy_has_types(results)) return left_result = results, left_status = status, PyLong_FromLong(LEFT_FOR_TVM);
  Object arrays = as_arrays(results);
  return drop(results), arrays;
}

static int hand_over(void* self, const Any* arguments, int32_t count, Any* result) {
  return *result = left_result, left_result = (Any){0}, left_status;
}

/* Returns `call_with_arrays` as a function of Python's. */
Object apollo_array_call(Object numpys_table, int object_bytes) {
  static struct { const char* name; void* body; int flags; const char* text; } method = {"call", call_with_arrays, FAST_CALL};
  numpy = PyCapsule_GetPointer(numpys_table, 0), header_bytes = object_bytes;
  offer("apollo_tvm.hand_over", hand_over);
  return PyCFunction_NewEx(&method, 0, 0);
}

/* Keep what a call overwrites in a state's tensors, so that a call that fails can be taken back. */

typedef struct {
  char* place;
  size_t size;
} Note;

/* Each stretch of old bytes is followed by its note, so that they can be read from the end. */
typedef struct {
  char* bytes;
  size_t size, room;
} UndoLog;

static __thread UndoLog* current_log;

static int note(UndoLog* log, char* place, size_t size) {
  size_t end = log->size + size + sizeof(Note);
  if (end > log->room) {
    char* larger = realloc(log->bytes, 2 * end);
    if (!larger) return lacks_memory();
    log->bytes = larger, log->room = 2 * end;
  }
  TRY(copy_bytes(log->bytes + log->size, place, size));
  memcpy(log->bytes + end - sizeof(Note), &(Note){place, size}, sizeof(Note));
  return STORE(log->size, end), 0;
}

static void undo(UndoLog* log) {
  for (Note last; log->size; copy_bytes(last.place, log->bytes + log->size, last.size))
    memcpy(&last, log->bytes + log->size - sizeof last, sizeof last), log->size -= sizeof last + last.size;
}

static void forget(UndoLog* log) {
  log->size = 0;
  if (log->room > 1 << 20) free(log->bytes), *log = (UndoLog){0};
}

static int64_t integer_at(Any tensor, int64_t at) {
  const char* data = view_of(tensor).data;
  int size = element_bytes(tensor), is_signed = tensor_of(tensor)->dtype.code == kDLInt;
  uint64_t bits = 0;
  copy_bytes(&bits, data + at * size, size);
  return is_signed ? (int64_t)(bits << (64 - 8 * size)) >> (64 - 8 * size) : bits;
}

/* A model calls this before each update in place, with an axis, a number of rows, the tensor and the positions.
 *
 * The positions are where those rows start along the axis, or with an axis of -1 they are ScatterND's indices.
 * One that lies outside is left to the kernel to refuse.
 */
static int remember(void* self, const Any* arguments, int32_t count, Any* result) {
  apollo_tensor base = view_of(arguments[2]), where = view_of(arguments[3]);
  int axis = arguments[0].v_int64, depth = axis < 0 ? where.shape[where.rank - 1] : axis + 1;
  int64_t row = elements(base.shape, depth, base.rank) * element_bytes(arguments[2]), rows = arguments[1].v_int64;
  int64_t runs = axis < 0 ? elements(where.shape, 0, where.rank - 1) : elements(base.shape, 0, axis);
  for (int64_t n = 0; current_log && row && rows > 0 && n < runs; ++n) {
    int64_t first = axis < 0 ? 0 : n, is_inside = 1;
    for (int a = axis < 0 ? 0 : axis; a < depth && is_inside; ++a) {
      int64_t at = integer_at(arguments[3], axis < 0 ? n * depth + a : n / elements(base.shape, where.rank, axis));
      at += at < 0 && axis < 0 ? base.shape[a] : 0;
      is_inside = at >= 0 && at <= base.shape[a] - rows, first = first * base.shape[a] + (is_inside ? at : 0);
    }
    if (is_inside) TRY(note(current_log, (char*)base.data + first * row, rows * row));
  }
  return 0;
}

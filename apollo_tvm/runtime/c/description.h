/* What the runtime knows of one model. description.py generates these tables and functions.
 *
 * Stored files hold them as machine code, so fields are only ever added, at the end of `Description`.
 */
#include <stddef.h>

#include "apollo.h"

#define DESCRIPTION_VERSION 2

/* An open dimension, in a list that ends with a name of NULL. */
typedef struct {
  const char* name;
  int64_t value;
} Length;

/* Fills in a message, in which these characters stand for two numbers and for the list of sizes. */
enum { FIRST_NUMBER = 1, SECOND_NUMBER, ALL_SIZES };
typedef const char* (*Wording)(const char* text, int64_t first, int64_t second, const Length* sizes);

typedef struct {
  size_t offset; /* in weights.bin */
  const char* dtype;
  int rank;
  const int64_t* shape;
} Weight;

/* The code for one kind of CPU, and for the calls that it `fits`. */
typedef struct {
  const char *cpu, *library;
  const char* features; /* each followed by a space */
  size_t bytecode_offset, bytecode_bytes;
  int weight_count;
  const Weight* weights;
  int (*fits)(const apollo_tensor* inputs); /* NULL in each CPU's last, which takes any call */
  /* Why the lengths of inputs of the right ranks, and of the state after them, do not suit it, or NULL. */
  const char* (*check)(const apollo_tensor* inputs, Wording worded);
} Variant;

/* A tensor of the state. */
typedef struct {
  const char* dtype;
  int rank, counter; /* the tensor that counts its positions in use, or -1 */
} Kept;

/* More about one that is no counter. */
typedef struct {
  apollo_port port;
  int axis; /* along which it grows in place, or -1 */
} Named;

typedef struct {
  int version, input_count, output_count, variant_count, kept_count;
  size_t weights_bytes;
  const apollo_port *inputs, *outputs;
  const Variant* variants; /* the most demanding first */
  const Kept* kept;
  /* The lengths of all the tensors of a new state, one after the other. */
  void (*first_shapes)(const apollo_tensor* inputs, int64_t capacity, int64_t* lengths);

  /* From version 2 on. */
  const char* release;       /* that compiled the model; empty if it did not say */
  const uint64_t* checksums; /* of an export's weights.bin, and then of each variant's library */
  const Named* named;
  int named_count;
  int remembers; /* whether the bytecode tells undo.c what it overwrites */
} Description;

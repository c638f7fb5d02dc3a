/* What model.so tells libapollo.so. description.py writes the tables. */
#include <stddef.h>

#include "apollo.h"

#define APOLLO_EXPORT_VERSION 1

typedef struct {
  size_t offset; /* in weights.bin */
  const char* dtype;
  int rank;
  const int64_t* shape;
} Weight;

/* The code for one kind of CPU, and for the calls that it `fits`. */
typedef struct {
  const char *cpu, *library;
  const char* features; /* as /proc/cpuinfo has them, each followed by a space */
  size_t bytecode_offset, bytecode_bytes;
  int weight_count;
  const Weight* weights;
  int (*fits)(const apollo_tensor* inputs); /* NULL in each CPU's last, which takes any call */
  /* Why the lengths of inputs of the right ranks, and of the state after them, do not suit it, or NULL. */
  const char* (*check)(const apollo_tensor* inputs);
} Variant;

/* A tensor of the state. */
typedef struct {
  const char* dtype;
  int rank, counter; /* the tensor that counts its positions in use, or -1 */
} Kept;

typedef struct {
  int version, input_count, output_count, variant_count, kept_count;
  size_t weights_bytes;
  const apollo_port *inputs, *outputs;
  const Variant* variants; /* the most demanding first */
  const Kept* kept;
  /* The lengths of all the tensors of a new state, one after the other. */
  void (*first_shapes)(const apollo_tensor* inputs, int64_t capacity, int64_t* lengths);
} Description;

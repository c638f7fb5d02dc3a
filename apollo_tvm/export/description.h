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

/* The code for one kind of CPU. */
typedef struct {
  const char *cpu, *library;
  const char* features; /* as /proc/cpuinfo has them, each followed by a space */
  size_t bytecode_offset, bytecode_bytes;
  int weight_count;
  const Weight* weights;
} Variant;

typedef struct {
  int version, input_count, output_count, variant_count;
  size_t weights_bytes;
  const apollo_port *inputs, *outputs;
  const Variant* variants; /* the most demanding first */
  /* Why the lengths of inputs of the right ranks do not suit the model, or NULL. */
  const char* (*check)(const apollo_tensor* inputs);
} Description;

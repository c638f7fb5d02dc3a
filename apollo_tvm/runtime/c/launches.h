/* A model's launches and its memory plan. build/host_function.py generates these tables, and launches.c runs them.
 *
 * Stored files hold them as machine code, so they never change.
 */
#include "apollo.h"

typedef enum { INPUT, WEIGHT, BUFFER, RESULT } Home;

/* Where a tensor lies. Tensors that are never needed together share a buffer. */
typedef struct {
  Home home;
  int number, offset; /* the offset is in bytes, within a weight */
  int shape, rank;    /* its lengths are consecutive ones of the call's */
  uint8_t code, bits; /* of its type, as DLPack has them */
} Place;

typedef struct {
  const char *fatbin, *name;
  int threads, shared_bytes;
} GpuKernel;

/* An argument is a place's number, or the complement of a length's. Without a kernel, it is undo.c's `remember`.
 * On a GPU the kernel is a `GpuKernel`, and the first argument is the number of its blocks.
 */
typedef struct {
  const void* kernel;
  int argument_count;
  const int* arguments;
} Launch;

typedef struct {
  void (*work_out)(const apollo_tensor* inputs, int64_t* lengths);
  int length_count, buffer_count, place_count, launch_count, result_count, is_tuple;
  const Place* places;
  const Launch* launches;
  const int* results; /* their places */
  const GpuKernel* gpu_kernels;
  int gpu_kernel_count;
} LaunchList;

/* Run a model that `apollo-tvm compile --export` wrote. Link with -lapollo.
 *
 * A function that returns int gives 0, or else fails and leaves its reason for apollo_error().
 * Any number of threads may run one model at once.
 */
#ifndef APOLLO_H
#define APOLLO_H
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct apollo_model apollo_model;
typedef struct apollo_state apollo_state;

/* Dense and row-major. */
typedef struct {
  void* data;
  const char* dtype; /* as NumPy names it: "float32", "int64", "bool" */
  int rank;
  const int64_t* shape;
  void* owner; /* of a result; ignored in an input */
} apollo_tensor;

/* An input has -1 in its shape where that is open. A result has only its name. */
typedef struct {
  const char* name;
  const char* dtype;
  int rank;
  const int64_t* shape;
} apollo_port;

/* With 0 threads it takes TVM_NUM_THREADS, or else the cores that this process may use.
 * An open model does not depend on its folder. */
int apollo_open(const char* folder, int threads, apollo_model** model);
void apollo_close(apollo_model* model);

/* The nth, or NULL past the last. */
const apollo_port* apollo_input(const apollo_model* model, int n);
const apollo_port* apollo_output(const apollo_model* model, int n);

/* Fills in `outputs`. Each is the caller's, and stays valid until it is released. */
int apollo_run(apollo_model* model, const apollo_tensor* inputs, int input_count, apollo_tensor* outputs,
               int output_count);
void apollo_release(apollo_tensor* output);

/* One conversation with a model that was compiled with state. What grows may reach `capacity` positions.
 * Free it before the model is closed. */
int apollo_new_state(apollo_model* model, int64_t capacity, apollo_state** state);
void apollo_free_state(apollo_state* state);

/* As apollo_run. Calls of one state take turns, and one that fails leaves the state as it was. */
int apollo_step(apollo_state* state, const apollo_tensor* inputs, int input_count, apollo_tensor* outputs,
                int output_count);
int64_t apollo_state_length(apollo_state* state);

/* The nth tensor of the model's state, or NULL past the last. */
const apollo_port* apollo_state_port(const apollo_model* model, int n);

/* Fills in a copy of each tensor of the state, to be released as an output is.
 * One that no call has made yet, and that was not restored, has a dtype of NULL. */
int apollo_read_state(apollo_state* state, apollo_tensor* tensors, int count);

/* Goes on from copies of these tensors. One with a dtype of NULL starts as it would in a new state. */
int apollo_restore_state(apollo_state* state, const apollo_tensor* tensors, int count);

/* Of the calling thread's last failure. */
const char* apollo_error(void);

#ifdef __cplusplus
}
#endif
#endif

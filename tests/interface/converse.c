/* A conversation with the merged decoder of test_state.py, whose third call passes the capacity.
 * A state with more room then goes on from its tensors. */
#include <stdio.h>

#include "apollo.h"

int main(int count, char** words) {
  apollo_model* model;
  apollo_state* state;
  if (apollo_open(words[1], 0, &model) || apollo_new_state(model, 4, &state)) return puts(apollo_error());
  float heard[] = {10, 20}, rows[][2] = {{1, 2}, {3}, {8, 9}, {4}};
  for (int n = 0; n < 4; ++n) {
    char has_past = n > 0;
    apollo_tensor y, inputs[] = {{rows[n], "float32", 2, (int64_t[]){1, 2 - n % 2}},
                                 {heard, "float32", 2, (int64_t[]){1, 2}},
                                 {&has_past, "bool", 1, (int64_t[]){1}}};
    if (!n && apollo_run(model, inputs, 3, &y, 1)) puts(apollo_error());
    if (apollo_step(state, inputs, 3, &y, 1)) puts(apollo_error());
    else printf("%g after %d\n", *(float*)y.data, (int)apollo_state_length(state)), apollo_release(&y);
  }
  apollo_tensor kept[2], y;
  apollo_state* longer;
  if (apollo_read_state(state, kept, 2) || apollo_new_state(model, 9, &longer)) return puts(apollo_error());
  printf("%s has %d\n", apollo_state_port(model, 0)->name, (int)kept[0].shape[1]);
  apollo_tensor inputs[] = {{rows[2], "float32", 2, (int64_t[]){1, 2}},
                            {heard, "float32", 2, (int64_t[]){1, 2}},
                            {&(char){1}, "bool", 1, (int64_t[]){1}}};
  if (apollo_restore_state(longer, kept, 2) || apollo_step(longer, inputs, 3, &y, 1)) return puts(apollo_error());
  printf("%g after %d\n", *(float*)y.data, (int)apollo_state_length(longer));
  apollo_release(&y), apollo_release(kept), apollo_release(kept + 1), apollo_free_state(longer);
  apollo_free_state(state), apollo_close(model);
}

/* A conversation with the merged decoder of test_state.py, whose third call passes the capacity. */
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
  apollo_free_state(state), apollo_close(model);
}

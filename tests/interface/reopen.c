/* Answer with the model in "live", run a command, and answer with that model and with a new one. */
#include <stdio.h>
#include <stdlib.h>

#include "apollo.h"

static void answer(apollo_model* model) {
  static float x[8192] = {3};
  apollo_tensor input = {x, "float32", 1, (int64_t[]){8192}}, y;
  if (!model || apollo_run(model, &input, 1, &y, 1)) puts("refused");
  else printf("%g\n", *(float*)y.data), apollo_release(&y);
}

int main(int count, char** words) {
  apollo_model *first, *second;
  apollo_open("live", 2, &first), answer(first);
  if (system(words[1])) return 1;
  answer(first), apollo_open("live", 2, &second), answer(second);
}

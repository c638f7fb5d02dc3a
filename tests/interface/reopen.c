/* Answer with the model in "live", run a command, and answer with that model and with a new one. */
#include <stdio.h>
#include <stdlib.h>

#include "apollo.h"

static void answer(apollo_model* model) {
  apollo_tensor input = {(int64_t[]){3}, "int64", 1, (int64_t[]){1}}, y;
  if (!model || apollo_run(model, &input, 1, &y, 1)) puts("refused");
  else printf("%g\n", *(float*)y.data), apollo_release(&y);
}

int main(int count, char** words) {
  apollo_model *first, *second;
  apollo_open("live", 2, &first), answer(first);
  if (system(words[1])) return 1;
  apollo_tensor y, outside = {(int64_t[]){8192}, "int64", 1, (int64_t[]){1}};
  if (!apollo_run(first, &outside, 1, &y, 1)) return 2; /* a kernel raises this error, through TVM */
  answer(first), apollo_open("live", 2, &second), answer(second);
}

/* Run an exported model on raw files, and write its results as output0.bin, output1.bin, ...
 *
 *   apollo-tvm compile model.onnx --export exported
 *   cc run_model.c -Iexported -Lexported -lapollo -Wl,-rpath,exported -o run_model
 *   ./run_model exported ids.bin int64 1,128 mask.bin int64 1,128
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "apollo.h"

enum { MOST = 64 };

static size_t bytes_of(const apollo_tensor* tensor) {
  int bits = atoi(tensor->dtype + strcspn(tensor->dtype, "123456789"));
  size_t bytes = bits ? bits / 8 : 1;
  for (int axis = 0; axis < tensor->rank; ++axis) bytes *= tensor->shape[axis];
  return bytes;
}

static int stop(const char* why) { return fprintf(stderr, "error: %s\n", why), 1; }

int main(int count, char** words) {
  static apollo_tensor inputs[MOST], outputs[MOST];
  static int64_t shapes[MOST][MOST];
  if (count % 3 != 2 || count / 3 > MOST) return stop("give a folder, and for each input a file, a dtype and a shape");
  apollo_model* model;
  if (apollo_open(words[1], 0, &model)) return stop(apollo_error());

  for (int n = 0; n < count / 3; ++n) {
    apollo_tensor* input = &inputs[n];
    *input = (apollo_tensor){.dtype = words[3 * n + 3], .shape = shapes[n]};
    for (char* length = strtok(words[3 * n + 4], ","); length && input->rank < MOST; length = strtok(0, ","))
      shapes[n][input->rank++] = atoll(length);
    FILE* file = fopen(words[3 * n + 2], "rb");
    input->data = malloc(bytes_of(input) + 1);
    if (!file || !input->data || fread(input->data, 1, bytes_of(input), file) < bytes_of(input))
      return stop("cannot read an input of that shape");
    fclose(file);
  }

  int results = 0;
  while (results < MOST && apollo_output(model, results)) ++results;
  if (apollo_run(model, inputs, count / 3, outputs, results)) return stop(apollo_error());

  for (int n = 0; n < results; ++n) {
    char path[32];
    sprintf(path, "output%d.bin", n);
    FILE* file = fopen(path, "wb");
    if (!file || fwrite(outputs[n].data, 1, bytes_of(&outputs[n]), file) < bytes_of(&outputs[n]) || fclose(file))
      return stop("cannot write a result");
    printf("%s", outputs[n].dtype);
    for (int axis = 0; axis < outputs[n].rank; ++axis) printf(" %lld", (long long)outputs[n].shape[axis]);
    printf("\t%s\n", apollo_output(model, n)->name);
    apollo_release(&outputs[n]);
  }
  apollo_close(model);
  return 0;
}

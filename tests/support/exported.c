// Calls exported libraries as a user's program would. exported.py is the other end.
//
// It is compiled once for each library, with NAME as its prefix and HEADER as its header, and once
// for `main`, with EACH_NAME. The arguments are a name, a weights file and a number of threads.
//
// Standard input is a series of calls, each its inputs in order: a tensor, the length of its data,
// and the data. For `open` and for each call, it writes a status, and then a message or the
// outputs. Each call runs on two threads at once, and every tensor is an allocation of its exact
// size.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)

#ifdef EACH_NAME
int main(int argc, char **argv) {
#define TRY(name)                      \
  int name##_serve(const char *, int); \
  if (!strcmp(argv[1], #name)) return name##_serve(argv[2], atoi(argv[3]));
  EACH_NAME
  return 2;
}
#else
#include HEADER
#define N(name) JOIN(NAME, _##name)
#define MOST 16

typedef struct {
  N(handle) * handle;
  const N(tensor) * inputs;
  N(tensor) outputs[MOST];
  int status;
  char message[1024];
} call;

static void *run(void *data) {
  call *c = data;
  c->status = N(output_shapes)(c->inputs, c->outputs);
  for (int i = 0; !c->status && N(output)(i); i++) {
    c->outputs[i].data = malloc(N(bytes)(&c->outputs[i]));
  }
  c->status = N(run)(c->handle, c->inputs, c->outputs);
  strcpy(c->message, c->status ? N(error)() : "");
  return NULL;
}

static void put(const void *data, int64_t length) {
  fwrite(&length, sizeof length, 1, stdout);
  fwrite(data, 1, length, stdout);
}

static void report(int status, const char *message) {
  put(&status, sizeof status);
  if (status) put(message, strlen(message));
}

static int read_inputs(N(tensor) * inputs) {
  for (int i = 0; N(input)(i); i++) {
    int64_t length;
    if (!fread(&inputs[i], sizeof *inputs, 1, stdin)) return 0;
    if (!fread(&length, sizeof length, 1, stdin)) abort();
    inputs[i].data = malloc(length);
    if (fread(inputs[i].data, 1, length, stdin) != (size_t)length) abort();
  }
  return 1;
}

int N(serve)(const char *weights, int threads) {
  N(handle) * handle;
  const int status = N(open)(weights, threads, &handle);
  report(status, N(error)());
  for (N(tensor) inputs[MOST]; !status && read_inputs(inputs);) {
    call first = {handle, inputs}, second = first;
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, &second)) abort();
    run(&first);
    pthread_join(thread, NULL);
    if (first.status != second.status || strcmp(first.message, second.message)) abort();
    report(first.status, first.message);
    for (int i = 0; !first.status && N(output)(i); i++) {
      const size_t length = N(bytes)(&first.outputs[i]);
      if (memcmp(first.outputs[i].data, second.outputs[i].data, length)) abort();
      put(first.outputs[i].shape, first.outputs[i].rank * sizeof(int64_t));
      put(first.outputs[i].data, length);
    }
    for (int i = 0; N(output)(i); i++) free(first.outputs[i].data), free(second.outputs[i].data);
    for (int i = 0; N(input)(i); i++) free(inputs[i].data);
  }
  N(close)(handle);
  return 0;
}
#endif

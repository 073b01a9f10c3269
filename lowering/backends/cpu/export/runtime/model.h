// A model that acc exported. It needs libc, libm and pthreads, and its file model.weights.
//
//   model_open            once
//   model_output_shapes   to learn how much memory the outputs need
//   model_run             as often as you like, from any number of threads at once
//   model_close
//
// A function that fails returns a status other than MODEL_OK, and model_error then says why.
// example.c is a whole program.
#ifndef MODEL_H_INCLUDED
#define MODEL_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

enum { MODEL_INPUTS = 1, MODEL_OUTPUTS = 1 };

enum { MODEL_MAX_RANK = 8, MODEL_MAX_THREADS = 1024 };

typedef enum {
  MODEL_OK,
  MODEL_BAD_ARGUMENT,     // a null pointer, a wrong dtype, or memory that overlaps
  MODEL_WRONG_PROCESSOR,  // it lacks instructions that the library was built with
  MODEL_BAD_WEIGHTS,      // the file is unreadable, truncated, damaged, or another export's
  MODEL_FAILED_GUARD,     // a size or a value is not one that the model was exported for
  MODEL_FAULT,            // PyTorch would raise too, as for an index that is out of range
  MODEL_NO_MEMORY,        // or no threads
} model_status;

typedef enum {
  MODEL_FLOAT32 = 1,
  MODEL_BFLOAT16,
  MODEL_FLOAT16,
  MODEL_INT64,
  MODEL_INT32,
  MODEL_INT16,
  MODEL_INT8,
  MODEL_UINT8,
  MODEL_BOOL,  // a byte
} model_dtype;

// The memory is the caller's. It is dense, row-major, and aligned to its elements.
typedef struct {
  void *data;
  model_dtype dtype;
  int rank;
  int64_t shape[MODEL_MAX_RANK];
} model_tensor;

// An input or an output.
typedef struct {
  const char *name;
  model_dtype dtype;
  int rank;
  int64_t shape[MODEL_MAX_RANK];   // with -1 for a size that varies
  int64_t sample[MODEL_MAX_RANK];  // the shape that the model was lowered with
  const char *dims;                // such as "[batch, 3]"
  int feeds;  // for an output that is state, the input that it is on the next call; else -1
} model_port;

typedef struct model_handle model_handle;

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// Null past the last one.
const model_port *model_input(int index);
const model_port *model_output(int index);

// Check the processor, then map the weights file and check all of it. Processes share its pages.
// It may be replaced or removed while it is open, but must not be written to.
//
// Each call runs on `threads` threads, the caller's among them. With 0, there is one for each
// processor that this process may use. `*handle` is null after a failure.
model_status model_open(const char *weights, int threads, model_handle **handle);

// Fill in the dtype, rank and shape of each output. No `data` is read or set.
model_status model_output_shapes(const model_tensor inputs[], model_tensor outputs[]);

// The size of a tensor's memory, or SIZE_MAX if it has no valid dtype and shape.
size_t model_bytes(const model_tensor *tensor);

// Compute the outputs, whose shapes must be those that model_output_shapes gives. After a failure
// their contents mean nothing, and every input is as it was.
//
// No output may overlap another tensor, but one may be in the very memory of the input that it
// feeds, if they have one shape. That updates state in place.
//
// Calls that overlap in time each have their own threads and working memory, which are kept for
// later calls. A forked child may go on using the handle.
model_status model_run(model_handle *handle, const model_tensor inputs[],
                       const model_tensor outputs[]);

// The library keeps no state between calls. What the model kept in its buffers or attributes is an
// input, and an output that feeds it. This is its value at the time of export, which is read-only
// and lasts until the handle is closed. Null for any other input.
const void *model_initial_state(const model_handle *handle, int input);

// Why this thread's last call failed. The text lasts until its next failure.
const char *model_error(void);

// No call may be running. A null handle is ignored.
void model_close(model_handle *handle);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif

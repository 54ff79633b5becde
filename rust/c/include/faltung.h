// Runs and streams the models that faltung.freeze(...).save(path) writes.
//
// A function that can fail returns a status, and faltung_last_error() has the message. Any function
// refuses a null pointer, and none lets a panic or an exception out.

#ifndef FALTUNG_H
#define FALTUNG_H

// Generated from rust/c/src by `FALTUNG_WRITE_HEADER=1 cargo test -p faltung-c`. Do not edit.

#include <stddef.h>
#include <stdint.h>

// In place of a time axis, this marks a control: an input that comes whole with each chunk.
#define FALTUNG_CONTROL -1

// The most dimensions that an input or an output may have.
#define FALTUNG_MAX_RANK 8

// The outcome of a call.
typedef enum {
  // It succeeded.
  FALTUNG_OK = 0,
  // A pointer is null, or a count, shape, dtype or value does not suit the model.
  FALTUNG_INVALID_ARGUMENT = 1,
  // The file cannot be read, is damaged, or holds no frozen model.
  FALTUNG_INVALID_FILE = 2,
  // The model cannot do this, as when it needs the whole signal and so does not stream.
  FALTUNG_UNSUPPORTED = 3,
  // An allocation failed.
  FALTUNG_OUT_OF_MEMORY = 4,
  // A bug in faltung. Please report it.
  FALTUNG_INTERNAL_ERROR = 5,
} faltung_status;

// The type of a tensor's elements.
typedef enum {
  // `float`
  FALTUNG_FLOAT32 = 0,
  // `double`
  FALTUNG_FLOAT64 = 1,
  // `int64_t`
  FALTUNG_INT64 = 2,
  // `int32_t`
  FALTUNG_INT32 = 3,
  // `int16_t`
  FALTUNG_INT16 = 4,
  // `int8_t`
  FALTUNG_INT8 = 5,
  // `uint8_t`
  FALTUNG_UINT8 = 6,
  // One byte, where all but 0 are true.
  FALTUNG_BOOL = 7,
} faltung_dtype;

// A frozen model on the CPU. Any number of threads may use it at once.
typedef struct faltung_model faltung_model;

// A model with the state of one signal. It shares the model's weights, and one thread at a time
// may use it.
typedef struct faltung_stream faltung_stream;

// Elements in row-major order, in memory that the caller owns.
//
// For an input the caller sets all fields. For an output the caller sets `data`, `capacity` and
// `dtype`, and the call sets `rank` and `shape`. An output must not overlap another tensor.
typedef struct {
  // It may be null only if `capacity` is 0. An input is never written.
  void *data;
  // How many elements there is room for at `data`.
  size_t capacity;
  // A `faltung_dtype`.
  uint32_t dtype;
  // How many sizes `shape` has.
  size_t rank;
  // The size along each dimension.
  size_t shape[FALTUNG_MAX_RANK];
} faltung_tensor;

// What a model takes and gives. Each tensor has the shape that it had in the example, a capacity
// that holds this shape, and no data. They live as long as the model.
typedef struct {
  // In the order of the arguments of `forward`.
  const faltung_tensor *inputs;
  // How many inputs there are.
  size_t input_count;
  // In the order in which `forward` returned them.
  const faltung_tensor *outputs;
  // How many outputs there are.
  size_t output_count;
} faltung_model_info;

// What a stream gives. The arrays live as long as the stream.
typedef struct {
  // Each has no data, and a shape and a capacity that hold whatever one push of up to the
  // longest chunk, or a flush, can give.
  const faltung_tensor *outputs;
  // For each output, the dimension that is time.
  const size_t *time_axes;
  // How many outputs there are.
  size_t output_count;
  // How many input samples past its own time an output frame waits for, at most.
  size_t delay;
  // The most input samples that one output frame depends on, or `PTRDIFF_MAX` without a limit.
  size_t receptive_field;
} faltung_stream_info;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Loads the file at a path in UTF-8. On failure `*model` is null.
faltung_status faltung_model_load(const char *path, faltung_model **model);

// Loads the contents of a file, which need not be aligned and are not needed afterwards.
faltung_status faltung_model_load_memory(const void *data, size_t size, faltung_model **model);

// Tells what the model takes and gives.
faltung_status faltung_model_describe(const faltung_model *model, faltung_model_info *info);

// Runs the model on whole inputs, whose sizes may differ from the example's. It allocates, and
// uses the threads that `faltung_set_num_threads` allows.
//
// If an output has too little room the call fails, but all outputs get their shapes.
faltung_status faltung_model_run(const faltung_model *model,
                                 const faltung_tensor *inputs,
                                 size_t input_count,
                                 faltung_tensor *outputs,
                                 size_t output_count);

// Frees a model. Its streams go on working. A null pointer is ignored.
void faltung_model_free(faltung_model *model);

// Sets how many threads the whole process may use to load and run models and to make streams. The
// default is all CPUs, and 1 starts no thread at all. Results do not depend on it.
faltung_status faltung_set_num_threads(size_t count);

// The message of this thread's last failure, in UTF-8, or an empty one. It is valid until the
// thread's next failure.
const char *faltung_last_error(void);

// Makes a stream, and gets all the memory that it needs for chunks of up to `longest_chunk`
// samples. `time_axes` has the dimension that is time for each input of the model, or
// `FALTUNG_CONTROL`. All other sizes are those of the example. On failure `*stream` is null.
faltung_status faltung_stream_new(const faltung_model *model,
                                  const int32_t *time_axes,
                                  size_t input_count,
                                  size_t longest_chunk,
                                  faltung_stream **stream);

// Tells what the stream gives.
faltung_status faltung_stream_describe(const faltung_stream *stream, faltung_stream_info *info);

// Takes the next chunk of each signal and the present value of each control, and gives the frames
// that this settles, which may be none. An output's shape says how many it got.
//
// A call that succeeds makes no allocation, takes no lock and makes no system call. One that fails
// leaves the stream as it was.
faltung_status faltung_stream_push(faltung_stream *stream,
                                   const faltung_tensor *inputs,
                                   size_t input_count,
                                   faltung_tensor *outputs,
                                   size_t output_count);

// Ends the signal, gives the frames that waited for its end, and resets the stream. It is as safe
// in real time as a push. If the model does not take a signal of this length, it fails and resets.
faltung_status faltung_stream_flush(faltung_stream *stream,
                                    faltung_tensor *outputs,
                                    size_t output_count);

// Forgets the signal so far. It is as safe in real time as a push.
faltung_status faltung_stream_reset(faltung_stream *stream);

// Frees a stream. A null pointer is ignored.
void faltung_stream_free(faltung_stream *stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FALTUNG_H */

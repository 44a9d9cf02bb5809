// The C interface of sparsevox: see docs/engine.md. cbindgen generates this file.

#ifndef SPARSEVOX_H
#define SPARSEVOX_H

#include <stddef.h>
#include <stdint.h>

// The `device` that selects the CPU. GPUs are numbered from 0.
#define SPARSEVOX_CPU -1

// The result code of a call. After a failure, `sparsevox_last_error` returns the message.
typedef enum SparsevoxResult {
  // The call succeeded.
  SPARSEVOX_OK = 0,
  // An argument is invalid.
  SPARSEVOX_BAD_ARGUMENT = 1,
  // The file could not be read, or is corrupt, inconsistent or from a newer release.
  SPARSEVOX_BAD_FILE = 2,
  // A buffer has too few rows. Each buffer's `rows` is set to the required capacity.
  SPARSEVOX_BUFFER_TOO_SMALL = 3,
  // An allocation failed.
  SPARSEVOX_OUT_OF_MEMORY = 4,
  // The driver, a supported GPU or NVRTC is missing.
  SPARSEVOX_UNAVAILABLE = 5,
  // The driver or the library failed.
  SPARSEVOX_FAILED = 6,
} SparsevoxResult;

// The layout of an input or an output. All are row-major.
typedef enum SparsevoxKind {
  // `[rows, channels]` features, with int32 `[rows, 1 + dims]` coordinates: a batch index and a position.
  SPARSEVOX_SPARSE = 0,
  // An input of `[rows, channels]` points, x first, for a model with a voxelizer. Also a bound input with a row for
  // each point.
  SPARSEVOX_POINTS = 1,
  // A dense output of `[batch, channels, *shape]`.
  SPARSEVOX_CHANNELS_FIRST = 2,
  // A dense input or output of `[batch, *shape, channels]`.
  SPARSEVOX_CHANNELS_LAST = 3,
  // An output of features without coordinates, or a bound input with a row for each of the frame's.
  SPARSEVOX_FEATURES = 4,
  // A dense output that the model reshapes or permutes. `sparsevox_get_output_shape` returns its shape.
  SPARSEVOX_RESHAPED = 5,
  // A float32 output of `[batch, shape[0], channels]` detections: a box, its score and its label, which is -1 in
  // the unused rows at the end.
  SPARSEVOX_BOXES = 6,
} SparsevoxKind;

// The element type of a tensor.
typedef enum SparsevoxDtype {
  // `float`.
  SPARSEVOX_FLOAT32 = 0,
  // IEEE half precision.
  SPARSEVOX_FLOAT16 = 1,
  // bfloat16.
  SPARSEVOX_BFLOAT16 = 2,
  // `double`.
  SPARSEVOX_FLOAT64 = 3,
  // `int32_t`.
  SPARSEVOX_INT32 = 4,
  // `int64_t`.
  SPARSEVOX_INT64 = 5,
  // One byte that is 0 or 1.
  SPARSEVOX_BOOL = 6,
} SparsevoxDtype;

// The value that `sparsevox_enqueue` writes to `status[0]`. The outputs are valid only with `SPARSEVOX_DONE`.
typedef enum SparsevoxStatus {
  // The outputs are valid.
  SPARSEVOX_DONE = 0,
  // The frame has more sites than were reserved, or has duplicate sites while the reserved frame had none.
  SPARSEVOX_OUTGROWN = 1,
  // A coordinate or a row index is out of range, or `*rows` is negative or exceeds the frame's `rows`.
  SPARSEVOX_INVALID = 2,
} SparsevoxStatus;

// A model on a device. One thread at a time may use it.
typedef struct SparsevoxEngine SparsevoxEngine;

// A model's input, or one of its outputs.
typedef struct SparsevoxPort {
  // The name, which is valid until the engine is freed.
  const char *name;
  // An input that is `SPARSEVOX_POINTS` also accepts frames of `SPARSEVOX_SPARSE`.
  enum SparsevoxKind kind;
  // The dtype of an output's elements. For the input, the dtype that the model computes in.
  enum SparsevoxDtype dtype;
  // The channel count of its features, or of its points.
  size_t channels;
  // The number of spatial axes.
  size_t dims;
  // The size of its grid on each axis, x last, and then ones.
  size_t shape[4];
  // The bytes of features in one grid if it is dense, and otherwise in one row.
  size_t bytes;
} SparsevoxPort;

// The shape of a row-major output.
typedef struct SparsevoxShape {
  // The number of axes.
  size_t rank;
  // The size of each axis, and then ones.
  size_t sizes[8];
} SparsevoxShape;

// One input, in the memory of the engine's device.
typedef struct SparsevoxFrame {
  // `SPARSEVOX_SPARSE` or `SPARSEVOX_POINTS`.
  int32_t kind;
  // A `SparsevoxDtype`: any for features, and float32 or float64 for points.
  int32_t dtype;
  // The features or the points.
  const void *features;
  // Unused for points.
  const int32_t *coords;
  // The number of voxels or points.
  size_t rows;
  // The number of grids. Unused for points, which form one grid.
  size_t batch;
} SparsevoxFrame;

// A caller's memory for one output, on the engine's device. On a GPU it must be aligned to 16 bytes.
typedef struct SparsevoxBuffer {
  // Memory of `capacity` times the output's `bytes`.
  void *features;
  // For a sparse output, null or memory for `capacity` rows of coordinates. Unused rows are set to -1.
  int32_t *coords;
  // In grids if the output is dense, and otherwise in rows.
  size_t capacity;
  // Set by a call: the capacity that was used, or that is required.
  size_t rows;
} SparsevoxBuffer;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *sparsevox_version(void);

// The message of this thread's last failure. It is valid until the next failure.
const char *sparsevox_last_error(void);

// Loads a model file onto a GPU or `SPARSEVOX_CPU`. After a failure `*engine` is null.
//
// # Safety
// `path` must be a null-terminated string, and `engine` must be valid for a write.
enum SparsevoxResult sparsevox_load(const char *path, int32_t device, struct SparsevoxEngine **engine);

// As `sparsevox_load`, for an engine that computes only the outputs with these `count` `names`, in that order. If
// `names` is null, it computes all.
//
// # Safety
// As for `sparsevox_load`. `names` must be null, or point to `count` null-terminated strings.
enum SparsevoxResult sparsevox_load_outputs(const char *path,
                                            int32_t device,
                                            const char *const *names,
                                            size_t count,
                                            struct SparsevoxEngine **engine);

// Waits for the engine's queued work, and frees the engine. A null `engine` is ignored.
//
// # Safety
// The engine must not be used again, nor any graph that has captured it.
void sparsevox_free(struct SparsevoxEngine *engine);

// Describes the input.
enum SparsevoxResult sparsevox_input(const struct SparsevoxEngine *engine, struct SparsevoxPort *port);

// The number of outputs.
size_t sparsevox_output_count(const struct SparsevoxEngine *engine);

// Describes one output.
enum SparsevoxResult sparsevox_output(const struct SparsevoxEngine *engine, size_t index, struct SparsevoxPort *port);

// Writes the shape of output `index`, given the `rows` that a call set in its buffer.
enum SparsevoxResult sparsevox_get_output_shape(const struct SparsevoxEngine *engine,
                                                size_t index,
                                                size_t rows,
                                                struct SparsevoxShape *shape);

// The bytes of weights and planned buffers that the engine holds on its device.
size_t sparsevox_memory(const struct SparsevoxEngine *engine);

// Runs a frame into a buffer for each output, and sets their `rows`. Zero capacity queries the required rows.
//
// On a GPU, `stream` is a `cudaStream_t` or a `CUstream` of the primary context. The call blocks until the row counts
// are known, and the results are ready in stream order. On the CPU `stream` is unused.
//
// # Safety
// `buffers` must have `count` elements. Their pointers and those of `frame` must be valid for the sizes in their
// fields, with no overlap, until the stream has run the frame.
enum SparsevoxResult sparsevox_run(struct SparsevoxEngine *engine,
                                   void *stream,
                                   const struct SparsevoxFrame *frame,
                                   struct SparsevoxBuffer *buffers,
                                   size_t count);

// On a GPU, builds a new plan for frames with up to `factor` times the sites of `frame`. Each buffer's `rows` is set
// to the capacity that `sparsevox_enqueue` then requires, and its memory is not used.
//
// # Safety
// As for `sparsevox_run`.
enum SparsevoxResult sparsevox_reserve(struct SparsevoxEngine *engine,
                                       void *stream,
                                       const struct SparsevoxFrame *frame,
                                       double factor,
                                       struct SparsevoxBuffer *buffers,
                                       size_t count);

// Enqueues a frame on a GPU without synchronizing, so a CUDA graph can capture it. Call `sparsevox_reserve` first.
//
// `rows` is null, or a device pointer to the number of valid rows in `frame`. `status` points to `1 + count` elements
// on the device, which receive a `SparsevoxStatus`, which must be checked, and then each output's site count.
//
// # Safety
// As for `sparsevox_run`. A graph that captures this must run only while the engine and the buffers are alive,
// and not concurrently with a frame queued before the capture or with another graph that captured the engine.
enum SparsevoxResult sparsevox_enqueue(struct SparsevoxEngine *engine,
                                       void *stream,
                                       const struct SparsevoxFrame *frame,
                                       const int32_t *rows,
                                       struct SparsevoxBuffer *buffers,
                                       size_t count,
                                       int32_t *status);

// The number of inputs other than the frame.
size_t sparsevox_get_bound_input_count(const struct SparsevoxEngine *engine);

// Describes one input other than the frame.
enum SparsevoxResult sparsevox_get_bound_input(const struct SparsevoxEngine *engine,
                                               size_t index,
                                               struct SparsevoxPort *port);

// Sets the memory from which subsequent frames read input `index`: `rows` times its `bytes`, where `rows` is the batch
// size for a dense input. A frame of points needs no memory for the inputs that the voxelizer supplies.
//
// # Safety
// `data` must be valid for that size on the engine's device whenever a frame runs, until another call replaces it.
enum SparsevoxResult sparsevox_bind_input(struct SparsevoxEngine *engine, size_t index, const void *data, size_t rows);

// Sets the spatial shape of subsequent frames, for a model that accepts any. `sparsevox_output` then describes their
// outputs.
//
// # Safety
// `sizes` must have `dims` elements.
enum SparsevoxResult sparsevox_set_shape(struct SparsevoxEngine *engine, const size_t *sizes, size_t dims);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SPARSEVOX_H */

/* Runs a bundle from `boxrt export --format native`, without Python.
 *
 * No function throws or retains a pointer argument. Multiple threads may call boxrt_generate on
 * the same model concurrently.
 */
#ifndef BOXRT_H
#define BOXRT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum boxrt_status {
  BOXRT_OK = 0,
  BOXRT_ERROR_INPUT = 1,      /* invalid argument; nothing has run */
  BOXRT_ERROR_BUNDLE = 2,     /* missing, corrupt, or unsupported format or version */
  BOXRT_ERROR_DEVICE = 3,     /* the hardware or libtorch cannot run the bundle */
  BOXRT_ERROR_GENERATION = 4, /* out of memory, or non-finite output */
  BOXRT_CANCELLED = 5
} boxrt_status;

typedef struct boxrt_model boxrt_model;

/* The configuration that the bundle was exported with. */
typedef struct boxrt_info {
  int32_t width, height, num_frames;
  int32_t max_objects; /* 0 if the model has no control module */
  int32_t max_tokens;  /* including the start and end tokens */
  int32_t num_inference_steps;
  float guidance_scale; /* if 1, the bundle has no negative branch and accepts only 1 */
  float fps;
  size_t frame_bytes; /* height x width x 3: row-major RGB pixels, without padding */
} boxrt_info;

enum { BOXRT_BOX_ABSENT = 0, BOXRT_BOX_SOFT = 1, BOXRT_BOX_HARD = 2 };

/* One object on one frame. A hard box is its bounding box; a soft box contains it. */
typedef struct boxrt_box {
  int32_t kind;         /* if absent, the object is unconstrained; other fields are ignored */
  float x0, y0, x1, y1; /* fractions of the frame in 0..1, from the top left */
  float color[3];       /* the object's id, in 0..1: unique, and constant across frames */
} boxrt_box;

/* Initialize with BOXRT_REQUEST_INIT. A zero field is omitted or takes the bundle's default. */
typedef struct boxrt_request {
  size_t struct_size;

  /* Token ids from the bundle's tokenizer, with start and end tokens. Padding is optional. */
  const int32_t* prompt;
  size_t prompt_length;
  const int32_t* negative_prompt;
  size_t negative_prompt_length;

  const boxrt_box* boxes; /* [num_frames][objects] */
  size_t box_count;       /* num_frames x objects */

  const uint8_t* first_frame;
  size_t first_frame_bytes;

  uint64_t seed;               /* gives the same noise as in Python */
  int32_t num_inference_steps; /* 1 to 100, or the bundle's default */
  float guidance_scale;        /* 1 to 100 */

  /* Called on the caller's thread after each step. A nonzero result cancels. */
  int (*on_step)(void* context, int32_t step, int32_t step_count);
  void* context;
} boxrt_request;

/* clang-format off */
#define BOXRT_REQUEST_INIT {sizeof(boxrt_request), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}
/* clang-format on */

/* Verifies every file against the bundle's manifest. A bundle contains machine code: open only
 * trusted bundles. `gpu` is the CUDA device index, and must be 0 for a CPU bundle. On failure,
 * `*model` is set to NULL. */
boxrt_status boxrt_open(const char* directory, int32_t gpu, boxrt_model** model);

/* Valid until the model is closed. Returns NULL if `model` is NULL. */
const boxrt_info* boxrt_get_info(const boxrt_model* model);

/* Fills `frames`, which has num_frames x frame_bytes bytes. On failure, it is unchanged. */
boxrt_status boxrt_generate(const boxrt_model* model, const boxrt_request* request, uint8_t* frames,
                            size_t frames_bytes);

/* Also deletes the model's temporary files. No thread may be using it. NULL is allowed. */
void boxrt_close(boxrt_model* model);

/* The error from this thread's last open or generate call, or "". Valid until the next one. */
const char* boxrt_last_error(void);

#ifdef __cplusplus
}
#endif

#endif

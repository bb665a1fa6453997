/* Tests the C API from C, with a bundle of `shapes` at its default size.
 *
 *     api_test BUNDLE CASE
 */
#include <boxrt.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                      \
  do {                                                                                        \
    if (!(condition)) {                                                                       \
      fprintf(stderr, "line %d: %s (error: %s)\n", __LINE__, #condition, boxrt_last_error()); \
      exit(EXIT_FAILURE);                                                                     \
    }                                                                                         \
  } while (0)

/* Applies `mutation` to a valid request, and expects an input error that contains `message`. */
#define CHECK_REJECTED(mutation, message)                   \
  do {                                                      \
    boxrt_request request = make_request_with_boxes(boxes); \
    mutation;                                               \
    CHECK(fails_with_status(&request, BOXRT_ERROR_INPUT));  \
    CHECK(strstr(boxrt_last_error(), (message)));           \
  } while (0)

enum {
  FRAME_SIZE = 64,
  FRAME_COUNT = 16,
  SLOT_COUNT = 8,
  MAX_TOKENS = 24,
  FRAME_BYTES = FRAME_SIZE * FRAME_SIZE * 3
};
enum { START_TOKEN = 573, END_TOKEN = 574 };

typedef struct {
  uint8_t frames[FRAME_COUNT][FRAME_BYTES];
} video_buffer;

static const char* bundle_directory;
static boxrt_model* model;
static const int32_t PROMPT[] = {START_TOKEN, 320, END_TOKEN};
static video_buffer first, second;

static boxrt_request make_request(void) {
  boxrt_request request = BOXRT_REQUEST_INIT;
  request.prompt = PROMPT;
  request.prompt_length = 3;
  request.num_inference_steps = 2;
  return request;
}

static boxrt_request make_request_with_boxes(boxrt_box* boxes) {
  for (int frame = 0; frame < FRAME_COUNT; ++frame) {
    boxes[frame] = (boxrt_box){BOXRT_BOX_HARD, 0.1f, 0.1f, 0.5f, 0.5f, {1, 0, 0}};
  }
  boxrt_request request = make_request();
  request.boxes = boxes;
  request.box_count = FRAME_COUNT;
  return request;
}

static void generate(boxrt_request request, video_buffer* output) {
  CHECK(boxrt_generate(model, &request, *output->frames, sizeof *output) == BOXRT_OK);
  CHECK(!*boxrt_last_error());
}

static int are_equal(const video_buffer* a, const video_buffer* b) {
  return !memcmp(a, b, sizeof *a);
}

/* Whether generation returns `status` and leaves the output buffer unchanged. */
static int fails_with_status(const boxrt_request* request, boxrt_status status) {
  memset(&first, 7, sizeof first);
  second = first;
  return boxrt_generate(model, request, *first.frames, sizeof first) == status &&
         are_equal(&first, &second);
}

static void test_info(void) {
  const boxrt_info* info = boxrt_get_info(model);
  CHECK(info->width == FRAME_SIZE && info->height == FRAME_SIZE && info->num_frames == FRAME_COUNT);
  CHECK(info->max_objects == SLOT_COUNT && info->max_tokens == MAX_TOKENS);
  CHECK(info->num_inference_steps == 25 && info->guidance_scale == 2 && info->fps == 8);
  CHECK(info->frame_bytes == FRAME_BYTES);
}

static void test_seeds(void) {
  boxrt_request request = make_request();
  generate(request, &first);
  generate(request, &second);
  CHECK(are_equal(&first, &second));
  request.seed = 1;
  generate(request, &second);
  CHECK(!are_equal(&first, &second));
}

static void test_boxes(void) {
  boxrt_box boxes[FRAME_COUNT];
  const boxrt_request request = make_request_with_boxes(boxes);
  generate(request, &first);
  for (int frame = 0; frame < FRAME_COUNT; ++frame) boxes[frame].kind = BOXRT_BOX_SOFT;
  generate(request, &second);
  CHECK(!are_equal(&first, &second));

  for (int frame = 0; frame < FRAME_COUNT; ++frame) boxes[frame] = (boxrt_box){.x0 = NAN};
  generate(request, &first);
  generate(make_request(), &second);
  CHECK(are_equal(&first, &second));
}

static void test_first_frame(void) {
  for (int pixel_value = 26; pixel_value < 256; pixel_value += 204) {
    uint8_t image[FRAME_BYTES];
    memset(image, pixel_value, sizeof image);
    boxrt_request request = make_request();
    request.first_frame = image;
    request.first_frame_bytes = sizeof image;
    generate(request, &first);
    double error = 0;
    for (int byte = 0; byte < FRAME_BYTES; ++byte)
      error += abs(first.frames[0][byte] - pixel_value);
    CHECK(error / FRAME_BYTES < 8);
  }
}

static void test_padding(void) {
  const int32_t padded[] = {START_TOKEN, 320, END_TOKEN, END_TOKEN, END_TOKEN},
                empty[] = {START_TOKEN, END_TOKEN};
  boxrt_request request = make_request();
  generate(request, &first);
  request.prompt = padded;
  request.prompt_length = 5;
  request.negative_prompt = empty;
  request.negative_prompt_length = 2;
  generate(request, &second);
  CHECK(are_equal(&first, &second));
}

static int cancel_after_two_steps(void* call_count, int32_t step, int32_t step_count) {
  CHECK(step == ++*(int*)call_count && step_count == 25);
  return step == 2;
}

static void test_cancel(void) {
  int call_count = 0;
  boxrt_request request = make_request();
  request.num_inference_steps = 0;
  request.on_step = cancel_after_two_steps;
  request.context = &call_count;
  CHECK(fails_with_status(&request, BOXRT_CANCELLED) && call_count == 2);
  CHECK(!strcmp(boxrt_last_error(), "cancelled after 2 of 25 steps"));
  generate(make_request(), &first);
}

enum { THREAD_COUNT = 3 };
static video_buffer videos_by_seed[THREAD_COUNT];

static void* generate_with_index_as_seed(void* output) {
  boxrt_request request = make_request();
  request.seed = (video_buffer*)output - videos_by_seed;
  generate(request, output);
  return NULL;
}

static void test_threads(void) {
  pthread_t threads[THREAD_COUNT];
  for (int n = 0; n < THREAD_COUNT; ++n) {
    CHECK(!pthread_create(&threads[n], NULL, generate_with_index_as_seed, &videos_by_seed[n]));
  }
  for (int n = 0; n < THREAD_COUNT; ++n) CHECK(!pthread_join(threads[n], NULL));
  for (int n = 0; n < THREAD_COUNT; ++n) {
    first = videos_by_seed[n];
    generate_with_index_as_seed(&videos_by_seed[n]);
    CHECK(are_equal(&first, &videos_by_seed[n]));
  }
}

static void test_invalid_requests(void) {
  boxrt_box boxes[FRAME_COUNT * (SLOT_COUNT + 1)] = {0};
  const int32_t unknown[] = {START_TOKEN, 9999, END_TOKEN},
                negative[] = {START_TOKEN, -1, END_TOKEN};
  const int32_t unterminated[] = {START_TOKEN, END_TOKEN, 320};
  const int32_t long_prompt[MAX_TOKENS + 1] = {START_TOKEN, END_TOKEN};
  CHECK_REJECTED(request.struct_size = 0, "BOXRT_REQUEST_INIT");
  CHECK_REJECTED(request.prompt = NULL, "prompt: the pointer is NULL");
  CHECK_REJECTED(request.prompt = unknown, "got token id 9999");
  CHECK_REJECTED(request.prompt = negative, "got token id -1");
  CHECK_REJECTED(request.prompt_length = 2, "end with 574");
  CHECK_REJECTED((request.prompt = long_prompt, request.prompt_length = MAX_TOKENS + 1),
                 "the maximum is 24");
  CHECK_REJECTED(request.negative_prompt = PROMPT, "negative_prompt: the pointer is set");
  CHECK_REJECTED(request.box_count = FRAME_COUNT - 1, "each of the 16 frames");
  CHECK_REJECTED(request.box_count = FRAME_COUNT * (SLOT_COUNT + 1), "9 objects");
  CHECK_REJECTED(boxes[3].x1 = 40, "boxes[3][0]: got (0.1, 0.1, 40, 0.5)");
  CHECK_REJECTED(boxes[3].y0 = 0.6f, "y0 <= y1");
  CHECK_REJECTED(boxes[0].x0 = NAN, "boxes[0][0]");
  CHECK_REJECTED(request.box_count = 2 * FRAME_COUNT, "boxes[0][1].color: it is already");
  CHECK_REJECTED(request.prompt = unterminated, "end with 574");
  CHECK_REJECTED(boxes[1].kind = 3, "boxes[1][0].kind");
  CHECK_REJECTED(boxes[1].color[2] = 255, "boxes[1][0].color");
  CHECK_REJECTED((request.first_frame = *second.frames, request.first_frame_bytes = 9),
                 "has 12288");
  CHECK_REJECTED(request.num_inference_steps = 101, "no table for 101");
  CHECK_REJECTED(request.num_inference_steps = -1, "no table for -1");
  CHECK_REJECTED(request.guidance_scale = 0.5f, "guidance_scale: got 0.5");
  CHECK_REJECTED(request.guidance_scale = NAN, "guidance_scale");
  CHECK_REJECTED((request.guidance_scale = 1, request.negative_prompt = PROMPT,
                  request.negative_prompt_length = 3),
                 "no effect");
}

static void test_invalid_arguments(void) {
  const boxrt_request request = make_request();
  CHECK(boxrt_generate(NULL, &request, *first.frames, sizeof first) == BOXRT_ERROR_INPUT);
  CHECK(boxrt_generate(model, NULL, *first.frames, sizeof first) == BOXRT_ERROR_INPUT);
  CHECK(boxrt_generate(model, &request, NULL, sizeof first) == BOXRT_ERROR_INPUT);
  CHECK(boxrt_generate(model, &request, *first.frames, FRAME_BYTES) == BOXRT_ERROR_INPUT);

  boxrt_model* other = model;
  CHECK(boxrt_open("no such directory", 0, &other) == BOXRT_ERROR_BUNDLE && !other);
  CHECK(strstr(boxrt_last_error(), "no such directory"));
  CHECK(boxrt_open(bundle_directory, -1, &other) == BOXRT_ERROR_INPUT);
  CHECK(boxrt_open(NULL, 0, &other) == BOXRT_ERROR_INPUT);
  CHECK(boxrt_open(bundle_directory, 0, NULL) == BOXRT_ERROR_INPUT);
  CHECK(!boxrt_get_info(NULL));
  boxrt_close(NULL);
}

int main(int argc, char** argv) {
  const struct {
    const char* name;
    void (*run)(void);
  } cases[] = {
      {"info", test_info},
      {"seeds", test_seeds},
      {"boxes", test_boxes},
      {"first_frame", test_first_frame},
      {"padding", test_padding},
      {"cancel", test_cancel},
      {"threads", test_threads},
      {"invalid_requests", test_invalid_requests},
      {"invalid_arguments", test_invalid_arguments},
  };
  CHECK(argc == 3);
  CHECK(boxrt_open(bundle_directory = argv[1], 0, &model) == BOXRT_OK);
  int match_count = 0;
  for (size_t n = 0; n < sizeof cases / sizeof *cases; ++n) {
    if (!strcmp(cases[n].name, argv[2])) cases[n].run(), ++match_count;
  }
  CHECK(match_count == 1);
  boxrt_close(model);
  return EXIT_SUCCESS;
}

/* Moves one object from the bottom left to the top right, and writes the frames as raw RGB.
 *
 *     move_box BUNDLE OUTPUT.rgb FIRST_FRAME.rgb|- SEED TOKEN_ID...
 */
#include <boxrt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static boxrt_model* model;

static void close_model(void) { boxrt_close(model); }

static void check_status(boxrt_status status) {
  if (status == BOXRT_OK) return;
  fprintf(stderr, "move_box: %s\n", boxrt_last_error());
  exit(EXIT_FAILURE);
}

static void* check_not_null(void* result, const char* label) {
  if (result) return result;
  perror(label);
  exit(EXIT_FAILURE);
}

int main(int argc, char** argv) {
  if (argc < 6) {
    fprintf(stderr, "usage: move_box BUNDLE OUTPUT.rgb FIRST_FRAME.rgb|- SEED TOKEN_ID...\n");
    return EXIT_FAILURE;
  }
  check_status(boxrt_open(argv[1], 0, &model));
  atexit(close_model);
  const boxrt_info* info = boxrt_get_info(model);
  const size_t frame_count = info->num_frames, video_bytes = frame_count * info->frame_bytes;

  boxrt_request request = BOXRT_REQUEST_INIT;
  request.seed = strtoull(argv[4], NULL, 10);

  int32_t* ids = check_not_null(calloc(argc, sizeof *ids), "calloc");
  for (int index = 5; index < argc; ++index) ids[request.prompt_length++] = atoi(argv[index]);
  request.prompt = ids;

  boxrt_box* boxes = check_not_null(calloc(frame_count, sizeof *boxes), "calloc");
  for (size_t frame = 0; frame < frame_count; ++frame) {
    const float progress = frame_count > 1 ? (float)frame / (frame_count - 1) : 0;
    const float x = 0.05f + 0.55f * progress, y = 0.6f - 0.5f * progress;
    boxes[frame] = (boxrt_box){BOXRT_BOX_HARD, x, y, x + 0.3f, y + 0.3f, {1, 0, 0}};
  }
  request.boxes = boxes;
  request.box_count = frame_count;

  /* One byte more than a frame, so that an oversized file is rejected. */
  uint8_t* image = check_not_null(malloc(info->frame_bytes + 1), "malloc");
  if (strcmp(argv[3], "-") != 0) {
    FILE* file = check_not_null(fopen(argv[3], "rb"), argv[3]);
    request.first_frame = image;
    request.first_frame_bytes = fread(image, 1, info->frame_bytes + 1, file);
    fclose(file);
  }

  uint8_t* frames = check_not_null(malloc(video_bytes), "malloc");
  check_status(boxrt_generate(model, &request, frames, video_bytes));

  FILE* output = check_not_null(fopen(argv[2], "wb"), argv[2]);
  if (fwrite(frames, 1, video_bytes, output) != video_bytes || fclose(output))
    check_not_null(NULL, argv[2]);
  printf("%s: %zu frames of %dx%d\n", argv[2], frame_count, info->width, info->height);

  free(frames), free(image), free(boxes), free(ids);
  return EXIT_SUCCESS;
}

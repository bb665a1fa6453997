// The C API, which translates exceptions to a status code and an error message.

#include <string>

#include "boxrt.h"
#include "error.h"
#include "model.h"

struct boxrt_model : boxrt::Model {
  using Model::Model;
};

namespace {

thread_local std::string last_error;

// `default_status` and `prefix` apply to exceptions from libtorch or the standard library.
template <typename Function>
boxrt_status translate_exceptions(boxrt_status default_status, const std::string& prefix,
                                  Function function) noexcept {
  try {
    function();
    last_error.clear();
    return BOXRT_OK;
  } catch (const boxrt::Error& error) {
    last_error = error.what();
    return error.status;
  } catch (const std::exception& error) {
    last_error = prefix + boxrt::get_message(error);
  } catch (...) {
    last_error = prefix + "unknown exception";
  }
  return default_status;
}

}  // namespace

using boxrt::require_input;

boxrt_status boxrt_open(const char* directory, int32_t gpu, boxrt_model** model) {
  return translate_exceptions(BOXRT_ERROR_BUNDLE, "cannot read the bundle: ", [&] {
    require_input(model, "model: must not be NULL; pass the address of a pointer");
    *model = nullptr;
    require_input(directory, "directory: must not be NULL");
    *model = new boxrt_model(directory, gpu);
  });
}

const boxrt_info* boxrt_get_info(const boxrt_model* model) {
  return model ? &model->info() : nullptr;
}

boxrt_status boxrt_generate(const boxrt_model* model, const boxrt_request* request, uint8_t* frames,
                            size_t frames_bytes) {
  return translate_exceptions(BOXRT_ERROR_GENERATION, "cannot generate: ", [&] {
    require_input(model, "model: must not be NULL");
    require_input(request, "request: must not be NULL");
    require_input(frames, "frames: must not be NULL");
    const size_t expected_bytes = model->info().num_frames * model->info().frame_bytes;
    require_input(frames_bytes == expected_bytes, "frames_bytes: got ", frames_bytes, ", expected ",
                  expected_bytes);
    model->generate(*request, frames);
  });
}

void boxrt_close(boxrt_model* model) { delete model; }

const char* boxrt_last_error(void) { return last_error.c_str(); }

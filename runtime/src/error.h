#pragma once

#include <c10/util/Exception.h>

#include <filesystem>
#include <sstream>
#include <stdexcept>

#include "boxrt.h"

namespace boxrt {

class Error : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Error(boxrt_status status, const Args&... args)
      : std::runtime_error((std::ostringstream() << ... << args).str()), status(status) {}

  boxrt_status status;
};

template <typename... Args>
Error make_bundle_error(const std::filesystem::path& file, const Args&... args) {
  return Error(BOXRT_ERROR_BUNDLE, file.string(), args..., "; copy or export the bundle again");
}

// Returns the message without libtorch's stack trace.
inline const char* get_message(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error ? torch_error->what_without_backtrace() : error.what();
}

template <typename... Args>
void require_input(bool condition, const Args&... args) {
  if (!condition) throw Error(BOXRT_ERROR_INPUT, args...);
}

}  // namespace boxrt

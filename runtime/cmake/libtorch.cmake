# Defines libtorch_root and the target boxrt::libtorch.
#
# With a CUDA build of libtorch, such as PyPI's, find_package(Torch) fails unless the CUDA toolkit
# is installed. This library has no CUDA code, so it needs only libtorch's headers and binaries.

find_path(Torch_DIR TorchConfig.cmake PATH_SUFFIXES Torch share/cmake/Torch)
if(NOT Torch_DIR)
  message(FATAL_ERROR "libtorch was not found. Set CMAKE_PREFIX_PATH to its directory, or to the "
                      "value of torch.utils.cmake_prefix_path.")
endif()
get_filename_component(libtorch_root "${Torch_DIR}/../../.." ABSOLUTE)

include("${Torch_DIR}/TorchConfigVersion.cmake")
if(PACKAGE_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "${libtorch_root} is libtorch ${PACKAGE_VERSION}; boxrt needs 2.11 or newer.")
endif()

add_library(boxrt::libtorch INTERFACE IMPORTED)
target_include_directories(boxrt::libtorch INTERFACE
  "${libtorch_root}/include" "${libtorch_root}/include/torch/csrc/api/include")
# No symbol of libtorch.so is referenced, but it loads the CUDA backend if there is one.
target_link_libraries(boxrt::libtorch INTERFACE
  -Wl,--push-state,--no-as-needed "${libtorch_root}/lib/libtorch.so" -Wl,--pop-state
  "${libtorch_root}/lib/libtorch_cpu.so" "${libtorch_root}/lib/libc10.so")

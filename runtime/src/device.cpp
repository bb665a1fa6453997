#include "device.h"

#include <ATen/Version.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/util/StringUtil.h>
#include <dlfcn.h>

#include <algorithm>

#include "error.h"

namespace boxrt {
namespace {

// Queries the driver through dlopen, so that the library builds without the CUDA headers.
std::string get_gpu_target(int index) {
  constexpr int kMajor = 75, kMinor = 76;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  const auto call_driver = [](const char* name, auto... arguments) {
    void* const function = driver ? dlsym(driver, name) : nullptr;
    if (!function || reinterpret_cast<int (*)(decltype(arguments)...)>(function)(arguments...)) {
      throw Error(BOXRT_ERROR_DEVICE, "the NVIDIA driver failed in ", name);
    }
  };
  int device = 0, major = 0, minor = 0;
  call_driver("cuInit", 0u);
  call_driver("cuDeviceGet", &device, index);
  call_driver("cuDeviceGetAttribute", &major, kMajor, device);
  call_driver("cuDeviceGetAttribute", &minor, kMinor, device);
  return c10::str("sm", major, minor);
}

void require_target(const Plan& plan, const std::string& actual_target) {
  if (std::ranges::find(plan.targets, actual_target) == plan.targets.end()) {
    throw Error(BOXRT_ERROR_DEVICE, "the bundle was built for ", c10::Join(", ", plan.targets),
                ", and this hardware is ", actual_target, "; export a bundle for it");
  }
}

}  // namespace

c10::Device resolve_device(const Plan& plan, int32_t gpu) {
  if (!plan.is_cuda) {
    require_input(gpu == 0, "gpu: got ", gpu, ", but the bundle was built for the CPU; pass 0");
    require_target(plan, at::get_cpu_capability());
    return c10::kCPU;
  }
  const int device_count = at::detail::getCUDAHooks().deviceCount();
  if (device_count == 0) {
    throw Error(BOXRT_ERROR_DEVICE, "the bundle was built for a GPU, but libtorch finds none; ",
                "check the driver, and that libtorch is a CUDA build");
  }
  require_input(0 <= gpu && gpu < device_count, "gpu: got ", gpu, ", expected 0 to ",
                device_count - 1);
  require_target(plan, get_gpu_target(gpu));
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(gpu)};
}

}  // namespace boxrt

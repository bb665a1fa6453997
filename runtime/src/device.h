#pragma once

#include <c10/core/Device.h>

#include "plan.h"

namespace boxrt {

// Returns the device to run on. Throws if the bundle was not compiled for that hardware.
c10::Device resolve_device(const Plan& plan, int32_t gpu);

}  // namespace boxrt

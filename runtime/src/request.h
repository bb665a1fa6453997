#pragma once

#include "boxrt.h"
#include "plan.h"

namespace boxrt {

// A validated request, copied into the CPU tensors that the graphs take as inputs.
struct PreparedRequest {
  static PreparedRequest read(const Plan& plan, const boxrt_request& request);

  TensorMap inputs;
  at::Tensor step_table;
};

}  // namespace boxrt

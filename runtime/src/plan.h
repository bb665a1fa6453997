// A bundle's plan.pt, which export/boxrt_export/native/plan.py writes.

#pragma once

#include <ATen/core/Tensor.h>
#include <torch/version.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "boxrt.h"

namespace boxrt {

using TensorMap = std::map<std::string, at::Tensor>;

inline constexpr char kRebuildHint[] =
    "rebuild the bundle with `boxrt export --format native` on PyTorch " TORCH_VERSION;

struct Graph {
  std::filesystem::path file;
  std::vector<std::string> inputs, outputs;
};

struct Plan {
  // Also checks the bundle's files and the libtorch version.
  static Plan read(const std::filesystem::path& directory);

  boxrt_info info;
  bool is_cuda;
  std::vector<std::string> targets;
  int32_t vocabulary_size, start_token, end_token, pad_token;
  std::vector<int32_t> negative_prompt;       // default token ids; empty in older bundles
  std::vector<int64_t> chunk_starts;          // the first frame of each decoded chunk
  std::map<int64_t, at::Tensor> step_tables;  // by step count; rows of timestep, coefficients
  TensorMap tensors;                          // zeros with each tensor's dtype and shape
  std::map<std::string, Graph> graphs;
};

}  // namespace boxrt

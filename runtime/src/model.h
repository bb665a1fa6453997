#pragma once

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <memory>

#include "boxrt.h"
#include "plan.h"

namespace boxrt {

// Thread-safe: it has no per-request state, and each compiled graph serializes its callers.
class Model {
 public:
  Model(const std::filesystem::path& directory, int32_t gpu);

  const boxrt_info& info() const { return plan_.info; }
  void generate(const boxrt_request& request, uint8_t* frames) const;

 private:
  void sample(const at::Tensor& step_table, const boxrt_request& request, TensorMap& values) const;
  at::Tensor decode(TensorMap& values) const;
  // Reads a graph's inputs from `values`, and stores its outputs there.
  void run_graph(const std::string& name, TensorMap& values) const;

  Plan plan_;
  c10::Device device_;
  std::map<std::string, std::unique_ptr<torch::inductor::AOTIModelPackageLoader>> packages_;
};

}  // namespace boxrt

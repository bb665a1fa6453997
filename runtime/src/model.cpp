// The denoising loop. All arithmetic runs inside the exported graphs.

#include "model.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <cstring>

#include "device.h"
#include "error.h"
#include "request.h"

namespace boxrt {

Model::Model(const std::filesystem::path& directory, int32_t gpu)
    : plan_(Plan::read(directory)), device_(resolve_device(plan_, gpu)) {
  const c10::DeviceGuard device_guard(device_);
  for (const auto& [name, graph] : plan_.graphs) {
    try {
      packages_[name] = std::make_unique<torch::inductor::AOTIModelPackageLoader>(
          graph.file, "model", /*run_single_threaded=*/false, /*num_runners=*/1, device_.index());
    } catch (const std::exception& error) {
      throw Error(BOXRT_ERROR_DEVICE, "libtorch cannot load ", graph.file.string(), " (",
                  get_message(error), "). It needs free memory, and a TMPDIR with free space that ",
                  "allows execution; otherwise, ", kRebuildHint);
    }
  }
}

void Model::generate(const boxrt_request& request, uint8_t* frames) const {
  const c10::InferenceMode inference_mode;
  const c10::DeviceGuard device_guard(device_);
  auto [values, step_table] = PreparedRequest::read(plan_, request);
  for (auto& [name, value] : values) value = value.to(device_);

  run_graph("condition", values);
  if (values.contains("image")) run_graph("encode", values);
  sample(step_table.to(device_), request, values);
  const at::Tensor video = decode(values);
  std::memcpy(frames, video.data_ptr(), video.nbytes());
}

void Model::sample(const at::Tensor& step_table, const boxrt_request& request,
                   TensorMap& values) const {
  const int32_t step_count = step_table.size(0) - 1;
  for (int32_t step = 0; step <= step_count; ++step) {
    // Cloned, because the compiled code assumes aligned inputs.
    values["timestep"] = step_table[step].slice(0, 0, 1).clone();
    values["coefficients"] = step_table[step].slice(0, 1).clone();
    if (step > 0) run_graph("step", values);
    run_graph("update", values);
    values["latents"] = values["next_latents"];
    if (step == 0 || !request.on_step) continue;
    if (device_.is_cuda()) values["timestep"].cpu();  // synchronizes with the GPU
    if (request.on_step(request.context, step, step_count)) {
      throw Error(BOXRT_CANCELLED, "cancelled after ", step, " of ", step_count, " steps");
    }
  }
}

at::Tensor Model::decode(TensorMap& values) const {
  const at::Tensor& chunk = plan_.tensors.at("frames");
  at::Tensor video = chunk.new_empty({info().num_frames, info().height, info().width, 3});
  for (const int64_t chunk_start : plan_.chunk_starts) {
    values["frame_latents"] = values["latents"][0]
                                  .narrow(1, chunk_start, chunk.size(0))
                                  .clone(at::MemoryFormat::Contiguous);
    run_graph("decode", values);
    if (!values["frame_means"].isfinite().all().item<bool>()) {
      throw Error(BOXRT_ERROR_GENERATION, "non-finite output: overflow or corrupt weights; ",
                  "try a lower guidance_scale, or a bundle in float32");
    }
    video.narrow(0, chunk_start, chunk.size(0)).copy_(values["frames"]);
  }
  return video;
}

void Model::run_graph(const std::string& name, TensorMap& values) const {
  const Graph& graph = plan_.graphs.at(name);
  std::vector<at::Tensor> inputs;
  for (const std::string& input : graph.inputs) {
    // The compiled code does not validate its inputs, and would return incorrect results.
    const at::Tensor &value = values.at(input), &expected = plan_.tensors.at(input);
    if (value.sizes() != expected.sizes() || value.dtype() != expected.dtype() ||
        !value.is_contiguous()) {
      throw Error(BOXRT_ERROR_BUNDLE, "the bundle's graphs disagree about ", input,
                  ": its shape, dtype or strides do not match plan.pt");
    }
    inputs.push_back(value);
  }
  const std::vector<at::Tensor> outputs = packages_.at(name)->run(inputs);
  for (size_t index = 0; index < outputs.size(); ++index) {
    values[graph.outputs.at(index)] = outputs[index];
  }
}

}  // namespace boxrt

#include "plan.h"

#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/version.h>

#include <fstream>
#include <iterator>

#include "bundle_files.h"
#include "error.h"

namespace boxrt {
namespace {

namespace fs = std::filesystem;
using Dict = c10::impl::GenericDict;

constexpr int64_t kVersion = 1;

Dict read_dict(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  try {
    return torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}}).toGenericDict();
  } catch (const c10::Error&) {
    throw make_bundle_error(path, " is damaged");
  }
}

template <typename Item>
std::vector<Item> to_vector(const c10::IValue& list) {
  std::vector<Item> result;
  for (const auto& item : list.toListRef()) result.push_back(item.to<Item>());
  return result;
}

void require_versions(const Dict& stored) {
  if (const int64_t version = stored.at("version").toInt(); version != kVersion) {
    throw Error(BOXRT_ERROR_BUNDLE, "the bundle has version ", version,
                ", and this library reads version ", kVersion, "; upgrade it");
  }
  const std::vector<int64_t> actual{TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR};
  if (const auto required = to_vector<int64_t>(stored.at("torch")); actual < required) {
    throw Error(BOXRT_ERROR_DEVICE, "the bundle needs libtorch ", required.at(0), ".",
                required.at(1), " or newer, and this library was built with " TORCH_VERSION "; ",
                "upgrade libtorch, or ", kRebuildHint);
  }
}

Graph read_graph(const BundleFiles& files, const Dict& stored) {
  return {files.get_path(stored.at("file").toStringRef()),
          to_vector<std::string>(stored.at("inputs")),
          to_vector<std::string>(stored.at("outputs"))};
}

boxrt_info read_info(const Dict& stored, const TensorMap& tensors) {
  const auto get_size = [&](const char* tensor, int axis) -> int32_t {
    return tensors.at(tensor).size(axis);
  };
  return {
      .width = get_size("image", 1),
      .height = get_size("image", 0),
      .num_frames = get_size("latents", 2),
      .max_objects = tensors.contains("boxes") ? get_size("boxes", 2) : 0,
      .max_tokens = get_size("prompt_ids", 1),
      .num_inference_steps = stored.at("num_inference_steps").to<int32_t>(),
      .guidance_scale = stored.at("guidance_scale").to<float>(),
      .fps = stored.at("fps").to<float>(),
      .frame_bytes = static_cast<size_t>(tensors.at("image").numel()),
  };
}

}  // namespace

Plan Plan::read(const fs::path& directory) {
  const BundleFiles files(directory);
  const Dict stored = read_dict(files.get_path("plan.pt"));
  require_versions(stored);
  Plan plan{};
  for (const auto& item : stored.at("tensors").toGenericDict()) {
    plan.tensors[item.key().toStringRef()] = item.value().toTensor();
  }
  for (const auto& item : stored.at("tables").toGenericDict()) {
    plan.step_tables[item.key().toInt()] = item.value().toTensor();
  }
  for (const auto& item : stored.at("graphs").toGenericDict()) {
    plan.graphs[item.key().toStringRef()] = read_graph(files, item.value().toGenericDict());
  }
  plan.info = read_info(stored, plan.tensors);
  plan.is_cuda = stored.at("device").toStringRef() == "cuda";
  plan.targets = to_vector<std::string>(stored.at("targets"));
  plan.vocabulary_size = stored.at("vocabulary").toInt();
  plan.start_token = stored.at("start_token").toInt();
  plan.end_token = stored.at("end_token").toInt();
  plan.pad_token = stored.at("pad_token").toInt();
  if (stored.contains("negative_prompt")) {
    plan.negative_prompt = to_vector<int32_t>(stored.at("negative_prompt"));
  }
  plan.chunk_starts = to_vector<int64_t>(stored.at("part_starts"));
  return plan;
}

}  // namespace boxrt

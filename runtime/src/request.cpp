#include "request.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <span>

#include "error.h"

namespace boxrt {
namespace {

constexpr float kMaxGuidanceScale = 100;

at::Tensor make_zeros(const Plan& plan, const char* name) {
  return plan.tensors.at(name).clone(at::MemoryFormat::Contiguous);
}

template <typename Item>
std::span<const Item> make_span(const char* field, const Item* items, size_t count) {
  require_input((items == nullptr) == (count == 0), field, ": the pointer is ",
                items ? "set" : "NULL", " and the count is ", count, "; set both or neither");
  return {items, count};
}

at::Tensor read_prompt(const Plan& plan, const char* field, std::span<const int32_t> ids) {
  const int32_t empty_prompt[] = {plan.start_token, plan.end_token};
  if (ids.empty()) ids = empty_prompt;
  require_input(std::ssize(ids) <= plan.info.max_tokens, field, ": got ", ids.size(),
                " tokens, but the maximum is ", plan.info.max_tokens, "; shorten it");
  for (const int32_t id : ids) {
    require_input(0 <= id && id < plan.vocabulary_size, field, ": got token id ", id,
                  ", expected 0 to ", plan.vocabulary_size - 1);
  }
  const bool is_terminated = std::ranges::count(ids, plan.end_token) &&
                             (ids.back() == plan.end_token || ids.back() == plan.pad_token);
  require_input(ids[0] == plan.start_token && is_terminated, field, ": must start with token id ",
                plan.start_token, " and end with ", plan.end_token,
                ", like the output of the bundle's tokenizer");
  at::Tensor padded = make_zeros(plan, "prompt_ids").fill_(plan.pad_token);
  std::ranges::copy(ids, padded.data_ptr<int32_t>());
  return padded;
}

void check_box(const boxrt_box& box, std::span<const boxrt_box> preceding_boxes,
               const std::string& field) {
  require_input(box.kind == BOXRT_BOX_SOFT || box.kind == BOXRT_BOX_HARD, field, ".kind: got ",
                box.kind, "; use BOXRT_BOX_ABSENT, BOXRT_BOX_SOFT or BOXRT_BOX_HARD");
  const auto is_valid_range = [](float low, float high) {
    return 0 <= low && low <= high && high <= 1;
  };
  require_input(is_valid_range(box.x0, box.x1) && is_valid_range(box.y0, box.y1), field, ": got (",
                box.x0, ", ", box.y0, ", ", box.x1, ", ", box.y1,
                "); expected fractions from 0 to 1, with x0 <= x1 and y0 <= y1");
  for (const float channel : box.color) {
    require_input(is_valid_range(channel, channel), field, ".color: got ", channel,
                  "; expected values in 0..1");
  }
  for (const boxrt_box& other : preceding_boxes) {
    require_input(other.kind == BOXRT_BOX_ABSENT || !std::ranges::equal(other.color, box.color),
                  field, ".color: it is already another object's id; use a unique color");
  }
}

void read_boxes(const Plan& plan, std::span<const boxrt_box> boxes, TensorMap& inputs) {
  const size_t frame_count = plan.info.num_frames, slot_count = plan.info.max_objects;
  const size_t object_count = boxes.size() / frame_count;
  if (slot_count == 0) {
    require_input(boxes.empty(),
                  "boxes: the model has no control module, so it does not accept boxes");
    return;
  }
  require_input(boxes.size() % frame_count == 0, "box_count: got ", boxes.size(),
                "; each object needs an entry on each of the ", frame_count, " frames");
  require_input(object_count <= slot_count, "boxes: got ", object_count,
                " objects, but the model has ", slot_count, " slots; remove some");
  auto values = (inputs["boxes"] = make_zeros(plan, "boxes")).accessor<float, 4>()[0];
  auto active = (inputs["active"] = make_zeros(plan, "active")).accessor<bool, 3>()[0];
  for (size_t index = 0; index < boxes.size(); ++index) {
    const boxrt_box& box = boxes[index];
    if (box.kind == BOXRT_BOX_ABSENT) continue;
    const size_t frame = index / object_count, object = index % object_count;
    check_box(box, boxes.subspan(index - object, object),
              c10::str("boxes[", frame, "][", object, "]"));
    const float hard = box.kind == BOXRT_BOX_HARD;
    const auto row = {box.x0,       box.y0,       box.x1,       box.y1,
                      box.color[0], box.color[1], box.color[2], hard};
    std::ranges::copy(row, values[frame][object].data());
    active[frame][object] = true;
  }
}

void read_first_frame(const Plan& plan, std::span<const uint8_t> pixels, TensorMap& inputs) {
  inputs["has_image"] = make_zeros(plan, "has_image").fill_(!pixels.empty());
  if (pixels.empty()) return;
  require_input(pixels.size() == plan.info.frame_bytes, "first_frame_bytes: got ", pixels.size(),
                ", but an RGB frame of ", plan.info.width, "x", plan.info.height, " has ",
                plan.info.frame_bytes);
  std::ranges::copy(pixels, (inputs["image"] = make_zeros(plan, "image")).data_ptr<uint8_t>());
}

void read_guidance(const Plan& plan, const boxrt_request& request, TensorMap& inputs) {
  const float scale = request.guidance_scale ? request.guidance_scale : plan.info.guidance_scale;
  auto negative =
      make_span("negative_prompt", request.negative_prompt, request.negative_prompt_length);
  const bool has_negative_branch = plan.tensors.contains("negative_ids");
  require_input(1 <= scale && scale <= kMaxGuidanceScale, "guidance_scale: got ", scale,
                "; it must be from 1 to ", kMaxGuidanceScale);
  require_input(has_negative_branch || scale == 1, "guidance_scale: got ", scale,
                ", but the bundle has no negative branch; use 1, or export another bundle");
  require_input(
      negative.empty() || scale != 1,
      "negative_prompt: it has no effect at a guidance_scale of 1; increase guidance_scale");
  inputs["guidance"] = make_zeros(plan, "guidance").fill_(scale);
  if (negative.empty()) negative = plan.negative_prompt;
  if (has_negative_branch) inputs["negative_ids"] = read_prompt(plan, "negative_prompt", negative);
}

at::Tensor find_step_table(const Plan& plan, int32_t step_count) {
  const auto found = plan.step_tables.find(step_count ? step_count : plan.info.num_inference_steps);
  require_input(found != plan.step_tables.end(),
                "num_inference_steps: the bundle has no table for ", step_count,
                "; use a count from 1 to 100, or export with this one as the default");
  return found->second;
}

}  // namespace

PreparedRequest PreparedRequest::read(const Plan& plan, const boxrt_request& request) {
  require_input(request.struct_size == sizeof request, "struct_size: got ", request.struct_size,
                ", expected ", sizeof request, "; initialize with BOXRT_REQUEST_INIT");
  TensorMap inputs;
  inputs["prompt_ids"] =
      read_prompt(plan, "prompt", make_span("prompt", request.prompt, request.prompt_length));
  read_guidance(plan, request, inputs);
  read_boxes(plan, make_span("boxes", request.boxes, request.box_count), inputs);
  read_first_frame(plan, make_span("first_frame", request.first_frame, request.first_frame_bytes),
                   inputs);
  inputs["noise"] =
      make_zeros(plan, "noise").normal_(0, 1, at::detail::createCPUGenerator(request.seed));
  inputs["latents"] = inputs["noise"];
  // Placeholders: the first update has no prediction, and a request may have no first frame.
  for (const char* name : {"prediction", "image_latent"}) inputs[name] = make_zeros(plan, name);
  return {inputs, find_step_table(plan, request.num_inference_steps)};
}

}  // namespace boxrt

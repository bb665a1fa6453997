"""The U-Net family's descriptor, and its conversion of requests into `ConditioningInputs`."""

from dataclasses import dataclass

import torch
from diffusers import DDIMScheduler

from boxrt.control.background import apply_static_background
from boxrt.control.drag import apply_drag
from boxrt.control.inputs import ControlContext, ControlInputs
from boxrt.control.phrase import apply_phrase
from boxrt.families.unet3d.adapter_control import apply_boximator, apply_lvd, is_module_skipped
from boxrt.families.unet3d.adapters import AdapterConfig
from boxrt.families.unet3d.boximator import ControlConfig
from boxrt.families.unet3d.scheduler import DiffusionSchedule
from boxrt.families.unet3d.tokenizer import PromptTokenizer
from boxrt.generation_config import GenerationConfig
from boxrt.hub.descriptor import LatentGeometry, ModelDescriptor
from boxrt.sampling.constraints import FrameConstraint
from boxrt.sampling.solver import draw_noise
from boxrt_kernels.regions import MAX_OBJECTS


def create_descriptor(
    name: str,
    defaults: GenerationConfig,
    geometry: LatentGeometry,
    adapter: AdapterConfig | None,
    *,
    requires_first_frame: bool = False,
    supports_phrase: bool = True,
    fixed_batch_size: int | None = None,
) -> ModelDescriptor:
    return ModelDescriptor(
        name,
        defaults,
        geometry,
        samplers=("ddim", "dpmsolver++", "lcm"),
        control_methods=("adapter", "phrase", "drag"),
        adapter=adapter.describe() if adapter else None,
        max_phrase_objects=MAX_OBJECTS if supports_phrase else 0,
        requires_first_frame=requires_first_frame,
        fixed_batch_size=fixed_batch_size,
    )


@dataclass(frozen=True)
class UNetPreprocessor:
    descriptor: ModelDescriptor
    prompt_tokenizer: PromptTokenizer
    scheduler: DDIMScheduler
    control: AdapterConfig | None

    @property
    def defaults(self) -> GenerationConfig:
        return self.descriptor.defaults

    @property
    def noise_schedule(self) -> DiffusionSchedule:
        return DiffusionSchedule(self.scheduler)

    @property
    def keeps_first_frame_clean(self) -> bool:
        return isinstance(self.control, ControlConfig) and self.control.first_frame == "clean"

    def prepare_inputs(self, context: ControlContext) -> ControlInputs:
        # The prompt is first, because the control methods assume that it fits the tokenizer.
        inputs = self._tokenize_prompts(context)
        if isinstance(self.control, ControlConfig):
            inputs |= apply_boximator(context, self.control)
        elif self.control and "adapter" in context.methods:
            inputs |= apply_lvd(context, self.control.slots, self.prompt_tokenizer)
        if "phrase" in context.methods:
            inputs |= apply_phrase(context, self.prompt_tokenizer)
        if "drag" in context.methods:
            inputs |= apply_drag(context)
        if context.request.options.get("background") == "static":
            assert inputs.boxes is not None
            inputs |= apply_static_background(context, inputs.boxes)
        if context.last_frame is not None:
            inputs |= ControlInputs(constraints=(FrameConstraint(context.last_frame, -1),))
        return inputs | self._prepare_first_frame(context)

    def _tokenize_prompts(self, context: ControlContext) -> ControlInputs:
        tokenize, settings = self.prompt_tokenizer.tokenize, context.settings
        tensors = {"prompt_ids": tokenize(context.request.prompt)}
        if settings.guided:
            tensors["negative_ids"] = tokenize(settings.negative_prompt, "negative_prompt")
        return ControlInputs(tensors=tensors)

    def _prepare_first_frame(self, context: ControlContext) -> ControlInputs:
        """I2VGen-XL takes the first frame as an input. For the others it is a constraint."""
        image, settings = context.first_frame, context.settings
        if image is None:
            return ControlInputs()
        if not self.descriptor.requires_first_frame:
            module = self.control
            is_skipped = isinstance(module, ControlConfig) and is_module_skipped(context, module)
            is_clean = self.keeps_first_frame_clean and not is_skipped
            return ControlInputs(constraints=(FrameConstraint(image, 0, is_clean),))
        channels, _, height, width = self.descriptor.geometry.get_latent_shape(settings)
        tensors = {
            "first_frame": torch.tensor(image),
            "first_frame_noise": draw_noise((channels, height, width), context.generator),
            "frame_positions": torch.linspace(0, 1, settings.num_frames, dtype=torch.float32),
            "fps": torch.tensor([settings.fps], dtype=torch.float32),
        }
        return ControlInputs(tensors=tensors, shared_values=(settings.fps,))

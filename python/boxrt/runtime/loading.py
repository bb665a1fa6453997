"""`boxrt.load` and `boxrt.generate`."""

from threading import Lock
from typing import Unpack

import torch

from boxrt.backends.host_state import use_default_settings
from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.bundle.directory import Bundle
from boxrt.bundle.loading import load_bundle_runner, resolve_bundle_config
from boxrt.errors import ModelError, translate_allocation_errors
from boxrt.families.base import FamilyCheckpoint
from boxrt.families.registry import find_checkpoint
from boxrt.files import StrPath
from boxrt.hub import DEFAULT_MODEL
from boxrt.hub.weights_spec import WeightsSpec
from boxrt.media import ImageSource
from boxrt.options import Options
from boxrt.request import Request, Video
from boxrt.runtime.prepared_request import resolve_request
from boxrt.runtime.process_local import ProcessLocal
from boxrt.runtime.runtime import Runtime
from boxrt.scene import Boxes

_cached_runtime: dict[object, Runtime] = {}  # at most one entry
_cache_lock = ProcessLocal(Lock)


def load(
    model: StrPath = DEFAULT_MODEL,
    *,
    adapter: StrPath | None = None,
    lora: StrPath | None = None,
    lora_scale: float | None = None,
    device: str | torch.device | None = None,
    backend: str = "auto",
    dtype: str | torch.dtype | None = None,
    attention: str = "sdpa",
) -> Runtime:
    """Load a model for repeated generation.

    Args:
        model: "modelscope-lvd", "modelscope", "zeroscope-lvd", "zeroscope", "i2vgen-xl" or the
            bundled "shapes"; a diffusers pipeline's directory or Hub id; or a bundle's directory.
        adapter: The directory or Hub id of a Boximator control module, in place of the model's own.
        lora: A LoRA to merge in: a name such as "mcm-laion", a file, a directory or a Hub id.
        lora_scale: Its strength, by default 1.
        device: By default the GPU, if there is one.
        backend: "triton", "torch", "reference", or "auto" for the fastest that works. A bundle
            runs on "onnxruntime", "tensorrt" or "native", according to its format.
        dtype: By default float16 on a GPU and float32 on the CPU.
        attention: "sdpa", or "xformers" for the torch backend.
    """
    weights = WeightsSpec(model, adapter, lora, lora_scale).validate()
    bundle, runtime_config = _resolve_config(weights, device, dtype, backend, attention)
    return _create_runtime(bundle or find_checkpoint(weights), runtime_config, weights)


def generate(
    prompt: str,
    boxes: Boxes | None = None,
    first_frame: ImageSource | None = None,
    *,
    model: StrPath = DEFAULT_MODEL,
    adapter: StrPath | None = None,
    lora: StrPath | None = None,
    lora_scale: float | None = None,
    device: str | torch.device | None = None,
    backend: str = "auto",
    dtype: str | torch.dtype | None = None,
    attention: str = "sdpa",
    **options: Unpack[Options],
) -> Video:
    """Generate a video whose objects follow `boxes`. The model stays loaded for the next call.

    Args:
        prompt: What the video shows.
        boxes: A `Scene`, a scene file's path, or a list with a `Track` or a dict for each object.
            A dict maps frames (-1 is the last) to (x0, y0, x1, y1), as fractions of the frame.
        first_frame: The image that the video starts from: a path, a PIL image or a uint8 array.
        model: This and the next seven keywords are those of `load`.
        **options: `seed`, `negative_prompt`, `sampler`, `num_inference_steps`, `guidance_scale`,
            `num_frames`, `width`, `height`, `fps`, `latents`, `last_frame`, `background`,
            `control`, `phrase_share`, `adapter_step_fraction`, `score`, `best_of`, `preset`,
            `on_step` and `cancel`.
    """
    request = Request(prompt, boxes, first_frame, **options)
    weights = WeightsSpec(model, adapter, lora, lora_scale)
    runtime = load_cached(request, weights, device, dtype, backend, attention)
    return runtime.generate_batch([request])[0]


def load_cached(
    request: Request,
    weights: WeightsSpec,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    backend: str,
    attention: str,
) -> Runtime:
    """Reuse the last runtime if it matches. An invalid `request` fails before any download."""
    weights = weights.validate()
    bundle, runtime_config = _resolve_config(weights, device, dtype, backend, attention)
    key = weights.compute_cache_key(), runtime_config
    with _cache_lock.get():
        if key not in _cached_runtime:
            source = bundle or find_checkpoint(weights)
            if not isinstance(source, Bundle) and (descriptor := source.describe()):
                resolve_request(descriptor, request)
            _cached_runtime.clear()
            _cached_runtime[key] = _create_runtime(source, runtime_config, weights)
        return _cached_runtime[key]


def _resolve_config(
    weights: WeightsSpec,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    backend: str,
    attention: str,
) -> tuple[Bundle | None, RuntimeConfig]:
    if bundle := Bundle.find(weights.model):
        weights.require_model_only()
        return bundle, resolve_bundle_config(bundle, device, dtype, backend, attention)
    return None, RuntimeConfig.resolve(device, dtype, backend, attention)


@use_default_settings()
@translate_allocation_errors(ModelError, "loading the model", "free some, or use the dtype float16")
def _create_runtime(
    source: FamilyCheckpoint | Bundle, runtime_config: RuntimeConfig, weights: WeightsSpec
) -> Runtime:
    if isinstance(source, Bundle):
        runner = load_bundle_runner(source, runtime_config)
        return Runtime(source.load_preprocessor(), runner, runtime_config, weights)
    model = source.load(runtime_config.dtype)
    return Runtime(model.preprocessor, model.create_runner(runtime_config), runtime_config, weights)

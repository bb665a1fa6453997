"""Resolves a request's options against a model's defaults and limits."""

import logging
import math
from typing import cast

from boxrt.errors import InputError
from boxrt.generation_config import GenerationConfig
from boxrt.hub.descriptor import ModelDescriptor
from boxrt.options import Options
from boxrt.validation import require_one_of, translate_validation_errors

_MAX_SIDE_RATIO = 1.4  # to a trained size; `shapes` draws duplicate objects at 1.5

_logger = logging.getLogger(__name__)


def resolve_settings(
    model: ModelDescriptor,
    options: Options,
    image_size: tuple[int, int] | None = None,
    latent_shape: tuple[int, ...] | None = None,
) -> GenerationConfig:
    """`latent_shape` is that of the request's initial noise, which implies the video's size."""
    if latent_shape is not None:
        options = cast(Options, model.geometry.get_video_size(latent_shape) | options)
    values = apply_options(model.defaults, options, image_size).model_dump()
    with translate_validation_errors("latents"):  # the other values are already validated
        settings = GenerationConfig.model_validate(values)
    if model.fixed_batch_size is not None:
        _require_exported_shape(model, settings)
    require_one_of("sampler", settings.sampler, model.samplers)
    if not settings.guided and options.get("negative_prompt"):
        raise InputError(
            "negative_prompt: it has no effect at a guidance_scale of 1, which is the default for "
            "few-step weights; raise guidance_scale, or omit negative_prompt"
        )
    if settings.sampler == "lcm" and (preset := options.get("preset", "exact")) != "exact":
        raise InputError(
            f"preset: {preset!r} extrapolates steps, but lcm draws new noise at each; omit preset"
        )
    model.geometry.validate_size(settings)
    expected = model.geometry.get_latent_shape(settings)
    if latent_shape not in (None, expected):
        raise InputError(f"latents: got {[1, *(latent_shape or ())]}; expected {[1, *expected]}")
    return settings


def apply_options(
    defaults: GenerationConfig, options: Options, image_size: tuple[int, int] | None
) -> GenerationConfig:
    """With no width or height, the size is the trained one nearest to the image's aspect ratio."""
    values = {name: value for name, value in options.items() if name in type(defaults).model_fields}
    if image_size and not values.keys() & {"width", "height"}:
        aspect_ratio = image_size[0] / image_size[1]
        values["width"], values["height"] = min(
            _list_trained_sizes(defaults),
            key=lambda size: abs(math.log(size[0] / size[1] / aspect_ratio)),
        )
    if options.get("control") == "adapter":
        values["hard_interpolation"] = False
    return defaults.model_copy(update=values)


def warn_about_untrained_size(model: ModelDescriptor, settings: GenerationConfig) -> None:
    sizes = _list_trained_sizes(model.defaults)
    ratios = ((settings.width / width, settings.height / height) for width, height in sizes)
    if all(max(x, y, 1 / x, 1 / y) > _MAX_SIDE_RATIO for x, y in ratios):
        _logger.warning(
            "%r was trained for %s, so at %dx%d it may duplicate or distort objects",
            model.name,
            " and ".join(f"{width}x{height}" for width, height in sizes),
            settings.width,
            settings.height,
        )


def _list_trained_sizes(defaults: GenerationConfig) -> list[tuple[int, int]]:
    return [(defaults.width, defaults.height), *defaults.other_sizes]


def _require_exported_shape(model: ModelDescriptor, settings: GenerationConfig) -> None:
    exported = model.defaults
    for name in ("width", "height", "num_frames"):
        if (actual := getattr(settings, name)) != getattr(exported, name):
            raise InputError(
                f"{name}: got {actual}, but the bundle {model.name!r} generates only "
                f"{exported.num_frames} frames of {exported.width}x{exported.height}; "
                "request that size, or export another bundle"
            )
    if settings.guided and not exported.guided:
        raise InputError(
            f"guidance_scale: got {settings.guidance_scale:g}, but the bundle {model.name!r} was "
            "exported with no negative branch; use 1, or export another bundle"
        )

"""One step of a model's own weights through the engine and through diffusers, compared."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.base import FamilyModel
from boxrt.options import ControlMethod, Options
from boxrt.runtime.dummy_inputs import list_step_variants, prepare_dummy_request, run_dummy_step
from boxrt.runtime.runtime import translate_errors

# Relative errors: several times what rounding gives. On a GPU, cuDNN rounds float32 to TF32.
_BOUNDS = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_BOUND_ON_A_CPU = 1e-4  # in float32
_ROUNDING_SPREAD = 3  # a step with boxes may round this much worse than one without
_FRAMES = 4  # enough for the temporal layers, and diffusers' pass fits on a small card


@dataclass(frozen=True)
class Comparison:
    route: ControlMethod | None
    error: float
    bound: float
    effect: float  # how far the boxes move diffusers' step

    @property
    def agrees(self) -> bool:
        return self.error <= self.bound  # which NaN is not


def compare_with_reference(
    source: FamilyModel, runtime_config: RuntimeConfig, size: Options
) -> list[Comparison]:
    """With no boxes, and for each route that acts inside the U-Net. Moves `source`'s networks."""
    routes = list_step_variants(source.preprocessor.descriptor)
    given = size | {"num_frames": size.get("num_frames") or _FRAMES}
    clips = [prepare_dummy_request(source.preprocessor, route, **given) for route in routes]

    def steps(runtime_config: RuntimeConfig) -> list[Tensor]:
        networks = source.create_runner(runtime_config)
        return [run_dummy_step(networks, [clip], runtime_config) for clip in clips]

    # The engine first: it is gone before the reference moves the U-Net's own weights to the card.
    with torch.no_grad(), runtime_config.device_context(), translate_errors(runtime_config):
        got = steps(replace(runtime_config, is_backend_explicit=True))
        expected = steps(replace(runtime_config, backend="reference"))
    exact = runtime_config.dtype == torch.float32 and runtime_config.device.type == "cpu"
    bound = _BOUND_ON_A_CPU if exact else _BOUNDS[runtime_config.dtype]
    rounding, comparisons = _distance(got[-1], expected[-1]), []
    for route, own, theirs in zip(routes, got, expected, strict=True):
        effect = _distance(theirs, expected[-1])
        # An engine that dropped the boxes would be off by just their effect, which may be small.
        own_bound = min(bound, max(effect / 2, _ROUNDING_SPREAD * rounding))
        comparisons.append(
            Comparison(route, _distance(own, theirs), own_bound if route else bound, effect)
        )
    return comparisons


def _distance(got: Tensor, expected: Tensor) -> float:
    return float((got - expected).norm() / expected.norm())

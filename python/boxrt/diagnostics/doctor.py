"""`boxrt doctor`: what this system has, and whether boxrt gives the right results on it."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Literal

import torch

import boxrt
from boxrt.backends.runtime_config import (
    RuntimeConfig,
    get_device_target,
    get_dtype_name,
    resolve_device,
)
from boxrt.bundle.directory import Bundle
from boxrt.bundle.loading import load_bundle_runner, resolve_bundle_config
from boxrt.bundle.onnxruntime import get_cuda_unavailable_reason
from boxrt.diagnostics.verify import Comparison, compare_with_reference
from boxrt.errors import BackendError, BoxrtError, InputError
from boxrt.families.registry import find_checkpoint
from boxrt.hub.weights_spec import WeightsSpec
from boxrt.options import Options

_LIBRARIES = "torch", "triton", "diffusers", "transformers", "peft"
_FOR_BUNDLES = {
    "onnxruntime": ("onnxruntime-gpu", "onnxruntime"),
    "tensorrt": ("tensorrt", "tensorrt-rtx"),
}


@dataclass(frozen=True)
class CheckResult:
    subject: str
    detail: str
    verdict: Literal["", "ok", "absent", "FAILED"] = ""

    def __str__(self) -> str:
        return f"{self.subject:<14}{self.verdict + ': ' if self.verdict else ''}{self.detail}"


def run_checks(
    recipe: WeightsSpec | None, size: Options, device: str | None, dtype: str | None, backend: str
) -> Iterator[CheckResult]:
    """As they come, since the checks take a while."""
    yield from _describe_system(device)
    if recipe is None:
        yield from _check_backends(device, dtype)
    elif bundle := Bundle.find(recipe.model):
        recipe.require_model_only()
        if size:
            raise InputError(f"{next(iter(size))}: a bundle has one size; leave it out")
        runtime_config = resolve_bundle_config(bundle, device, dtype, backend)
        load_bundle_runner(bundle, runtime_config, afresh=True)
        yield CheckResult(
            runtime_config.backend, f"it repeats its sample on {runtime_config.device}", "ok"
        )
    else:
        yield from _check_model(recipe, RuntimeConfig.resolve(device, dtype, backend), size)


def _describe_system(device: str | None) -> Iterator[CheckResult]:
    chosen = resolve_device(device)
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield CheckResult("boxrt", f"{boxrt.__version__}, {system}")
    yield CheckResult("libraries", _installed(*_LIBRARIES))
    if chosen.type != "cuda":
        yield CheckResult("device", f"{chosen}, {get_device_target(chosen)}{_why_no_card()}")
        return
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info(chosen))
    yield CheckResult(
        "device",
        f"{torch.cuda.get_device_name(chosen)}, {get_device_target(chosen)}, "
        f"{free:.1f} of {total:.1f} GiB free, CUDA {torch.version.cuda}",
    )


def _check_backends(device: str | None, dtype: str | None) -> Iterator[CheckResult]:
    """Each runs the bundled model. Those of bundles can be tried only on an exported one."""
    for backend in ("triton", "torch"):
        try:
            runtime_config = RuntimeConfig.resolve(device, dtype, backend)
        except BackendError as error:
            yield CheckResult(backend, str(error), "absent")
        else:
            yield _judge(backend, partial(_compare_shapes, runtime_config))
    for backend, packages in _FOR_BUNDLES.items():
        if not (found := _installed(*packages)):
            yield CheckResult(backend, "its extra is not installed", "absent")
        elif (
            backend == "onnxruntime"
            and resolve_device(device).type == "cuda"
            and get_cuda_unavailable_reason()
        ):
            yield CheckResult(backend, f"{found}, for the CPU only")
        else:
            yield CheckResult(backend, f"{found}; give a bundle as --model to try it")


def _check_model(
    recipe: WeightsSpec, runtime_config: RuntimeConfig, size: Options
) -> Iterator[CheckResult]:
    if runtime_config.backend == "reference":
        raise InputError("backend: 'reference' is what the check compares with; name another")
    source = find_checkpoint(recipe).load(runtime_config.dtype)
    yield CheckResult(
        "model",
        f"{recipe.model}, {runtime_config.backend} in {get_dtype_name(runtime_config.dtype)}",
    )
    for comparison in compare_with_reference(source, runtime_config, size):
        yield _report(comparison.route or "no boxes", comparison)


def _compare_shapes(runtime_config: RuntimeConfig) -> list[Comparison]:
    source = find_checkpoint(WeightsSpec("shapes")).load(runtime_config.dtype)
    return compare_with_reference(source, runtime_config, {})


def _judge(subject: str, compare: Callable[[], list[Comparison]]) -> CheckResult:
    try:
        comparisons = compare()
    except (BoxrtError, RuntimeError) as error:
        return CheckResult(subject, str(error).partition("\n")[0], "FAILED")
    return _report(subject, max(comparisons, key=lambda one: (not one.agrees, one.error)))


def _report(subject: str, comparison: Comparison) -> CheckResult:
    detail = f"a step is {comparison.error:.1e} from diffusers' ({comparison.bound:.0e} may pass)"
    if subject == comparison.route:
        detail += f"; the boxes change it by {comparison.effect:.1e}"
    return CheckResult(subject, detail, "ok" if comparison.agrees else "FAILED")


def _installed(*packages: str) -> str:
    found = []
    for package in packages:
        try:
            found.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return ", ".join(found)


def _why_no_card() -> str:
    if torch.cuda.is_available():
        return ""
    return "; no GPU is visible" if torch.version.cuda else "; this PyTorch is built without CUDA"

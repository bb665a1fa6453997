"""Flags, model loading and output for the benchmarks that are stages of the GPU report."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypedDict
from unittest import mock

import torch
from huggingface_hub import try_to_load_from_cache

from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.files import atomic_write, check_writable
from boxrt.generation_config import GenerationConfig
from boxrt.hub.registry import MODELS
from boxrt_kernels import ops
from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.op import LIBRARY, Op
from gpu_report import STARTED_EARLY_VARIABLE
from random_model import attach_random_control, random_model

CPU_NOTICE = "No GPU: this is a run on the CPU, and says nothing about speed on a GPU."
STARTED_EARLY = STARTED_EARLY_VARIABLE in os.environ


class Size(TypedDict):
    width: int
    height: int
    num_frames: int


def create_parser(description: str | None) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument("--model", help="a name, directory or Hub id to use instead")
    parser.add_argument("--device")
    for flag in ("--width", "--height", "--frames"):
        parser.add_argument(flag, type=int, help="defaults to the model's setting")
    parser.add_argument("--clips", type=int, default=1, help="the batch size")
    parser.add_argument("--json", type=check_writable, help="also write the results to this file")
    return parser


def get_size(args: Namespace, source: SourceModel) -> Size:
    return {
        "width": args.width or source.defaults.width,
        "height": args.height or source.defaults.height,
        "num_frames": args.frames or source.defaults.num_frames,
    }


def load_model(name: str | None, runtime_config: RuntimeConfig) -> SourceModel:
    """Load on the CPU, with box layers. The default is ModelScope's size on a GPU, else small."""
    on_gpu = runtime_config.device.type == "cuda"
    weights = "unet/diffusion_pytorch_model.fp16.safetensors"
    repository = MODELS["modelscope"].repository
    if name is None and on_gpu and isinstance(try_to_load_from_cache(repository, weights), str):
        name = repository
    if name is not None:
        source = attach_random_control(Checkpoint.find(name).load(runtime_config.dtype))
    elif on_gpu:
        with runtime_config.device, _set_default_dtype(runtime_config.dtype):
            source = random_model("modelscope")
    else:
        defaults = GenerationConfig(width=128, height=128, num_inference_steps=10)
        source = replace(random_model("small"), defaults=defaults)
    for network in source.networks.values():
        torch.nn.Module.to(network, "cpu", runtime_config.dtype)
    torch.cuda.empty_cache()
    return source


@contextmanager
def _set_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@contextmanager
def use_kernels(runtime_config: RuntimeConfig) -> Iterator[GpuInfo]:
    """Yields the GPU. On a CPU, each op's only variant is its PyTorch implementation."""

    def remove_kernels(op: Op[...]) -> Op[...]:
        return replace(
            op,
            launch=lambda variant, *args, **kwargs: op.run_torch(*args, **kwargs),
            variants=lambda *args, **kwargs: [LIBRARY],
        )

    with torch.inference_mode(), runtime_config.device_context():
        if runtime_config.device.type == "cuda":
            yield GpuInfo.from_device(runtime_config.device)
            return
        print(CPU_NOTICE)
        replacements = {name: remove_kernels(getattr(ops, name)) for name in ops.__all__}
        with mock.patch.dict(vars(ops), replacements):
            yield GpuInfo("CPU", sm=0)


def wait_for_earlier_stages() -> None:
    """Call before any timing. The report closes stdin once the earlier stages have finished."""
    if STARTED_EARLY:
        sys.stdin.read()


def write_json(path: Path | None, results: object) -> None:
    if path is not None:
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(json.dumps(results, indent=2))

"""Creates the U-Net's backend and the VAE's decoder for a runtime config."""

import warnings
from collections import deque
from functools import partial

from torch import Tensor, nn

from boxrt.backends.cuda_graphs import MAX_GRAPHS, Capture, CudaCapture, GraphedStep
from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.unet3d.engine import Engine, StepConditioning, get_unsupported_reason, lower
from boxrt.families.unet3d.engine.backend import EngineBackend
from boxrt.families.unet3d.engine.decoder import Decoder, lower_decoder
from boxrt.families.unet3d.reference import ReferenceBackend
from boxrt.families.unet3d.runner import Backend
from boxrt.families.unet3d.vae import Decode
from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.launch import compile_only
from boxrt_kernels.op import run_torch_op
from boxrt_kernels.sdpa import run_torch_op_with_xformers
from boxrt_kernels.tuning import KernelRunner


def create_backend(unet: nn.Module, runtime_config: RuntimeConfig) -> Backend:
    name, device, dtype = runtime_config.backend, runtime_config.device, runtime_config.dtype
    if not runtime_config.is_backend_explicit and (reason := get_unsupported_reason(unet)):
        warnings.warn(f"running on the slow reference backend: {reason}", stacklevel=1)
        name = "reference"
    if name == "reference":
        return ReferenceBackend(runtime_config.move_to_device(unet))
    engine = lower(unet, device, dtype)
    if name == "triton":
        with runtime_config.device_context():
            return create_triton_backend(engine, GpuInfo.from_device(device), CudaCapture())
    run = run_torch_op_with_xformers if runtime_config.attention == "xformers" else run_torch_op
    return EngineBackend.eager(name, engine, run)


def create_triton_backend(engine: Engine, gpu: GpuInfo, capture: Capture) -> Backend:
    run = KernelRunner(gpu)

    def warm_up(latents: Tensor, time_embedding: Tensor, conditioning: StepConditioning) -> Tensor:
        compile_only(
            partial(engine.step, run.launch_unchecked, latents, time_embedding, conditioning)
        )
        return engine.step(run, latents, time_embedding, conditioning)

    return EngineBackend("triton", engine, GraphedStep(partial(engine.step, run), warm_up, capture))


def create_decoder(vae: nn.Module, runtime_config: RuntimeConfig) -> Decode | None:
    """Return the VAE's decoder on the Triton kernels, or None if they do not support it."""
    decoder = lower_decoder(vae, runtime_config.device, runtime_config.dtype)
    return (
        create_triton_decoder(decoder, GpuInfo.from_device(runtime_config.device))
        if decoder
        else None
    )


def create_triton_decoder(decoder: Decoder, gpu: GpuInfo) -> Decode:
    """It needs no CUDA graph, because its kernels run long enough to hide launch overhead."""
    run, compiled = KernelRunner(gpu), deque[object](maxlen=MAX_GRAPHS)

    def decode(latents: Tensor) -> Tensor:
        if latents.shape not in compiled:
            compile_only(partial(decoder, run.launch_unchecked, latents))
            compiled.append(latents.shape)
        return decoder(run, latents)

    return decode

"""Compiles the kernels for absent GPUs, and prints a JSON line of resource usage for each GPU.

    python -m support.compile_for defaults|everything SM...

It runs in a separate process, because Triton cannot compile in interpreter mode.
"""

import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from boxrt.families.unet3d.boximator import ControlConfig
from boxrt.families.unet3d.conditioning import Conditioning
from boxrt.families.unet3d.engine import lower
from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.launch import compile_only
from boxrt_kernels.op import LIBRARY
from random_model import create_random_unet
from support import operands
from support.op_cases import CASES

META = torch.device("meta")


@cache
def create_engine(dtype, **config):
    return lower(create_random_unet(ControlConfig(), **config)[0], META, dtype)


def run_modelscope_step(run, dtype, size, **config):
    engine = create_engine(dtype, **config)
    text, boxes = torch.empty(2, 77, 1024), torch.empty(2, size[0], 8, 1024)
    conditioning = engine.encode_conditioning(Conditioning(text.to(dtype), boxes.to(dtype)))
    engine.step(
        run, torch.empty(1, 4, *size), engine.embed_timesteps(torch.zeros(1))[0], conditioning
    )


def run_ragged_cases(run, dtype):
    for case in CASES.values():
        run(*operands.moved(case(operands.plain), dtype, META))


def describe_kernel(kernel):
    dots = re.findall(r"warp_group_dot .* : (\S+)", kernel.asm["ttgir"])
    with NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    return {
        "capped": kernel.metadata.maxnreg is not None,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "tma": "cp.async.bulk.tensor" in kernel.asm["ptx"],
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "register_dots": sum(operand.startswith("tensor") for operand in dots),
    }


def compile_kernels(sm, everything):
    gpu = GpuInfo("absent", sm)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: sm,  # Triton keeps one target for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", sm, 32),
        )
    )

    def create_launcher(select_variants):
        def run(op, *args, **kwargs):
            variants = select_variants(op.variants(gpu, *args, **kwargs))
            return [op.launch(variant, *args, **kwargs) for variant in variants][0]  # noqa: RUF015

        return run

    default, all_variants = create_launcher(lambda variants: variants[:1]), create_launcher(list)
    first_kernel = create_launcher(lambda variants: [v for v in variants if v != LIBRARY][:1])

    def launch_all():
        run_modelscope_step(default, torch.float16, (16, 32, 32))
        if everything:
            run_modelscope_step(all_variants, torch.float16, (16, 32, 32))
            run_modelscope_step(default, torch.bfloat16, (17, 27, 48))
            run_modelscope_step(default, torch.float32, (24, 40, 72))
            for dtype in (torch.float16, torch.float32):
                wide = {"attention_head_dim": 128, "block_out_channels": (256, 256, 512, 512)}
                run_modelscope_step(default, dtype, (1, 32, 32), **wide)
                run_ragged_cases(first_kernel, dtype)
        else:
            run_ragged_cases(first_kernel, torch.float16)

    with META:
        futures = compile_only(launch_all)
    kernels = {future.result() if hasattr(future, "result") else future for future in futures}
    return [describe_kernel(kernel) for kernel in kernels]


if __name__ == "__main__":
    for sm in sys.argv[2:]:
        print(json.dumps(compile_kernels(int(sm), everything=sys.argv[1] == "everything")))

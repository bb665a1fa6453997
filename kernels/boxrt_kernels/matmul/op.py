"""Builds an op from a PyTorch implementation and the equivalent `MatmulProblem`."""

from collections.abc import Callable

from torch import Tensor

from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.matmul.launcher import launch_matmul
from boxrt_kernels.matmul.problem import MatmulProblem
from boxrt_kernels.matmul.tiles import get_matmul_variants
from boxrt_kernels.op import LIBRARY, Op, Variant


def create_matmul_op[**P](
    name: str, run_torch: Callable[P, Tensor], describe: Callable[P, MatmulProblem]
) -> Op[P]:
    def launch(variant: Variant, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        problem = describe(*args, **kwargs)
        if variant == LIBRARY and problem.norm is not None:
            # A library would store the output before its norm, and that can overflow in fp16.
            return run_torch(*args, **kwargs)
        return launch_matmul(variant, problem)

    def variants(gpu: GpuInfo, /, *args: P.args, **kwargs: P.kwargs) -> list[Variant]:
        return get_matmul_variants(gpu, describe(*args, **kwargs))

    return Op(name, run_torch, launch, variants)

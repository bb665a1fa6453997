"""The matmul behind every linear layer and convolution."""

from boxrt_kernels.matmul.launcher import convolve, launch_matmul
from boxrt_kernels.matmul.op import create_matmul_op
from boxrt_kernels.matmul.problem import ConvGeometry, MatmulProblem
from boxrt_kernels.matmul.tiles import get_matmul_variants

__all__ = [
    "ConvGeometry",
    "MatmulProblem",
    "convolve",
    "create_matmul_op",
    "get_matmul_variants",
    "launch_matmul",
]

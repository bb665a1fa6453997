"""The plugin for the ONNX box attention node. Its kernel is stored in the engine.

`tensorrt.plugin` reads these functions' annotations, so they must be exactly as it expects.
"""

from collections.abc import Callable

import numpy as np
import tensorrt as trt
import tensorrt.plugin as trtp
import torch
from numpy.typing import NDArray

from boxrt_export.onnx.box_attention import DOMAIN, NAME
from boxrt_export.tensorrt.ptx import compile_box_attention

PLUGIN = f"{DOMAIN}::{NAME}"
_DTYPES = {trt.float16: torch.float16, trt.float32: torch.float32}

# Not `int`: up to 11.1, TensorRT converts to that in a way that NumPy 2.4 refuses.
# Not a `type` statement either: TensorRT does not resolve aliases in annotations.
Attribute = NDArray[np.int64]


def register_box_attention(sm: int, *, on_error: Callable[[str], object]) -> None:
    def describe(qkv: trtp.TensorDesc, boxes: trtp.TensorDesc, heads: Attribute) -> trtp.TensorDesc:
        frames, tokens, width = qkv.shape_expr
        return trtp.from_shape_expr((frames, tokens, width // 3), dtype=qkv.dtype)

    def implement(
        qkv: trtp.TensorDesc,
        boxes: trtp.TensorDesc,
        heads: Attribute,
        outputs: tuple[trtp.TensorDesc],
        tactic: int,
    ) -> tuple[str | bytes, str | bytes, trtp.KernelLaunchParams, trtp.SymIntExprs]:
        try:
            dtype, shape = _DTYPES[qkv.dtype], tuple(qkv.shape)
            kernel = compile_box_attention(sm, dtype, shape, boxes.shape[1], int(heads[0]))
        except Exception as error:  # TensorRT catches it, and reports only its own failure
            on_error(f"the box attention kernel did not compile: {error}")
            raise
        launch = trtp.KernelLaunchParams()
        launch.grid_x, launch.block_x = kernel.programs, kernel.threads
        launch.shared_mem = kernel.shared
        return kernel.name, kernel.ptx, launch, trtp.SymIntExprs(0)

    trtp.register(PLUGIN)(describe)
    trtp.aot_impl(PLUGIN)(implement)

"""The attention that the PyTorch implementations call: PyTorch's own, or xformers' on request."""

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn import functional

from boxrt_kernels.op import Op

_MAX_SEQUENCES = 65_535  # the libraries put them on a short axis of the CUDA grid

# Query, key and value are each [sequences, tokens, heads, head size].
type Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def _sdpa(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2)


_attend: ContextVar[Attend] = ContextVar("attend", default=_sdpa)


def attend(query: Tensor, key: Tensor, value: Tensor, head_size: int) -> Tensor:
    """Attention over [sequences, tokens, channels]."""
    if len(query) > _MAX_SEQUENCES:
        batches = zip(*(part.split(_MAX_SEQUENCES) for part in (query, key, value)), strict=True)
        return torch.cat([attend(q, k, v, head_size) for q, k, v in batches])
    heads = (part.unflatten(-1, (-1, head_size)) for part in (query, key, value))
    return _attend.get()(*heads).flatten(-2)


def attend_with_bias(
    query: Tensor, key: Tensor, value: Tensor, head_size: int, bias: Tensor
) -> Tensor:
    """`bias` is [sequences, queries, keys]. Always PyTorch's, which shares it among the heads."""
    query, key, value = (part.unflatten(-1, (-1, head_size)) for part in (query, key, value))
    return _sdpa(query, key, value, bias[:, None].to(query.dtype)).flatten(-2)


def run_torch_op_with_xformers[**P](op: Op[P], /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
    from xformers.ops import memory_efficient_attention

    token = _attend.set(memory_efficient_attention)
    try:
        return op.run_torch(*args, **kwargs)
    finally:
        _attend.reset(token)

"""The comparison that a variant must pass before it is used."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from boxrt_kernels.moments import ColumnMoments, RowMoments, get_attached_moments
from boxrt_kernels.op import Variant
from boxrt_kernels.tuning.call import Call

# Several times the rounding error. cuDNN runs fp32 convolutions in TF32, which rounds like fp16.
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_PER_TOKEN_FACTOR = 20  # one token's tolerance, as a multiple of the overall tolerance
_MOMENT_TOLERANCE = 1e-3


class KernelError(RuntimeError):
    """A variant that does not run on this GPU, or gives a wrong result."""


def attempt_launch(call: Call, variant: Variant) -> Tensor:
    from triton import TritonError

    try:
        return call.launch(variant)
    except torch.OutOfMemoryError:
        raise
    except (TritonError, RuntimeError) as error:
        raise KernelError(f"launch failed: {error}") from error


def launch_and_verify(call: Call, variant: Variant, expected: Tensor) -> Tensor:
    """The variant's output, if it and its attached moments agree with `expected`."""
    out = attempt_launch(call, variant)
    _compare(out, expected, _TOLERANCE[out.dtype], "output")
    if (moments := get_attached_moments(out)) is not None:
        _compare_moments(out, moments)
    return out


def _compare_moments(out: Tensor, moments: RowMoments | ColumnMoments) -> None:
    """Compares totals over the chunks, which do not depend on how a tile grouped its values."""
    if isinstance(moments, RowMoments):
        values, (means, m2s) = out.flatten(0, -2).T, moments.values.unbind(1)
    else:
        values = out.flatten(2, 3).flatten(0, 1).transpose(0, 1)
        means, m2s = moments.values.transpose(0, 1).unbind(2)
    starts = torch.arange(0, len(values), moments.chunk, device=out.device)
    sizes = (len(values) - starts).clamp(max=moments.chunk).view(-1, *[1] * (means.ndim - 1))
    variance, mean = torch.var_mean(values.float(), 0, correction=0)
    merged_mean = (sizes * means).sum(0) / len(values)
    merged_variance = (m2s + sizes * (means - merged_mean) ** 2).sum(0) / len(values)
    left = torch.stack([merged_mean, merged_variance.sqrt()], -1)
    _compare(left, torch.stack([mean, variance.sqrt()], -1), _MOMENT_TOLERANCE, "moments")


def _compare(actual: Tensor, expected: Tensor, tolerance: float, subject: str) -> None:
    """Overall, and token by token, since an error at one edge barely changes the overall norm."""
    if actual.shape != expected.shape:
        raise KernelError(f"{subject} has shape {actual.shape}; expected {expected.shape}")
    errors = vector_norm(actual - expected, dim=-1, dtype=torch.float32)
    sizes = vector_norm(expected, dim=-1, dtype=torch.float32)
    rms_norm = sizes.square().mean().sqrt().clamp(min=torch.finfo(torch.float32).tiny)
    overall = float(errors.square().mean().sqrt() / rms_norm)
    worst = float((errors / sizes.maximum(rms_norm)).max())
    if not (overall <= tolerance and worst <= _PER_TOKEN_FACTOR * tolerance):  # so that NaN fails
        raise KernelError(
            f"{subject} has relative error {overall:.1e} overall and {worst:.1e} at one token; "
            f"the tolerances are {tolerance:.0e} and {_PER_TOKEN_FACTOR * tolerance:.0e}"
        )

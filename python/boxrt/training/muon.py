"""Muon (Keller Jordan et al., 2024) for matrices and convolution kernels, with Adam for the rest.

`torch.optim.Muon` accepts only 2D parameters and computes in bfloat16, which most CPUs emulate.
"""

from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
_ADAM_UPDATE_RMS = 0.2  # Muon updates are scaled to this, so one learning rate suits both


class MuonWithAdam(torch.optim.Adam):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.ndim > 1 and weight.grad is not None:
                    weight.sub_(self._compute_update(weight), alpha=group["lr"])
                    weight.grad = None  # so that Adam skips it
        return super().step(closure)

    def _compute_update(self, weight: Tensor) -> Tensor:
        state, gradient = self.state[weight], weight.grad
        assert gradient is not None
        if not state:  # Adam's `load_state_dict` requires a "step" entry
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        matrix = gradient.lerp(momentum, _MOMENTUM).flatten(1)
        scale: float = _ADAM_UPDATE_RMS * max(matrix.shape) ** 0.5
        return scale * orthogonalize(matrix).reshape_as(weight)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration: keep the singular vectors, and move the singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix

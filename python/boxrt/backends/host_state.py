"""Contexts that separate boxrt from its host program's PyTorch settings.

They act on the calling thread only. The default dtype is shared by all threads, so it cannot be
overridden here: code that creates a float tensor, or promotes an integer one, names its dtype.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn import init
from torch.overrides import TorchFunctionMode

_INITIALIZERS = {init.kaiming_uniform_, init.normal_, init.uniform_}


@contextmanager
def use_default_settings() -> Iterator[None]:
    """Suspend the caller's default device, autocast, grad mode and NumPy error handling."""
    with ExitStack() as stack:
        # Only if needed: a device context slows every torch call, and `torch.compile` guards on it.
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        with torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore"):
            yield


class SkipInitialization(TorchFunctionMode):
    """For creating layers whose weights are then loaded. The global RNG is never used."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _INITIALIZERS:
            return kwargs["tensor"]
        if func in (torch.rand, torch.randn):  # as in PiSSA, whose draw modifies the base weights
            kwargs["generator"] = self._generator
        return func(*args, **kwargs)

"""The runner that launches kernels, and verifies each against PyTorch on its first use."""

import warnings
from collections import OrderedDict

from torch import Tensor

from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.op import LIBRARY, Op, Variant
from boxrt_kernels.tuning.cache import TileCache
from boxrt_kernels.tuning.call import Call
from boxrt_kernels.tuning.verify import KernelError, launch_and_verify

MAX_VERIFIED_CALLS = 8192  # a step has about 100 signatures; an evicted one is verified again


class KernelWarning(UserWarning):
    """A kernel failed its check, so the library variant of its op runs instead."""


class KernelRunner:
    """Runs each op's tuned variant, or else the GPU's default. It never searches."""

    def __init__(self, gpu: GpuInfo) -> None:
        self.gpu = gpu
        self._cache = TileCache(gpu)
        self._verified: OrderedDict[str, Variant] = OrderedDict()

    def __call__[**P](self, op: Op[P], /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        call = Call(op, args, kwargs)
        if call.signature in self._verified:
            self._verified.move_to_end(call.signature)
            return call.launch(self._verified[call.signature])
        return self._launch_first_use(call)

    def launch_unchecked[**P](self, op: Op[P], /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        """The runner for a pass under `compile_only`, where there are no values to check."""
        call = Call(op, args, kwargs)
        return call.launch(self._select_variant(call))

    def _select_variant(self, call: Call) -> Variant:
        variants, tuned = call.variants(self.gpu), self._cache.get_best_variant(call.signature)
        return next((variant for variant in variants if repr(variant) == tuned), variants[0])

    def _launch_first_use(self, call: Call) -> Tensor:
        expected = call.run_torch()
        if not expected.isfinite().all():
            raise FloatingPointError(f"{call.op.name} gave values that are not finite")
        variant = self._select_variant(call)
        try:
            out = launch_and_verify(call, variant, expected)
        except KernelError as error:
            failure = f"{call.signature} with {variant} on {self.gpu.name}: {error}"
            try:
                variant, out = LIBRARY, launch_and_verify(call, LIBRARY, expected)
            except KernelError:
                raise KernelError(failure) from error
            warnings.warn(f"{failure}; using the library variant", KernelWarning, stacklevel=1)
        self._verified[call.signature] = variant
        if len(self._verified) > MAX_VERIFIED_CALLS:
            self._verified.popitem(last=False)
        return out

"""The search for each op's fastest variant, on the tensors of a real step."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from statistics import median

import torch
from torch import Tensor

from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.launch import compile_only
from boxrt_kernels.moments import get_attached_moments
from boxrt_kernels.op import Op, Variant
from boxrt_kernels.tuning.cache import TileCache
from boxrt_kernels.tuning.call import Call
from boxrt_kernels.tuning.verify import KernelError, attempt_launch, launch_and_verify

REPEATS = 100
_CALLS_IN_GRAPH, _REPLAYS = 20, 7


@dataclass
class TuningResult:
    """The timings and rejected variants of one signature."""

    signature: str
    default: Variant
    calls: int = 0
    microseconds: dict[Variant, float] = field(default_factory=dict)
    rejected: dict[Variant, str] = field(default_factory=dict)

    @property
    def best_variant(self) -> Variant:
        return min(self.microseconds, key=self.microseconds.__getitem__)


def time_in_graph(function: Callable[[], object]) -> float:
    """Microseconds inside a CUDA graph, which excludes launch overhead as the step does."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        for _ in range(_CALLS_IN_GRAPH):
            function()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds: float = median(start.elapsed_time(end) for start, end in pairwise(events))
    return 1000 * milliseconds / _CALLS_IN_GRAPH


class Tuner:
    """A runner that searches at each new signature, then caches and runs the fastest variant."""

    def __init__(
        self,
        gpu: GpuInfo,
        on_tuned: Callable[[TuningResult], object] = lambda tuning: None,
        timer: Callable[[Callable[[], object]], float] = time_in_graph,
        repeats: int = REPEATS,
    ) -> None:
        self.gpu = gpu
        self.cache = TileCache(gpu)
        self.results: dict[str, TuningResult] = {}
        self._on_tuned = on_tuned
        self._timer = timer
        self._repeats = repeats

    def __call__[**P](self, op: Op[P], /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        call = Call(op, args, kwargs)
        if call.signature not in self.results:
            self.results[call.signature] = self._search(call)
        tuning = self.results[call.signature]
        tuning.calls += 1
        return call.launch(tuning.best_variant)

    def launch_all_variants[**P](self, op: Op[P], /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        """The runner for a pass under `compile_only`, which compiles a whole step's variants."""
        call = Call(op, args, kwargs)
        default, *others = call.variants(self.gpu)
        _launch_all(call, others)
        return call.launch(default)

    def _search(self, call: Call) -> TuningResult:
        variants, expected = call.variants(self.gpu), call.run_torch()
        compile_only(partial(_launch_all, call, variants))
        tuning = TuningResult(call.signature, default=variants[0])
        for variant in variants:
            try:
                first = launch_and_verify(call, variant, expected)
                _require_deterministic(call, variant, first, self._repeats)
            except KernelError as error:
                tuning.rejected[variant] = str(error)
            else:
                tuning.microseconds[variant] = self._timer(partial(call.launch, variant))
        if not tuning.microseconds:
            raise KernelError(f"no variant of {call.signature} works: {tuning.rejected}")
        timings = {repr(variant): time for variant, time in tuning.microseconds.items()}
        self.cache.store(call.signature, repr(tuning.best_variant), timings)
        self._on_tuned(tuning)
        return tuning


def _launch_all(call: Call, variants: list[Variant]) -> None:
    for variant in variants:
        with suppress(KernelError):  # the search rejects it, with the reason
            attempt_launch(call, variant)


def _require_deterministic(call: Call, variant: Variant, first: Tensor, repeats: int) -> None:
    """A race condition shows as a rare difference, which one comparison would miss."""

    def written(out: Tensor) -> list[Tensor]:
        moments = get_attached_moments(out)
        return [out] if moments is None else [out, moments.values]

    for run in range(repeats):
        if not all(map(torch.equal, written(call.launch(variant)), written(first))):
            raise KernelError(f"repeat {run + 1} differs from its first run")

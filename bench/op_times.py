"""Time each op of a step against its library variant and the hardware's limit."""

# Not kernels.py: transformers would import that in place of Hugging Face's package of the name.

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, fields, is_dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.unet3d.engine import lower
from boxrt.families.unet3d.engine.backend import EngineBackend
from boxrt.families.unet3d.runner import UNetRunner
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.runtime.dummy_inputs import prepare_dummy_request, run_dummy_step
from boxrt_kernels.launch import compile_only
from boxrt_kernels.op import LIBRARY, Op
from boxrt_kernels.tuning import KernelRunner
from boxrt_kernels.tuning.call import Call
from measure import count_op_flops, measure_matmul_throughput, measure_memory_bandwidth, time_op
from stage import Size, create_parser, get_size, load_model, use_kernels, write_json


@dataclass(frozen=True)
class HardwareLimits:
    flops_per_second: float
    bytes_per_second: float


class OpProfiler:
    """A runner that times each new signature, in microseconds, and keeps a row for each call."""

    def __init__(
        self,
        run: KernelRunner,
        limits: HardwareLimits,
        timer: Callable[[Callable[[], object]], float],
    ) -> None:
        self.calls: list[tuple[str, str]] = []  # the op's name, and the signature
        self.times: dict[str, tuple[float, float, float]] = {}  # boxrt, library, limit
        self.run, self._limits, self._timer = run, limits, timer

    def __call__[**P](self, op: Op[P], /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        call, run_op = Call(op, args, kwargs), partial(self.run, op, *args, **kwargs)
        out = run_op()
        if call.signature not in self.times:
            call.launch(LIBRARY)  # may compile, which graph capture does not allow
            byte_count = sum(x.nbytes for x in _iterate_tensors((out, *args, *kwargs.values())))
            limit = max(
                count_op_flops(call, on_kernels=True)[1] / self._limits.flops_per_second,
                byte_count / self._limits.bytes_per_second,
            )
            library = self._timer(partial(call.launch, LIBRARY))
            self.times[call.signature] = self._timer(run_op), library, 1e6 * limit
        self.calls.append((op.name, call.signature))
        return out


def _iterate_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        yield from _iterate_tensors(tuple(getattr(value, field.name) for field in fields(value)))
    elif isinstance(value, tuple):
        for item in value:
            yield from _iterate_tensors(item)


@torch.inference_mode()
def time_step(
    source: SourceModel,
    runtime_config: RuntimeConfig,
    profiler: OpProfiler,
    batch_size: int,
    size: Size,
) -> None:
    engine = lower(source.unet, runtime_config.device, runtime_config.dtype)
    batch = [prepare_dummy_request(source.preprocessor, "adapter", **size)] * batch_size
    compile_runner, timed_runner = (
        UNetRunner(source, EngineBackend.eager("triton", engine, runner), runtime_config)
        for runner in (profiler.run.launch_unchecked, profiler)
    )
    compile_only(partial(run_dummy_step, compile_runner, batch, runtime_config))
    run_dummy_step(timed_runner, batch, runtime_config)


def format_table(profiler: OpProfiler, by_shape: bool) -> Iterable[str]:
    groups = defaultdict(list)
    for name, signature in profiler.calls:
        for group in (signature if by_shape else name, "all"):
            groups[group].append(profiler.times[signature])
    totals = {group: np.sum(times, 0) / 1000 for group, times in groups.items()}
    yield f"{'calls':>6}{'boxrt ms':>12}{'library ms':>12}{'limit ms':>12}"
    for group in sorted(totals, key=lambda group: -totals[group][0]):
        yield f"{len(groups[group]):6}{''.join(f'{ms:12.3f}' for ms in totals[group])}  {group}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--by-shape", action="store_true", help="a row for each shape of each op")
    args = parser.parse_args(argv)

    runtime_config = RuntimeConfig.resolve(args.device)
    device, source = runtime_config.device, load_model(args.model, runtime_config)
    with use_kernels(runtime_config) as gpu:
        limits = HardwareLimits(
            measure_matmul_throughput(device, runtime_config.dtype),
            measure_memory_bandwidth(device),
        )
        tflop, terabytes = (rate / 1e12 for rate in astuple(limits))
        print(f"{gpu.name}: {tflop:.3g} TFLOP/s, {terabytes:.3g} TB/s")
        profiler = OpProfiler(KernelRunner(gpu), limits, partial(time_op, device=device))
        time_step(source, runtime_config, profiler, args.clips, get_size(args, source))
    rows = [
        {"signature": signature, "calls": count}
        | dict(zip(("boxrt_us", "library_us", "limit_us"), profiler.times[signature], strict=True))
        for (_, signature), count in Counter(profiler.calls).items()
    ]
    write_json(args.json, asdict(limits) | {"ops": rows})
    print("\n".join(format_table(profiler, args.by_shape)))


if __name__ == "__main__":
    main()

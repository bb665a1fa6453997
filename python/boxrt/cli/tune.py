"""`boxrt tune`."""

from typing import Annotated, Any

from typer import Option

import boxrt
from boxrt.cli.flags import Adapter, Device, Dtype, Model, add_option_flags
from boxrt.hub import DEFAULT_MODEL
from boxrt.options import SIZE_OPTIONS


@add_option_flags(*SIZE_OPTIONS, "guidance_scale")
def tune(
    model: Model = DEFAULT_MODEL,
    adapter: Adapter = None,
    batch_size: Annotated[int, Option(min=1, help="The batch size.")] = 1,
    device: Device = None,
    dtype: Dtype = None,
    **options: Any,
) -> None:
    """Find and remember the fastest kernels for one size on this GPU."""
    from boxrt.backends.runtime_config import RuntimeConfig
    from boxrt.bundle.directory import Bundle
    from boxrt.diagnostics.tune import format_result, format_summary, tune
    from boxrt.families.registry import find_checkpoint
    from boxrt.hub.weights_spec import WeightsSpec
    from boxrt_kernels.gpu_info import GpuInfo
    from boxrt_kernels.tuning import Tuner

    if Bundle.find(model):
        raise boxrt.InputError(f"model: {model!r} is a bundle, whose kernels are already chosen")
    runtime_config = RuntimeConfig.resolve(device, dtype, "triton")
    source = find_checkpoint(WeightsSpec(model, adapter)).load(runtime_config.dtype)
    tuner = Tuner(
        GpuInfo.from_device(runtime_config.device),
        on_tuned=lambda tuning: print(format_result(tuning)),
    )
    tune(source, runtime_config, tuner, batch_size, **options)
    print(format_summary(tuner))

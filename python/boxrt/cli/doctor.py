"""`boxrt doctor`."""

from typing import Annotated, Any

import typer
from typer import Option

import boxrt
from boxrt.cli.flags import Adapter, Backend, Device, Dtype, Lora, LoraScale, add_option_flags
from boxrt.options import SIZE_OPTIONS


@add_option_flags(*SIZE_OPTIONS)
def doctor(
    model: Annotated[
        str | None, Option(help="Check the engine on this model's weights, or check this bundle.")
    ] = None,
    adapter: Adapter = None,
    lora: Lora = None,
    lora_scale: LoraScale = None,
    backend: Backend = "auto",
    device: Device = None,
    dtype: Dtype = None,
    **options: Any,
) -> None:
    """Report the GPU and library versions, and check each backend's results.

    With --model, one step is checked, on 4 frames unless --num-frames is given.
    """
    from boxrt.diagnostics.doctor import run_checks
    from boxrt.hub.weights_spec import WeightsSpec
    from boxrt.request.request import validate_options

    size = validate_options(options)
    if model is None and (any((adapter, lora, lora_scale, *size.values())) or backend != "auto"):
        raise boxrt.InputError("the other flags describe a model to check; give one with --model")
    weights = None if model is None else WeightsSpec(model, adapter, lora, lora_scale).validate()
    failed = False
    for result in run_checks(weights, size, device, dtype, backend):
        print(result, flush=True)
        failed |= result.status == "FAILED"
    raise typer.Exit(failed)

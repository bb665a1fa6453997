"""`boxrt export`."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import boxrt
from boxrt.cli.flags import Adapter, Lora, LoraScale, Model, add_option_flags
from boxrt.hub import DEFAULT_MODEL
from boxrt.options import EXPORT_OPTIONS


@add_option_flags(*EXPORT_OPTIONS)
def export(
    output: Annotated[Path, Option("--output", "-o", help="The bundle's directory.")],
    format: Annotated[str, Option(help="onnx, tensorrt or native.")] = "onnx",
    model: Model = DEFAULT_MODEL,
    adapter: Adapter = None,
    lora: Lora = None,
    lora_scale: LoraScale = None,
    control: Annotated[
        str | None, Option(help="A method that the bundle must support: adapter, phrase or drag.")
    ] = None,
    batch_size: Annotated[int | None, Option(help="The batch size; 1 by default.")] = None,
    dtype: Annotated[str | None, Option(help="float16 (a GPU's default) or float32.")] = None,
    cards: Annotated[
        list[str] | None,
        Option(help="For tensorrt, such as sm80,sm89. By default this system's GPU."),
    ] = None,
    plugin: Annotated[
        bool, Option(help="For the full TensorRT: put the Triton box attention in the engine.")
    ] = True,
    device: Annotated[
        str | None, Option(help="For native: cpu or cuda. By default the GPU, if any.")
    ] = None,
    **options: Any,
) -> None:
    """Write a bundle that makes videos of one size, from any prompt and boxes."""
    from boxrt.bundle.directory import Bundle

    started = time.perf_counter()
    directory = boxrt.export(
        model,
        output,
        format=format,
        adapter=adapter,
        lora=lora,
        lora_scale=lora_scale,
        control=control,
        dtype=dtype,
        device=device,
        cards=cards,
        plugin=plugin,
        batch_size=batch_size,
        **options,
    )
    seconds = time.perf_counter() - started
    print(f"{output}: {Bundle.read(directory).manifest.summary()}, {seconds:.0f} s")

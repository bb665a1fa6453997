"""`boxrt eval`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import boxrt
from boxrt.cli.flags import (
    Adapter,
    Backend,
    Device,
    Dtype,
    Lora,
    LoraScale,
    Model,
    add_option_flags,
)
from boxrt.evaluation.rows import ROWS, choose_rows
from boxrt.hub import DEFAULT_MODEL
from boxrt.options import SAMPLING_OPTIONS, SIZE_OPTIONS
from boxrt.perception import ASSIGNMENT_TRACKER, DEFAULT_DETECTOR, DEFAULT_TRACKER


@add_option_flags(*SIZE_OPTIONS, *SAMPLING_OPTIONS, "control", "preset")
def evaluate(
    model: Model = DEFAULT_MODEL,
    adapter: Adapter = None,
    data: Annotated[
        str,
        Option(help="shapes, or a directory from `boxrt annotate`; training clips are excluded."),
    ] = "shapes",
    output: Annotated[
        Path | None, Option("--output", "-o", help="A directory for the table and a contact sheet.")
    ] = None,
    clips: Annotated[int, Option(min=1, help="How many clips each row has, at most.")] = 40,
    rows: Annotated[str, Option(help="The rows to run, with commas between.")] = ",".join(ROWS),
    seed: Annotated[int, Option(help="The first video's seed, in every row.")] = 0,
    detector: Annotated[
        str | None,
        Option(help=f"For a directory: a Hub id or directory; {DEFAULT_DETECTOR} by default."),
    ] = None,
    tracker: Annotated[
        str | None,
        Option(
            help=f"For a directory: {ASSIGNMENT_TRACKER}, or a model; {DEFAULT_TRACKER} by default."
        ),
    ] = None,
    clip_model: Annotated[
        str | None, Option(help="For CLIP similarity: a CLIP model's Hub id or directory.")
    ] = None,
    i3d: Annotated[Path | None, Option(help="For FVD: an I3D TorchScript file.")] = None,
    lora: Lora = None,
    lora_scale: LoraScale = None,
    device: Device = None,
    backend: Backend = "auto",
    dtype: Dtype = None,
    **options: Any,
) -> None:
    """Measure how well a model follows boxes, by the Boximator paper's protocol."""
    from boxrt.data import check_output_outside_dataset, open_data
    from boxrt.evaluation.held_out import exclude_training_clips
    from boxrt.evaluation.report import prepare_output_directory

    names = [row.name for row in choose_rows(rows.replace(",", " ").split())]
    options["seed"] = seed
    boxrt.Request("", **options)
    if data != "shapes":
        detector, tracker = detector or DEFAULT_DETECTOR, tracker or DEFAULT_TRACKER
    elif detector or tracker:
        raise boxrt.InputError(
            "--detector and --tracker are for a directory, as shapes are found by their colours; "
            "give --data, or omit them"
        )
    dataset = open_data(data, "test")
    if output:
        check_output_outside_dataset(output, data)
        prepare_output_directory(output)
    held_out = exclude_training_clips(dataset, model, adapter)

    # After the checks, since these imports take seconds.
    from boxrt.evaluation import protocol
    from boxrt.evaluation.judge import Judge

    judge = Judge.load(detector, tracker or DEFAULT_TRACKER, clip_model, i3d, device)
    runtime = boxrt.load(
        model,
        adapter=adapter,
        lora=lora,
        lora_scale=lora_scale,
        device=device,
        backend=backend,
        dtype=dtype,
    )
    report = protocol.evaluate(runtime, held_out, judge, clips=clips, rows=names, **options)
    named: dict[str, object] = {
        "adapter": adapter,
        "lora": lora,
        "lora scale": lora_scale,
        "data": data,
        "excluded training clips": len(dataset) - len(held_out) or None,
    }
    named |= {"detector": detector, "tracker": tracker, "CLIP": clip_model, "I3D": i3d}
    given = {name: str(value) for name, value in named.items() if value is not None}
    report = replace(report, settings={"model": model, **given, **report.settings})
    print(report.to_markdown(), end="")
    if output:
        report.save(output)

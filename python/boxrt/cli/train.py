"""`boxrt train`."""

from pathlib import Path
from typing import Annotated

from typer import Option


def train(
    data: Annotated[str, Option(help="A directory from `boxrt annotate`, or shapes.")],
    output: Annotated[Path, Option("--output", "-o", help="The run's directory.")],
    model: Annotated[
        str, Option(help="The base: a name, or a diffusers pipeline's directory or Hub id.")
    ] = "modelscope",
    adapter: Annotated[
        str | None, Option(help="A module to go on from, or a model that has one. By default new.")
    ] = None,
    config: Annotated[
        Path | None, Option(help="A TOML file of settings. By default the paper's.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, help="In all. Stages and warm-ups keep their proportions.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Clips in a step, over all processes.")
    ] = None,
    cpu: Annotated[bool, Option("--cpu", help="Leave any GPU alone.")] = False,
) -> None:
    """Train a Boximator control module. Give the same command again to resume."""
    from boxrt.training.config import TrainingConfig
    from boxrt.training.run import train

    settings = TrainingConfig() if config is None else TrainingConfig.load(config)
    if steps is not None:
        settings = settings.scale_to_steps(steps)
    if batch_size is not None:
        settings = settings.model_copy(update={"batch_size": batch_size})
    train(model, data, output, settings, adapter=adapter, cpu=cpu)

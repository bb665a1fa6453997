"""`boxrt preview`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from boxrt.cli.flags import add_option_flags
from boxrt.files import check_not_an_input
from boxrt.hub import DEFAULT_MODEL
from boxrt.options import SIZE_OPTIONS


@add_option_flags(*SIZE_OPTIONS, "fps")
def preview(
    scene: Annotated[Path, Option(help="A scene file with the objects' boxes.")],
    output: Annotated[Path, Option("--output", "-o", help="A .gif, .webp or .mp4 file to write.")],
    first_frame: Annotated[Path | None, Option(help="The image to draw on.")] = None,
    model: Annotated[
        str, Option(help="The named model whose size, length and rate to take. It is not loaded.")
    ] = DEFAULT_MODEL,
    seed: Annotated[int, Option(help='For a scene whose margin is "random".')] = 0,
    **options: Any,
) -> None:
    """Draw a scene's boxes as they will move, with no model."""
    from boxrt.media import check_output
    from boxrt.request.preview import preview as render_preview

    output = check_output(output, options["fps"])
    check_not_an_input(output, scene_file=scene, first_frame=first_frame)
    video = render_preview(scene, first_frame, model=model, seed=seed, **options)
    video.save(output)
    print(f"{output}: {len(video.frames)} frames at {video.fps:g} fps")

"""`boxrt import`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxrt.errors import InputError
from boxrt.files import check_not_an_input, check_writable
from boxrt.hub import DEFAULT_MODEL


def import_tracks(
    file: Annotated[
        Path, Argument(help="A MOTChallenge, KITTI or CSV table, or CVAT for video's XML.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The scene file to write.")],
    source_fps: Annotated[float, Option(help="The frame rate of the video that was tracked.")],
    start: Annotated[
        int | None, Option(help="The frame to begin on, as the file numbers it.")
    ] = None,
    model: Annotated[
        str, Option(help="The named model whose length and rate to take. It is not loaded.")
    ] = DEFAULT_MODEL,
    frames: Annotated[
        int | None,
        Option("--num-frames", "--frames", help="The video's length; the model's by default."),
    ] = None,
    fps: Annotated[float | None, Option(help="The video's rate; the model's by default.")] = None,
    ids: Annotated[
        list[str] | None, Option(metavar="3,7", help="The objects to keep, at most 64.")
    ] = None,
    phrase: Annotated[
        list[str] | None, Option(metavar="ID=WORDS", help="Words for an object; one for each.")
    ] = None,
    canvas: Annotated[
        str | None, Option(metavar="WIDTHxHEIGHT", help="The size of the video that was tracked.")
    ] = None,
    task: Annotated[str | None, Option(help="In a CVAT project, the task's id or name.")] = None,
) -> None:
    """Turn a track file into a scene file."""
    from boxrt.hub.registry import read_named_defaults
    from boxrt.scene import Scene
    from boxrt.scene.importers import ImportOptions, read_tracks, select_tracks

    check_writable(output)
    check_not_an_input(output, track_file=file)
    if output.suffix.lower() != ".json":
        raise InputError(f"cannot write {output}: a scene file's name ends in .json")
    defaults = read_named_defaults(model)
    options = ImportOptions(
        source_fps=source_fps,
        start=start,
        num_frames=defaults.num_frames if frames is None else frames,
        fps=defaults.fps if fps is None else fps,
        ids=_parse_integers(",".join(ids), ",", "--ids", "3,7") if ids else None,
        phrases=_parse_phrases(phrase or []),
    )
    size = None if canvas is None else _parse_integers(canvas, "x,", "--canvas", "1920x1080")
    recording = read_tracks(file, task=task)
    tracks = select_tracks(recording, options)
    scene = Scene(list(tracks.values()), "pixels", size or recording.size)
    scene.save(output)
    video = f"{options['num_frames']} frames at {options['fps']:g} fps"
    print(f"{output}: ids {', '.join(map(str, tracks))}, for {video}")
    for reason, row_count in recording.skipped_rows.items():
        print(f"Rows skipped for having {reason}: {row_count:,}")
    if scene.canvas is None:
        print("Its pixels are the first frame's. With none, or one of another size, add --canvas.")


def _parse_integers(text: str, separators: str, flag: str, example: str) -> list[int]:
    try:
        return [int(part) for part in re.split(rf"[{separators}\s]+", text.lower().strip(", "))]
    except ValueError:
        raise InputError(f"{flag}: got {text!r}; write it as {example}") from None


def _parse_phrases(texts: list[str]) -> dict[int, str]:
    phrases: dict[int, str] = {}
    for text in texts:
        id, _, words = (part.strip() for part in text.partition("="))
        if not (id.isdecimal() and words):
            raise InputError(f'--phrase: got {text!r}; write it as "3=a dog"')
        if phrases.setdefault(int(id), words) != words:
            raise InputError(f"--phrase: id {id} has two phrases; give it one")
    return phrases

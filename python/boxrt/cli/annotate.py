"""`boxrt annotate`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from boxrt.cli.flags import Device
from boxrt.errors import InputError
from boxrt.files import expand_path
from boxrt.perception import (
    ASSIGNMENT_TRACKER,
    DEFAULT_CAPTIONER,
    DEFAULT_DETECTOR,
    DEFAULT_TRACKER,
)


def annotate(
    videos: Annotated[Path, Argument(help="A directory of videos, or one video.")],
    output: Annotated[
        Path, Option("--output", "-o", help="The data set's directory. Name it again to resume.")
    ],
    captioner: Annotated[
        str | None, Option(help=f"A vision-language model; {DEFAULT_CAPTIONER} by default.")
    ] = None,
    detector: Annotated[
        str | None, Option(help=f"A detector's Hub id or directory; {DEFAULT_DETECTOR} by default.")
    ] = None,
    tracker: Annotated[
        str | None,
        Option(help=f"{ASSIGNMENT_TRACKER}, or a SAM 2 model; {DEFAULT_TRACKER} by default."),
    ] = None,
    captions: Annotated[
        Path | None, Option(help="Your own captions: a directory with NAME.txt for each video.")
    ] = None,
    phrases: Annotated[
        list[str] | None, Option("--phrase", help="What to look for, if not the caption's objects.")
    ] = None,
    tracks: Annotated[
        Path | None,
        Option(help="Your own boxes: a directory with a MOT or CVAT file for each video."),
    ] = None,
    frames: Annotated[
        int | None, Option("--num-frames", "--frames", help="A clip's length; 16 by default.")
    ] = None,
    fps: Annotated[float | None, Option(help="A clip's rate; 4 by default.")] = None,
    size: Annotated[
        int | None, Option(help="The most pixels along a clip's shorter side; 512 by default.")
    ] = None,
    min_motion: Annotated[
        float | None,
        Option(help="The fraction of a clip's pixels that must change; 0.01 by default."),
    ] = None,
    device: Device = None,
) -> None:
    """Make a model-labelled training set from videos."""
    from boxrt.annotation.run import AnnotationPipeline
    from boxrt.annotation.settings import AnnotationSettings
    from boxrt.data.folder import list_clip_names
    from boxrt.progress import ProgressBar
    from boxrt.validation import translate_validation_errors

    if captions and captioner:
        raise InputError("--captions takes the place of --captioner; give one of them")
    if tracks and (detector or tracker or phrases):
        raise InputError("--tracks takes the place of --detector, --tracker and --phrase; give one")
    options: dict[str, Any] = {"num_frames": frames, "fps": fps, "size": size, "phrases": phrases}
    options |= {"captioner": captioner, "detector": detector, "tracker": tracker}
    options |= {"min_motion": min_motion}
    given = {name: value for name, value in options.items() if value not in (None, "")}
    if captions:
        given |= {"captioner": None}
    if tracks:
        given |= {"detector": None, "tracker": None}
    with translate_validation_errors():
        settings = AnnotationSettings(**given)

    output, skipped = expand_path(output), 0
    captions, tracks = captions and expand_path(captions), tracks and expand_path(tracks)
    work = AnnotationPipeline(expand_path(videos), output, settings, captions, tracks, device)
    for outcome in ProgressBar(work, unit="video", leave=False, disable=None):
        ProgressBar.write(str(outcome), sys.stderr if outcome.error else sys.stdout)
        skipped += outcome.error is not None
    if not (clips := len(list_clip_names(output))):
        raise InputError("no clip was kept, for the reasons above")
    print(f"{output}: {clips} clips in all; {skipped} of {len(work)} videos skipped")

"""Importers that read third-party track formats into a `Recording`."""

from boxrt.errors import InputError
from boxrt.files import StrPath, expand_path
from boxrt.scene.importers.cvat import read_cvat
from boxrt.scene.importers.detections import Detections, read_detections
from boxrt.scene.importers.recording import Recording
from boxrt.scene.importers.selection import ImportOptions, select_tracks
from boxrt.scene.importers.source import open_track_file
from boxrt.scene.importers.table import read_table

__all__ = [
    "TRACK_FILE_SUFFIXES",
    "Detections",
    "ImportOptions",
    "Recording",
    "read_cvat",
    "read_detections",
    "read_table",
    "read_tracks",
    "select_tracks",
]

TRACK_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".xml")


def read_tracks(path: StrPath, *, task: str | None = None) -> Recording:
    """Read CVAT's .xml, or a table of boxes. `task` selects one video of a CVAT project."""
    suffix = expand_path(path).suffix.lower()
    if suffix not in TRACK_FILE_SUFFIXES:
        with open_track_file(path):  # Its error names the format, if it recognizes the content.
            raise InputError(
                f"{suffix or 'a file without a suffix'} is not a track format; "
                "give CVAT's .xml, or a MOTChallenge, KITTI or CSV table as .txt, .csv or .tsv"
            )
    if suffix == ".xml":
        return read_cvat(path, task=task)
    if task is not None:
        raise InputError(f"task {task!r} is for a CVAT project, which {path} is not; remove it")
    return read_table(path)

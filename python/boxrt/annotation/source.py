"""Input videos, and their optional caption and track files."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter

from boxrt.data.folder import list_visible_files
from boxrt.errors import InputError
from boxrt.options import Prompt
from boxrt.scene.importers import TRACK_FILE_SUFFIXES, Recording, read_tracks
from boxrt.validation import translate_validation_errors

JOURNAL_DIRECTORY = ".annotate"  # a subdirectory of every annotated dataset

_VIDEO_SUFFIX = re.compile(r"\.(3gp|avi|flv|gif|m2?ts|m4v|mkv|mov|mp4|mpe?g|ogv|ts|webm|wmv)", re.I)

_CAPTION_ADAPTER: TypeAdapter[str] = TypeAdapter(Prompt)
_HASHED_BYTES = 2**20  # per video, so that resuming does not read entire files


class SourceError(InputError):
    """An error in one video or its sidecar files. The other videos are still processed."""


@dataclass(frozen=True)
class VideoSource:
    video: Path
    name: str  # the path relative to the input directory
    caption_directory: Path | None
    track_directory: Path | None

    @cached_property
    def caption_file(self) -> Path | None:
        return self.caption_directory and self._find_sidecar(self.caption_directory, [".txt"])

    @cached_property
    def track_file(self) -> Path | None:
        return self.track_directory and self._find_sidecar(
            self.track_directory, TRACK_FILE_SUFFIXES, exclude=self.caption_file
        )

    @cached_property
    def caption(self) -> str | None:
        if (path := self.caption_file) is None:
            return None
        with _translate_to_source_error():
            try:
                words = path.read_text(encoding="utf-8-sig").split()
            except UnicodeDecodeError:
                raise InputError(f"{path} is not valid UTF-8; re-encode it") from None
            if not words:
                raise InputError(f"{path} is empty; write the video's caption in it")
            with translate_validation_errors(str(path)):
                return _CAPTION_ADAPTER.validate_python(" ".join(words))

    @cached_property
    def recording(self) -> Recording | None:
        with _translate_to_source_error():
            return read_tracks(self.track_file) if self.track_file else None

    def validate_name(self) -> None:
        """The name is stored in the label file, so it must be encodable."""
        try:
            self.name.encode()
        except UnicodeEncodeError:
            raise SourceError("the file name is not valid UTF-8; rename the file") from None

    def compute_fingerprint(self) -> str:
        """Hash the contents of the video and its sidecar files, so that copies compare equal."""
        with _translate_to_source_error(), self.video.open("rb") as video:
            digest = hashlib.sha256(video.read(_HASHED_BYTES))
            for path in filter(None, [self.caption_file, self.track_file]):
                digest.update(path.read_bytes())
            return f"{self.video.stat().st_size}-{digest.hexdigest()}"

    def _find_sidecar(
        self, directory: Path, suffixes: Sequence[str], exclude: Path | None = None
    ) -> Path:
        candidates = [directory / Path(self.name).with_suffix(suffix) for suffix in suffixes]
        candidates = [
            path for path in candidates if not (exclude and path.resolve() == exclude.resolve())
        ]
        matches = [path for path in candidates if path.is_file()]
        if not matches:
            raise SourceError(f"{' or '.join(map(str, candidates))} is missing; create it")
        if len(matches) > 1:
            raise SourceError(f"both {matches[0]} and {matches[1]} exist; remove one")
        return matches[0]


def find_sources(videos: Path, captions: Path | None, tracks: Path | None) -> list[VideoSource]:
    """Return one video, or all videos under a directory except those in annotated datasets."""
    for option, directory in ("captions", captions), ("tracks", tracks):
        if directory and not directory.is_dir():
            raise InputError(
                f"{option}: {directory} is not a directory; pass one that has a file per video"
            )
    if videos.is_file():
        return [VideoSource(videos, videos.name, captions, tracks)]
    sources = [
        VideoSource(videos / name, name.as_posix(), captions, tracks)
        for name in list_visible_files(videos)
        if _VIDEO_SUFFIX.fullmatch(name.suffix)
        and not any(
            (videos / directory / JOURNAL_DIRECTORY).is_dir() for directory in name.parents[:-1]
        )
    ]
    if not sources:
        raise InputError(f"there are no videos at {videos}; pass a video, or a directory of videos")
    return sources


@contextmanager
def _translate_to_source_error() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise SourceError(str(error)) from None

"""Splits a dataset directory into training and validation clips, and fingerprints its clips."""

import copy
import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from boxrt.data.folder import FolderData, get_clip_paths

_ANNOTATED_CLIP_NAME = re.compile(r"(?P<video>.+\.\w+)-\d{4,}")  # such as trip/dog.mp4-0003
_FINGERPRINT_BYTE_COUNT = 2**16  # bounded, because a dataset may hold terabytes


class SplittableData(FolderData):
    """A dataset directory whose clips can be selected by name."""

    @property
    def names(self) -> list[str]:
        return self._names

    @property
    def description(self) -> str:
        """Identifies the directory's names and labels. Runs store it, so it must not change."""
        return f"{len(self):,} clips, with labels {self.checksum:08x}"

    def choose_validation_clips(self, fraction: float) -> list[str]:
        """Return the names of `fraction` of the clips: at least one, but never all.

        Clips of one video are similar, so at most one video has clips in both splits. The choice
        ignores the seed, so that runs on the same dataset are scored on the same clips.
        """
        count = min(max(1, round(fraction * len(self))), len(self) - 1) if fraction else 0
        return sorted(sorted(self._names, key=_hash_source_video)[:count])

    def split(self, names: Iterable[str]) -> tuple[Self, Self]:
        """Return the clips that are not in `names`, and those that are."""
        remaining, selected, name_set = copy.copy(self), copy.copy(self), set(names)
        remaining._names = [name for name in self._names if name not in name_set]
        selected._names = [name for name in self._names if name in name_set]
        return remaining, selected

    def compute_fingerprints(self) -> dict[str, str]:
        """Map each name to a hash of its video's size and start, which ignores paths and labels."""
        fingerprints = {}
        for name in self._names:
            video_path, _ = get_clip_paths(self._directory, name)
            # Training skips an unreadable clip, and evaluation reports it when it is decoded.
            with suppress(OSError), video_path.open("rb") as file:
                content = video_path.stat().st_size.to_bytes(8) + file.read(_FINGERPRINT_BYTE_COUNT)
                fingerprints[name] = hashlib.blake2b(content, digest_size=8).hexdigest()
        return fingerprints


def _hash_source_video(clip_name: str) -> bytes:
    match = _ANNOTATED_CLIP_NAME.fullmatch(clip_name)
    return hashlib.sha256(os.fsencode(match["video"] if match else clip_name)).digest()

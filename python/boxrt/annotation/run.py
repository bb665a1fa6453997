"""The paper's data pipeline: extract clips, filter by motion, caption, ground and track."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from boxrt.annotation.clip_extraction import SampledClip, compute_motion_fraction, extract_clips
from boxrt.annotation.journal import Journal, format_clip_name
from boxrt.annotation.labeller import Labeller
from boxrt.annotation.settings import AnnotationSettings
from boxrt.annotation.source import SourceError, VideoSource, find_sources
from boxrt.data.folder import write_clip
from boxrt.errors import InputError

ClipStatus = Literal["kept", "below min_motion", "with no objects"]


@dataclass
class VideoResult:
    """The result of annotating one video in this run."""

    name: str
    clip_counts: Counter[ClipStatus] = field(default_factory=Counter)
    error: str | None = None  # why the video, or its remainder, was skipped

    def __str__(self) -> str:
        parts = [f"{count} {status}" for status, count in self.clip_counts.items()]
        if self.error:
            parts.append(f"{'remainder ' if parts else ''}skipped: {self.error}")
        return f"{self.name}: {', '.join(parts) or 'already annotated'}"


class AnnotationPipeline:
    """Annotates one video per iteration. An interruption loses at most one clip."""

    def __init__(
        self,
        videos: Path,
        output: Path,
        settings: AnnotationSettings,
        captions: Path | None = None,
        tracks: Path | None = None,
        device: str | None = None,
    ) -> None:
        if videos.resolve().is_relative_to(output.resolve()):
            raise InputError(
                f"cannot write {output}: it contains the input videos; choose another directory"
            )
        self._sources = find_sources(videos, captions, tracks)
        self._settings, self._labeller = settings, Labeller(settings, device)
        self._journal = Journal(output, settings)

    def __len__(self) -> int:
        return len(self._sources)

    def __iter__(self) -> Iterator[VideoResult]:
        # Iterate over copies, so that each video's cached tracks are freed after use.
        for source in map(replace, self._sources):
            result = VideoResult(source.name)
            try:
                result.clip_counts.update(self._annotate_video(source))
            except SourceError as error:
                result.error = str(error)
            yield result

    def _annotate_video(self, source: VideoSource) -> Iterator[ClipStatus]:
        source.validate_name()
        journal = self._journal
        if (progress := journal.load_progress(source)).finished:
            return
        journal.save_progress(source, progress)
        for clip_index, sampled_clip in enumerate(extract_clips(source.video, self._settings)):
            if clip_index >= progress.cuts:
                yield self._annotate_clip(source, clip_index, sampled_clip)
                progress.cuts = clip_index + 1
                journal.save_progress(source, progress)
        progress.finished = True
        journal.save_progress(source, progress)

    def _annotate_clip(
        self, source: VideoSource, clip_index: int, sampled_clip: SampledClip
    ) -> ClipStatus:
        if self._journal.has_clip(source, clip_index):  # the user may have edited its labels
            return "kept"
        frames, labeller = sampled_clip.to_rgb(), self._labeller
        if compute_motion_fraction(frames[0], frames[-1]) < self._settings.min_motion:
            return "below min_motion"
        name = format_clip_name(source, clip_index)
        clip = labeller.label_clip(name, source, sampled_clip, frames)
        if clip is None:
            return "with no objects"
        origin = labeller.describe_origin(source, sampled_clip)
        write_clip(self._journal.output_directory, clip, fps=self._settings.fps, origin=origin)
        return "kept"

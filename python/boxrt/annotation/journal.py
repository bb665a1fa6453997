"""Progress records in the output directory, from which an interrupted annotation run resumes."""

import shutil
from pathlib import Path

from pydantic import BaseModel

from boxrt.annotation.settings import AnnotationSettings
from boxrt.annotation.source import JOURNAL_DIRECTORY, SourceError, VideoSource
from boxrt.data.folder import get_clip_paths, list_visible_files
from boxrt.errors import InputError
from boxrt.files import atomic_write, make_directory
from boxrt.validation import translate_validation_errors


class VideoProgress(BaseModel):
    """The stored progress of one video."""

    fingerprint: str
    cuts: int = 0  # number of clips processed, whether kept or dropped
    finished: bool = False


class Journal:
    def __init__(self, output_directory: Path, settings: AnnotationSettings) -> None:
        self.output_directory = output_directory
        self._journal_directory = output_directory / JOURNAL_DIRECTORY
        path = self._journal_directory / "settings.json"
        make_directory(output_directory)
        if (saved := _read_model(path, AnnotationSettings) if path.exists() else None) == settings:
            return
        if list_visible_files(output_directory):
            raise InputError(_describe_conflict(output_directory, saved, settings))
        # No clips exist yet, so the settings may change, for example to fix a model name.
        shutil.rmtree(self._journal_directory, ignore_errors=True)
        _write_model(path, settings)

    def load_progress(self, source: VideoSource) -> VideoProgress:
        initial = VideoProgress(fingerprint=source.compute_fingerprint())
        path = self._get_progress_path(source)
        saved = _read_model(path, VideoProgress) if path.exists() else initial
        if saved.fingerprint == initial.fingerprint:
            return saved
        # Check one extra index: a run may be killed after writing a clip but before recording it.
        if any(self.has_clip(source, clip_index) for clip_index in range(saved.cuts + 1)):
            raise SourceError(
                "the video, its caption or its tracks changed after its clips were written; "
                f"rename the video, or remove {source.name}-* from {self.output_directory}"
            )
        return initial

    def save_progress(self, source: VideoSource, progress: VideoProgress) -> None:
        _write_model(self._get_progress_path(source), progress)

    def has_clip(self, source: VideoSource, clip_index: int) -> bool:
        _, labels_path = get_clip_paths(self.output_directory, format_clip_name(source, clip_index))
        return labels_path.exists()

    def _get_progress_path(self, source: VideoSource) -> Path:
        return self._journal_directory / "videos" / f"{source.name}.json"


def format_clip_name(source: VideoSource, clip_index: int) -> str:
    return f"{source.name}-{clip_index:04}"


def _describe_conflict(
    output_directory: Path, saved: AnnotationSettings | None, settings: AnnotationSettings
) -> str:
    if saved is None:
        return (
            f"{output_directory} contains files that `boxrt annotate` did not create; "
            "choose an empty directory"
        )
    differences = ", ".join(
        f"{name} {value!r}, not {getattr(settings, name)!r}"
        for name, value in saved
        if value != getattr(settings, name)
    )
    return (
        f"{output_directory} was created with {differences}; "
        "use the same settings, or choose another directory"
    )


def _read_model[Model: BaseModel](path: Path, model_class: type[Model]) -> Model:
    with translate_validation_errors(str(path)):
        return model_class.model_validate_json(path.read_bytes())


def _write_model(path: Path, model: BaseModel) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(model.model_dump_json(indent=2), encoding="utf-8")

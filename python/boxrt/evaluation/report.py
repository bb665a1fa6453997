"""An evaluation's results, as a table and as files."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from PIL.Image import Image

from boxrt.evaluation.rows import ROWS
from boxrt.files import StrPath, atomic_write, check_writable, make_directory

GROUND_TRUTH = "true"
TITLES = {name: row.title for name, row in ROWS.items()} | {GROUND_TRUTH: "the true clips"}

_FILE_NAMES = "results.md", "results.json", "sheet.png"
_HEADINGS = "Given", "mAP", "AP50", "AP75", "Last IoU", "mAP gain", "CLIPSIM", "FVD"


@dataclass(frozen=True)
class Scores:
    map: float
    ap50: float
    ap75: float
    last_iou: float
    clipsim: float | None = None
    fvd: float | None = None


@dataclass(frozen=True)
class Report:
    settings: Mapping[str, object]
    scores: Mapping[str, Scores]  # by row name; the ground truth is last
    skipped_metrics: Mapping[str, str]  # metric name -> reason
    contact_sheet: Image

    def compute_gain(self, row: str) -> float | None:
        """Return the ratio of mAP to the baseline row's, or None if that is missing or 0."""
        baseline = self._get_baseline_scores(row)
        return self.scores[row].map / baseline.map if baseline and baseline.map else None

    def to_markdown(self) -> str:
        lines = [_HEADINGS, *map(self._format_cells, self.scores)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, tuple("-" * width for width in widths))
        table = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
        settings = ", ".join(f"{name} {value}" for name, value in self.settings.items())
        return "\n\n".join([settings, table, "\n".join(self._format_notes())]).strip() + "\n"

    def to_json(self) -> str:
        rows = {
            row: asdict(scores) | {"gain": self.compute_gain(row)}
            for row, scores in self.scores.items()
        }
        fields = {"settings": self.settings, "rows": rows, "not_computed": self.skipped_metrics}
        return json.dumps({"version": 1, **fields}, indent=2) + "\n"

    def save(self, directory: StrPath) -> None:
        directory = prepare_output_directory(directory)
        with ExitStack() as stack:
            markdown_path, json_path, sheet_path = (
                stack.enter_context(atomic_write(directory / name)) for name in _FILE_NAMES
            )
            markdown_path.write_text(self.to_markdown(), encoding="utf-8")
            json_path.write_text(self.to_json(), encoding="utf-8")
            self.contact_sheet.save(sheet_path, "PNG")

    def _get_baseline_scores(self, row: str) -> Scores | None:
        return None if row == GROUND_TRUTH else self.scores.get(ROWS[row].baseline or "")

    def _format_cells(self, row: str) -> tuple[str, ...]:
        scores = self.scores[row]
        return (
            TITLES[row],
            *(f"{precision:.4f}" for precision in (scores.map, scores.ap50, scores.ap75)),
            f"{scores.last_iou:.3f}",
            _format_optional(self.compute_gain(row), "{:.1f}x"),
            _format_optional(scores.clipsim, "{:.4f}"),
            _format_optional(scores.fvd, "{:.0f}"),
        )

    def _format_notes(self) -> Iterator[str]:
        for row in self.scores:
            if self._get_baseline_scores(row) and self.compute_gain(row) is None:
                yield f"- The gain of '{TITLES[row]}' is undefined: mAP without boxes is 0."
        for metric, reason in self.skipped_metrics.items():
            yield f"- {metric} was not computed: {reason}."


def prepare_output_directory(path: StrPath) -> Path:
    """Create the directory, and raise `InputError` early if a report cannot be saved in it."""
    directory = make_directory(path)
    for name in _FILE_NAMES:
        check_writable(directory / name)
    return directory


def _format_optional(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)

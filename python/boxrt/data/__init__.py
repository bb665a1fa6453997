"""Datasets of video clips with boxes, for training and evaluation."""

from boxrt.data.clip import Dataset, LabelledClip, Split
from boxrt.data.shapes import ShapesDataset
from boxrt.errors import InputError
from boxrt.files import StrPath, expand_path

__all__ = ["Dataset", "LabelledClip", "Split", "check_output_outside_dataset", "open_data"]


def open_data(source: StrPath, split: Split) -> Dataset:
    """Open "shapes" or a directory written by `boxrt annotate`. A directory ignores `split`."""
    if source == "shapes":
        return ShapesDataset(split)
    from boxrt.data.splits import SplittableData

    return SplittableData(source)


def check_output_outside_dataset(output: StrPath, source: StrPath) -> None:
    is_inside = expand_path(output).resolve().is_relative_to(expand_path(source).resolve())
    if is_inside and source != "shapes":
        raise InputError(
            f"cannot write {output}: the dataset {source} would read its JSON files as labels; "
            "choose a directory outside the dataset"
        )

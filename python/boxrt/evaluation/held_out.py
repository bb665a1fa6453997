"""Selects the clips of a dataset that a model was not trained on."""

from boxrt.data import Dataset
from boxrt.data.splits import SplittableData
from boxrt.data.training_record import TrainingRecord
from boxrt.errors import InputError
from boxrt.files import StrPath


def exclude_training_clips(data: Dataset, *weights: StrPath | None) -> Dataset:
    """Return the clips of `open_data`'s result that these models and adapters never trained on."""
    if not isinstance(data, SplittableData):
        return data
    held_out, _ = data.split(TrainingRecord.find(*weights).find_clips(data))
    if not held_out:
        raise InputError(
            f"data: the model or its adapter was trained on every clip ({len(data):,}), so none "
            "can be scored; choose a directory that has other clips"
        )
    return held_out

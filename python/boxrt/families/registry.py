"""Finds the family that a model belongs to."""

from pkgutil import resolve_name

from boxrt.families.base import FamilyCheckpoint
from boxrt.hub.repository import Repository
from boxrt.hub.weights_spec import WeightsSpec

# Each family's `FamilyCheckpoint` class, imported on first use.
FAMILIES = {"unet3d": "boxrt.families.unet3d.checkpoint:Checkpoint"}
_DEFAULT_FAMILY = "unet3d"  # reports the missing files of a repository that no family matches


def find_checkpoint(weights: WeightsSpec) -> FamilyCheckpoint:
    repository = Repository.find(
        weights.model, validate=lambda found: _select_family(found).validate_files(found, weights)
    )
    return _select_family(repository).from_repository(repository, weights)


def _select_family(repository: Repository) -> type[FamilyCheckpoint]:
    matching = (path for path in FAMILIES.values() if resolve_name(path).matches(repository))
    family: type[FamilyCheckpoint] = resolve_name(next(matching, FAMILIES[_DEFAULT_FAMILY]))
    return family

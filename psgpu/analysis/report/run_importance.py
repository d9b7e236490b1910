"""The importance that a report shows for a run, and whether it is of that run's model."""

from typing import NamedTuple

from psgpu.analysis.importance_file import IMPORTANCE, Importance, Model, read_importance
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.errors import InputError, warn
from psgpu.system.storage import Location, reading


class RunImportance(NamedTuple):
    file: Location
    measured: Importance
    is_of_another_model: bool  # as far as that is known


def find_importance(output: Location | None, named: Location | None) -> RunImportance | None:
    """`named` is the user's file or its directory. Without it, the one in the run's output is taken, if it is sound."""
    found = _read_named(named) if named else _read_unasked(output)
    if found is None:
        return None
    file, importance = found
    own = _model_of(output, file) if output else None
    differs = own is not None and importance.model is not None and own.weights != importance.model.weights
    if differs:
        warn(f"{file} was measured on another model than that of {output}")
    return RunImportance(file, importance, differs)


def _read_named(place: Location) -> tuple[Location, Importance]:
    with reading(place):
        file = place / IMPORTANCE if place.kind == "directory" else place
    try:
        return file, read_importance(file)
    except InputError as error:
        with reading(file):
            if file.kind:
                raise
        raise InputError(f"{str(error).rstrip('.')}. psgpu-predict --importance writes it.") from None


def _read_unasked(output: Location | None) -> tuple[Location, Importance] | None:
    if output is None:
        return None
    file = output / IMPORTANCE
    try:
        with reading(file):
            return (file, read_importance(file)) if file.kind else None
    except InputError as error:
        warn(f"{str(error).rstrip('.')}. The report does without it.")
        return None


def _model_of(output: Location, shown: Location) -> Model | None:
    """A training job's is its newest checkpoint. A prediction names its model only in an importance.json."""
    try:
        return Model.of(open_checkpoint(output))
    except InputError:
        found = None if shown == output / IMPORTANCE else _read_unasked(output)
        return found[1].model if found else None

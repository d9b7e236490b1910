"""A dump's labels and predictions, with what else is asked for about each instance."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis.field_segments import FieldSegments
from psgpu.analysis.scored_rows import Floats, ScoredRows
from psgpu.data.key_hash import hash_texts
from psgpu.dump.dump_block import ABSENT, ID, DumpBlock
from psgpu.dump.dump_reader import Dump
from psgpu.errors import InputError, warn
from psgpu.native.pages import Growing
from psgpu.schema import Loss

Role = Literal["label", "prediction", "show"]

_LARGEST = float(np.finfo(np.float32).max)  # so that its square is finite
# The least value, the most, and the words for that.
_RANGES = {
    "binary": (0.0, 1.0, "from 0 to 1"),
    "squared": (-_LARGEST, _LARGEST, "a finite float32"),
    "show": (0.0, _LARGEST, "finite and at least 0"),
}


@dataclass(frozen=True, kw_only=True)
class Scores(ScoredRows):
    """Of the instances that have a label."""

    loss: Loss  # if it is "binary", labels and predictions are from 0 to 1
    unlabelled: int  # the instances that are left out
    ids: NDArray[np.uint64]  # hashed; empty unless asked for
    by: FieldSegments | None  # named, for metrics of each
    groups: FieldSegments | None  # unnamed, for GAUC


def read_scores(
    dump: Dump,
    label: str,
    prediction: str,
    by: str | None = None,
    group: str | None = None,
    ids: bool = False,
    *,
    show: str | None = None,
    loss: Loss = "binary",
) -> Scores:
    """Read the fields with these names, and with `ids` the instance ids. There must be an instance with a label.

    An instance has none if its label is NaN, or if its `show` is 0.
    """
    labels = Growing(np.float64)
    predictions = Growing(np.float64)
    shows = Growing(np.float64)
    id_hashes = Growing(np.uint64)
    segments = FieldSegments(by, named=True) if by else None
    groups = FieldSegments(group, named=False) if group else None
    divisions = [division for division in (segments, groups) if division is not None]
    unlabelled = 0

    wanted = {label, prediction, *(division.field for division in divisions)}
    if ids:
        wanted.add(ID)
    if show:
        wanted.add(show)
    for block in dump.blocks(wanted):
        if not len(block.lines):
            continue
        found = ScoredRows(
            labels=_numbers(dump, block, label, "label", loss),
            predictions=_numbers(dump, block, prediction, "prediction", loss),
            shows=_numbers(dump, block, show, "show", loss) if show else None,
        )
        kept = _labelled_instances(found)
        if kept is not None:
            found = found.take(kept)
        count = len(found.labels)
        unlabelled += len(block.lines) - count
        for division in divisions:
            division.add(dump, block, first_row=len(labels), kept=kept)
        labels.extend(count)[:] = found.labels
        predictions.extend(count)[:] = found.predictions
        if found.shows is not None:
            shows.extend(count)[:] = found.shows
        if ids:
            if block.ids is None or not len(block.ids.data):
                raise InputError(f"{block.path}: its instances have no ids to join on")
            hashes = hash_texts(block.ids)
            id_hashes.extend(count)[:] = hashes if kept is None else hashes[kept]

    if unlabelled and not len(labels):
        raise InputError(f'{dump.name}: none of its {unlabelled:,} instances has a label in "{label}"')
    if not len(labels):
        raise InputError(f"{dump.name} has no instances")
    if unlabelled:
        total = unlabelled + len(labels)
        warn(f'{dump.name}: left out {unlabelled:,} of {total:,} instances, which have no label in "{label}"')
    return Scores(
        labels=labels.array,
        predictions=predictions.array,
        shows=shows.array if show else None,
        loss=loss,
        unlabelled=unlabelled,
        ids=id_hashes.array,
        by=segments,
        groups=groups,
    )


def _labelled_instances(found: ScoredRows) -> NDArray[np.bool_] | None:
    """Return None if all have a label."""
    missing = np.isnan(found.labels)
    if found.shows is not None:
        missing |= found.shows == 0
    return ~missing if missing.any() else None


def _numbers(dump: Dump, block: DumpBlock, name: str, role: Role, loss: Loss) -> Floats:
    """One value for each instance, in the range of its role. A label may also be NaN.

    Of a prediction with two values it is the second, as in Paddle. A binary label of -1 is read as 0.
    """
    if name not in block.fields:
        raise dump.missing_field_error(name, block)
    column = block.fields[name]
    fewest_values = column.counts.min()
    if fewest_values == ABSENT:
        raise dump.missing_field_error(name, block, int(column.counts.argmin()))

    def error_at(row: int, problem: str) -> InputError:
        return InputError(f'{block.path}:{block.lines[row]}: "{name}" {problem}')

    # The outer tests are cheap, and nearly every block passes them.
    values = column.values
    if fewest_values != 1 or len(values) != len(column.counts):
        most_values = 2 if role == "prediction" and loss == "binary" else 1
        wrong = np.flatnonzero((column.counts < 1) | (column.counts > most_values))
        if len(wrong):
            raise error_at(wrong[0], f"has {column.counts[wrong[0]]} values, and a {role} has one")
        values = values[column.offsets[1:] - 1]
    least, most, rule = _RANGES["show" if role == "show" else loss]
    if not (values.min() >= least and values.max() <= most):  # NaN fails it too
        if role == "label" and loss == "binary":
            values = np.where(values == -1, 0, values)
        is_right = (values >= least) & (values <= most)
        if role == "label":
            is_right |= np.isnan(values)
        wrong = np.flatnonzero(~is_right)
        if len(wrong):
            raise error_at(wrong[0], f"is {values[wrong[0]]:g}, and a {role} is {rule}")
    return values

"""A dump's labels and predictions, with what else is asked for about each instance."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis.field_segments import FieldSegments
from psgpu.data.key_hash import hash_texts
from psgpu.dump.dump_block import ABSENT, ID, DumpBlock
from psgpu.dump.dump_reader import Dump
from psgpu.errors import InputError
from psgpu.native.pages import Growing

Floats = NDArray[np.float64]


@dataclass
class Scores:
    labels: Floats  # [instances], from 0 to 1; likewise the predictions
    predictions: Floats
    ids: NDArray[np.uint64]  # hashed; empty unless asked for
    by: FieldSegments | None  # named, for metrics of each
    groups: FieldSegments | None  # unnamed, for GAUC


def read_scores(
    dump: Dump, label: str, prediction: str, by: str | None = None, group: str | None = None, ids: bool = False
) -> Scores:
    """Read the fields with these names, and with `ids` the instance ids. There must be an instance."""
    labels = Growing(np.float64)
    predictions = Growing(np.float64)
    id_hashes = Growing(np.uint64)
    segments = FieldSegments(by, named=True) if by else None
    groups = FieldSegments(group, named=False) if group else None
    divisions = [division for division in (segments, groups) if division is not None]

    wanted = {label, prediction, *(division.field for division in divisions)}
    if ids:
        wanted.add(ID)
    for block in dump.blocks(wanted):
        count = len(block.lines)
        if not count:
            continue
        for division in divisions:
            division.add(dump, block, first_row=len(labels))
        labels.extend(count)[:] = _probabilities(dump, block, label, "label")
        predictions.extend(count)[:] = _probabilities(dump, block, prediction, "prediction")
        if ids:
            if block.ids is None or not len(block.ids.data):
                raise InputError(f"{block.path}: its instances have no ids to join on")
            id_hashes.extend(count)[:] = hash_texts(block.ids)
    if not len(labels):
        raise InputError(f"{dump.name} has no instances")
    return Scores(labels=labels.array, predictions=predictions.array, ids=id_hashes.array, by=segments, groups=groups)


def _probabilities(dump: Dump, block: DumpBlock, name: str, role: Literal["label", "prediction"]) -> Floats:
    """One value from 0 to 1 for each instance.

    Of a prediction with two values it is the second, as in Paddle. A label of -1 is read as 0.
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
        most_values = 1 if role == "label" else 2
        wrong = np.flatnonzero((column.counts < 1) | (column.counts > most_values))
        if len(wrong):
            raise error_at(wrong[0], f"has {column.counts[wrong[0]]} values, and a {role} has one")
        values = values[column.offsets[1:] - 1]
    if not (values.min() >= 0 and values.max() <= 1):  # NaN fails it too
        if role == "label":
            values = np.where(values == -1, 0, values)
        wrong = np.flatnonzero(~((values >= 0) & (values <= 1)))
        if len(wrong):
            raise error_at(wrong[0], f"is {values[wrong[0]]:g}, and a {role} is from 0 to 1")
    return values

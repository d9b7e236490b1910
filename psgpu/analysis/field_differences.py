"""The fields in which the same instances of two dumps differ."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from psgpu.analysis.id_join import Ids, join_ids
from psgpu.analysis.instance_store import FieldValues, InstanceStore
from psgpu.analysis.scored_rows import Floats
from psgpu.dump.dump_block import text_of
from psgpu.native.ragged import offsets_of


@dataclass
class FieldDifference:
    different: int = 0  # instances
    largest: float = 0.0  # of the finite differences
    example: str | None = None  # the id of an instance that differs


class FieldDifferences(NamedTuple):
    fields: dict[str, FieldDifference]  # those that both dumps have, in A's order
    id_texts: dict[int, str]  # by hash

    @property
    def first_different(self) -> str | None:
        return next((name for name, field in self.fields.items() if field.different), None)


def compare_fields(a: InstanceStore, b: InstanceStore, tolerance: float, named_ids: Ids) -> FieldDifferences:
    """Compare the instances whose id each dump has once. Whole numbers must be equal, and others within the tolerance.

    As this goes through all instances, it also finds the texts of `named_ids`.
    """
    assert a.shares == b.shares
    differences = {name: FieldDifference() for name in a.dump.fields if name in b.dump.fields}
    id_texts = {}
    for number in range(a.shares):
        in_a = a.share(number)
        in_b = b.share(number)
        for share in (in_a, in_b):
            for row in np.flatnonzero(np.isin(share.ids, named_ids)).tolist():
                id_texts[int(share.ids[row])] = text_of(share.id_texts, row)
        join = join_ids(in_a.ids, in_b.ids)
        for name, difference in differences.items():
            gaps = _gaps(in_a.field(name).take(join.rows_in_a), in_b.field(name).take(join.rows_in_b))
            different = np.flatnonzero(gaps > tolerance)
            difference.different += len(different)
            difference.largest = max(difference.largest, float(gaps[np.isfinite(gaps)].max(initial=0)))
            if len(different) and difference.example is None:
                difference.example = text_of(in_a.id_texts, join.rows_in_a[different[0]])
    return FieldDifferences(differences, id_texts)


def _gaps(a: FieldValues, b: FieldValues) -> Floats:
    """Each instance's largest difference. It is infinite for other lengths, other keys, or NaN on one side."""
    same_length = a.counts == b.counts
    gaps = np.where(same_length, 0, np.inf)
    compared = np.flatnonzero(same_length & (a.counts > 0))
    if not len(compared):
        return gaps
    if len(compared) < len(gaps):
        a = a.take(compared)
        b = b.take(compared)
    unequal = np.flatnonzero(a.values != b.values)  # usually few, or all
    value_gaps = np.zeros(len(a.values))
    if a.values.dtype == b.values.dtype == np.uint64:
        value_gaps[unequal] = np.inf
    else:
        value_gaps[unequal] = _number_gaps(a.values[unequal], b.values[unequal])
    gaps[compared] = np.maximum.reduceat(value_gaps, offsets_of(a.counts)[:-1])
    return gaps


def _number_gaps(a: Floats, b: Floats) -> Floats:
    with np.errstate(over="ignore"):
        gaps = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where(np.isnan(a) & np.isnan(b), 0, gaps)

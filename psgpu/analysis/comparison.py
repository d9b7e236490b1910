"""Two runs, A and B, joined on their instance ids."""

from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis.field_differences import RowNumbers, compare_fields, matches_in
from psgpu.analysis.metric_changes import changes
from psgpu.analysis.scored_rows import Floats
from psgpu.analysis.scores import Scores, read_scores
from psgpu.dump.dump_block import text_of
from psgpu.dump.dump_reader import Dump
from psgpu.errors import InputError
from psgpu.native.key_index import KeyIndex

Ids = NDArray[np.uint64]  # hashed


class _Join(NamedTuple):
    """The instances whose id each run has once, in A's order."""

    rows_in_a: RowNumbers
    rows_in_b: RowNumbers
    left_out: dict[str, Ids]  # the other ids, by the reason


def compare(
    dumps: tuple[Dump, Dump], label: str, prediction: str, by: str | None, tolerance: float, top: int
) -> dict[str, Any]:
    """What `psgpu-dump diff --json` prints. Its lists of ids, segments and instances have at most `top` entries.

    Ids that are repeated in either run are left out, and from the metrics also those whose labels differ.
    """
    dump_a, dump_b = dumps
    a = read_scores(dump_a, label, prediction, by=by, ids=True)
    b = read_scores(dump_b, label, prediction, ids=True)
    join = _join(a.ids, b.ids)
    if not len(join.rows_in_a):
        raise InputError(f"{dump_a.name} and {dump_b.name} have no id that each has once")
    same_label = a.labels[join.rows_in_a] == b.labels[join.rows_in_b]
    if not same_label.any():
        raise InputError(f'"{label}" differs for every joined instance, so the runs cannot be compared')
    left_out = join.left_out | {"labels_differ": a.ids[join.rows_in_a[~same_label]]}

    # From here on, rows are A's. B's prediction is NaN for an instance that is left out.
    rows = join.rows_in_a[same_label]
    predictions_b = np.full(len(a.ids), np.nan)
    predictions_b[rows] = b.predictions[join.rows_in_b[same_label]]
    moved = rows[_largest(np.abs(predictions_b[rows] - a.predictions[rows]), tolerance, top)]

    listed_ids = np.concatenate([a.ids[moved], *(ids[:top] for ids in left_out.values())])
    id_texts, value_count = _find_id_texts(dumps, listed_ids)
    fields = compare_fields(dump_a, dump_b, a.ids[join.rows_in_a], tolerance, value_count)
    return {
        **changes(a.labels[rows], a.predictions[rows], predictions_b[rows]),
        "ids": {
            reason: {"count": len(ids), "examples": [id_texts[id_] for id_ in ids[:top].tolist()]}
            for reason, ids in left_out.items()
        },
        "segments": _changed_segments(a, predictions_b)[:top],
        "instances": [
            {
                "ins_id": id_texts[int(a.ids[row])],
                "label": float(a.labels[row]),
                "a": float(a.predictions[row]),
                "b": float(predictions_b[row]),
            }
            for row in moved.tolist()
        ],
        "first_different_field": next((name for name, field in fields.items() if field.different), None),
        "fields": {name: asdict(field) for name, field in fields.items()},
        "fields_in_one_run": [name for dump in dumps for name in dump.fields if name not in fields],
    }


def _join(ids_a: Ids, ids_b: Ids) -> _Join:
    index = KeyIndex(len(ids_a))
    numbers_a = index.insert(ids_a)
    numbers_b = index.insert(ids_b)
    times_in_a = np.bincount(numbers_a, minlength=len(index))
    times_in_b = np.bincount(numbers_b, minlength=len(index))
    once_in_each = (times_in_a == 1) & (times_in_b == 1)
    rows_in_a = np.flatnonzero(once_in_each[numbers_a])
    row_in_b_by_number = np.empty(len(index), np.int64)
    row_in_b_by_number[numbers_b] = np.arange(len(ids_b))
    left_out = {
        "only_in_a": index.keys[times_in_b == 0],
        "only_in_b": index.keys[times_in_a == 0],
        "repeated_in_a": index.keys[times_in_a > 1],
        "repeated_in_b": index.keys[times_in_b > 1],
    }
    return _Join(rows_in_a, row_in_b_by_number[numbers_a[rows_in_a]], left_out)


def _largest(gaps: Floats, tolerance: float, top: int) -> RowNumbers:
    """The positions of the `top` largest gaps above the tolerance, largest first."""
    above = np.flatnonzero(gaps > tolerance)
    return above[np.argsort(-gaps[above], kind="stable")[:top]]


def _changed_segments(a: Scores, predictions_b: Floats) -> list[dict[str, Any]]:
    """The segments whose logloss changed, ordered by their part in the change of the total loss."""
    if a.by is None:
        return []
    segments: list[dict[str, Any]] = []
    for name, all_rows in zip(a.by.names, a.by.split(), strict=True):
        rows = all_rows[~np.isnan(predictions_b[all_rows])]
        if not len(rows):
            continue
        segment = {"segment": name, **changes(a.labels[rows], a.predictions[rows], predictions_b[rows])}
        if segment["logloss"]["change"] != 0:
            segments.append(segment)
    return sorted(segments, key=lambda segment: -abs(segment["logloss"]["change"]) * segment["samples"])


def _find_id_texts(dumps: tuple[Dump, Dump], ids: Ids) -> tuple[dict[int, str], int]:
    """The text of each hashed id. As this reads both dumps, it also returns the number of values in the larger."""
    index = KeyIndex()
    index.insert(ids)
    texts = {}
    most_values = 0
    for dump in dumps:
        values = 0
        for matches in matches_in(dump, index):
            values += sum(len(column.values) + len(column.counts) for column in matches.block.fields.values())
            for row, number in zip(matches.rows, matches.numbers, strict=True):
                texts[int(index.keys[number])] = text_of(matches.ids, row)
        most_values = max(most_values, values)
    return texts, most_values

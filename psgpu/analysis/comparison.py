"""Two runs, joined on their instance ids."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis.quality import losses, split
from psgpu.analysis.scores import Floats, Scores, read_scores, text_of
from psgpu.data.key_hash import hash_texts
from psgpu.dump.block_parser import Block, Column
from psgpu.dump.dump_reader import Dump
from psgpu.errors import InputError
from psgpu.native.key_index import KeyIndex
from psgpu.native.ragged import Ragged, offsets_of

_Z = 1.959963984540054  # of a two-sided 95% interval
_HELD_VALUES = 1 << 25  # of the first run, while fields are compared
Rows = NDArray[np.int64]


def changes(labels: Floats, first: Floats, second: Floats) -> dict[str, Any]:
    """Of AUC and logloss, with 95% intervals for the paired difference. That of AUC is DeLong's."""
    clicked, (our, their) = labels > 0, (losses(labels, predictions) for predictions in (first, second))
    result: dict[str, Any] = {
        "samples": len(labels),
        "auc": None,
        "logloss": _change(our.mean(), their.mean(), [their - our]),
    }
    if 0 < clicked.sum() < len(labels):
        ours, theirs = (_placements(predictions[clicked], predictions[~clicked]) for predictions in (first, second))
        result["auc"] = _change(ours[0].mean(), theirs[0].mean(), [b - a for a, b in zip(ours, theirs, strict=True)])
    return result


def _placements(positives: Floats, negatives: Floats) -> tuple[Floats, Floats]:
    """For each instance, the share of the other class that lies below it. Ties count half."""

    def shares(values: Floats, others: Floats) -> Floats:
        order, others, found = np.argsort(values), np.sort(others), np.empty(len(values))
        rising = values[order]
        found[order] = (np.searchsorted(others, rising, "left") + np.searchsorted(others, rising, "right")) / (
            2 * len(others)
        )
        return found

    return shares(positives, negatives), shares(negatives, positives)


def _change(first: Any, second: Any, differences: list[Floats]) -> dict[str, Any]:
    change, interval = float(second - first), None
    if min(map(len, differences)) > 1:
        margin = _Z * math.sqrt(sum(part.var(ddof=1) / len(part) for part in differences))
        interval = [change - margin, change + margin]
    return {"a": float(first), "b": float(second), "change": change, "interval": interval}


def compare(
    dumps: tuple[Dump, Dump], label: str, prediction: str, by: str | None, tolerance: float, top: int
) -> dict[str, Any]:
    """Ids that are repeated in either run, and for the metrics those whose labels differ, are left out."""
    a, b = read_scores(dumps[0], label, prediction, by, ids=True), read_scores(dumps[1], label, prediction, ids=True)
    index = KeyIndex(len(a.ids))
    codes = index.insert(a.ids), index.insert(b.ids)
    times = [np.bincount(own, minlength=len(index)) for own in codes]
    in_b = np.empty(len(index), np.int64)
    in_b[codes[1]] = np.arange(len(b.ids))
    joined = np.flatnonzero(((times[0] == 1) & (times[1] == 1))[codes[0]])
    if not len(joined):
        raise InputError(f"{dumps[0].name} and {dumps[1].name} have no id that each has once")
    agree = a.labels[joined] == b.labels[in_b[codes[0][joined]]]
    ours = joined[agree]
    if not len(ours):
        raise InputError(f'"{label}" differs for every joined instance, so the runs cannot be compared')
    second = np.full(len(a.ids), np.nan)
    second[ours] = b.predictions[in_b[codes[0][ours]]]
    gaps = np.abs(second[ours] - a.predictions[ours])
    moved = np.flatnonzero(gaps > tolerance)
    moved = ours[moved[np.argsort(-gaps[moved], kind="stable")[:top]]]

    odd = {
        "only_in_a": times[1] == 0,
        "only_in_b": times[0] == 0,
        "repeated_in_a": times[0] > 1,
        "repeated_in_b": times[1] > 1,
    }
    lists = {name: index.keys[chosen] for name, chosen in odd.items()} | {"labels_differ": a.ids[joined[~agree]]}
    names, held = _names(dumps, np.concatenate([a.ids[moved], *(keys[:top] for keys in lists.values())]))
    fields = _compare_fields(dumps, a.ids[joined], tolerance, 1 + held // _HELD_VALUES)
    return {
        **changes(a.labels[ours], a.predictions[ours], second[ours]),
        "ids": {
            name: {"count": len(keys), "examples": [names[key] for key in keys[:top].tolist()]}
            for name, keys in lists.items()
        },
        "segments": _segments(a, second)[:top],
        "instances": [
            {
                "ins_id": names[int(a.ids[row])],
                "label": float(a.labels[row]),
                "a": float(a.predictions[row]),
                "b": float(second[row]),
            }
            for row in moved.tolist()
        ],
        "first_different_field": next((name for name, field in fields.items() if field["different"]), None),
        "fields": fields,
        "fields_in_one_run": [name for dump in dumps for name in dump.fields if name not in fields],
    }


def _segments(a: Scores, second: Floats) -> list[dict[str, Any]]:
    """Those that moved, by their part in the change of the total loss."""
    found: list[dict[str, Any]] = []
    for name, rows in zip(a.by.names, split(a.by), strict=True) if a.by is not None else ():
        if len(rows := rows[~np.isnan(second[rows])]):
            found.append({"segment": name} | changes(a.labels[rows], a.predictions[rows], second[rows]))
    moved = [segment for segment in found if segment["logloss"]["change"]]
    return sorted(moved, key=lambda segment: -abs(segment["logloss"]["change"]) * segment["samples"])


def _chosen(dump: Dump, index: KeyIndex) -> Iterator[tuple[Block, Rows, NDArray[np.int32]]]:
    """Each block, its instances whose ids are in the index, and their numbers there."""
    for block in dump.blocks():
        if block.ids is not None and len(block.ids):
            found = index.find(hash_texts(block.ids))
            yield block, np.flatnonzero(found >= 0), found[found >= 0]


def _names(dumps: tuple[Dump, Dump], hashes: NDArray[np.uint64]) -> tuple[dict[int, str], int]:
    """The ids behind hashes, and the most values that a run has."""
    index, names, values = KeyIndex(), dict[int, str](), [0, 0]
    index.insert(hashes)
    for side, dump in enumerate(dumps):
        for block, rows, numbers in _chosen(dump, index):
            assert block.ids is not None
            values[side] += sum(len(column.values) + len(column.counts) for column in block.fields.values())
            names |= {
                int(index.keys[number]): text_of(block.ids, row) for row, number in zip(rows, numbers, strict=True)
            }
    return names, max(values)


def _compare_fields(dumps: tuple[Dump, Dump], ids: NDArray[np.uint64], tolerance: float, passes: int) -> dict[str, Any]:
    """Whole numbers must be equal, and others within the tolerance. It takes a share of the ids at a time."""
    result: dict[str, Any] = {
        name: {"different": 0, "largest": 0.0, "example": None} for name in dumps[0].fields if name in dumps[1].fields
    }
    for share in np.array_split(ids, passes):
        index, places, count = KeyIndex(len(share)), np.empty(len(share), np.int64), 0
        index.insert(share)
        parts: dict[str, list[Column]] = {name: [] for name in result}
        for block, rows, numbers in _chosen(dumps[0], index):
            places[numbers], count = count + np.arange(len(rows)), count + len(rows)
            for name, own in parts.items():
                own.append(_take(block.fields.get(name), rows))
        held = {name: _joined(own) for name, own in parts.items()}
        offsets = {name: column.offsets for name, column in held.items()}
        parts.clear()
        for block, rows, numbers in _chosen(dumps[1], index):
            for name, field in result.items():
                gaps = _gaps(_take(held[name], places[numbers], offsets[name]), _take(block.fields.get(name), rows))
                different = np.flatnonzero(gaps > tolerance)
                field["different"] += len(different)
                field["largest"] = max(field["largest"], float(gaps[np.isfinite(gaps)].max(initial=0)))
                if len(different) and field["example"] is None and block.ids is not None:
                    field["example"] = text_of(block.ids, rows[different[0]])
    return result


def _joined(parts: list[Column]) -> Column:
    values, exact, counts, whole = zip(*parts, strict=True)
    return Column(np.concatenate(values), np.concatenate(exact), np.concatenate(counts), all(whole))


def _take(column: Column | None, rows: Rows, offsets: Rows | None = None) -> Column:
    if column is None:
        return Column(np.empty(0), np.empty(0, np.uint64), np.full(len(rows), -1), True)
    offsets = column.offsets if offsets is None else offsets
    return Column(
        Ragged(column.values, offsets)[rows].data,
        Ragged(column.exact, offsets)[rows].data,
        column.counts[rows],
        column.whole,
    )


def _gaps(ours: Column, theirs: Column) -> Floats:
    """Each instance's largest difference. It is infinite for other lengths, other keys, or NaN on one side."""
    gaps, alike = (
        np.where(ours.counts == theirs.counts, 0, np.inf),
        np.flatnonzero((ours.counts == theirs.counts) & (ours.counts > 0)),
    )
    ours, theirs = _take(ours, alike), _take(theirs, alike)
    with np.errstate(invalid="ignore"):
        each = np.nan_to_num(np.abs(ours.values - theirs.values), nan=np.inf, posinf=np.inf)
    if ours.whole and theirs.whole:
        each[:] = np.inf
    each[(ours.exact == theirs.exact) | (np.isnan(ours.values) & np.isnan(theirs.values))] = 0
    if len(alike):
        gaps[alike] = np.maximum.reduceat(each, offsets_of(ours.counts)[:-1])
    return gaps

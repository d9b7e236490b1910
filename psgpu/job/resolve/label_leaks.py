"""Features that give a label away, such as a copy of it or a purchase that only follows a click.

Such a feature picks out rows that all have a click: those with one of its keys, or those with a number beyond all that
the other rows have. That is a leak if those rows are a good part of the clicks, and too many for chance.
"""

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import DENSE, Columns, label_columns
from psgpu.data.samples import Samples
from psgpu.errors import listing, warn

_MIN_SHARE_OF_CLICKS = 0.1
_MAX_CHANCE = 1e-6  # that any key or number of the data picks out as many clicks by luck
_MAX_KEYS = 1 << 20  # that are looked at
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # raw keys of different slots may be equal, and must count apart


def warn_of_leaks(columns: Columns, samples: Samples) -> None:
    schema = columns.schema
    if schema.click_counts:
        return
    samples = samples[: max(1, int(np.searchsorted(samples.keys.offsets, _MAX_KEYS)))]
    for target, column in zip(schema.targets, label_columns(schema), strict=True):
        labels = samples.values[:, column]
        is_known = ~np.isnan(labels)
        if target.loss != "binary" or not (labels == 1).any() or not (labels == 0).any():
            continue
        known = samples if is_known.all() else samples[np.flatnonzero(is_known)]
        picked = _rows_picked_out(columns, known, clicked=labels[is_known] == 1)
        clicks = int((labels == 1).sum())
        by_luck = np.log(_MAX_CHANCE / (len(known.keys.data) + schema.dense_dim + 1)) / np.log(clicks / len(known))
        fewest = max(by_luck, _MIN_SHARE_OF_CLICKS * clicks)
        if leaks := [f"{name} ({rows:,})" for name, rows in picked.items() if rows >= fewest and name != target.name]:
            warn(
                f'these features give the label "{target.name}" away, as each picks out many of the {clicks:,} clicks '
                f"in the first {len(known):,} rows, and no other row: {listing(leaks, 12)}. "
                "If one is not known before the click, --exclude it."
            )


def _rows_picked_out(columns: Columns, samples: Samples, clicked: NDArray[np.bool_]) -> dict[str, int]:
    """Return for each feature the most rows that it picks out."""
    schema = columns.schema
    by_key = _by_one_key(samples, clicked)
    features = set(schema.sparse)
    picked = {name: int(rows) for name, rows in zip(columns.keys, by_key, strict=True) if name in features}

    numbers = samples.values[:, DENSE : DENSE + schema.dense_dim]
    others = numbers[~clicked]
    beyond = np.maximum((numbers > others.max(axis=0)).sum(axis=0), (numbers < others.min(axis=0)).sum(axis=0))
    for name in schema.dense:
        places = columns.values[name]
        picked[name] = max(picked.get(name, 0), int(beyond[places.start - DENSE : places.stop - DENSE].max()))
    return picked


def _by_one_key(samples: Samples, clicked: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return for each slot the most rows that share a key which only clicked rows have."""
    row_count, slot_count = samples.sizes.shape
    rows, slots = np.divmod(np.repeat(np.arange(samples.sizes.size), samples.sizes.ravel()), slot_count)
    keys = samples.keys.data + slots.astype(np.uint64) * _MIXER
    in_clicked = clicked[rows]
    distinct, first, numbers = np.unique(keys[in_clicked], return_index=True, return_inverse=True)
    once_a_row = np.unique(numbers * row_count + rows[in_clicked]) // row_count
    counts = np.bincount(once_a_row, minlength=len(distinct))
    is_frequent = counts >= _MIN_SHARE_OF_CLICKS * clicked.sum()
    is_pure = ~np.isin(distinct[is_frequent], keys[~in_clicked])
    most = np.zeros(slot_count, np.int64)
    np.maximum.at(most, slots[in_clicked][first[is_frequent][is_pure]], counts[is_frequent][is_pure])
    return most

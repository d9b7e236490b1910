"""What a dump's fields and parameters look like, in bounded memory."""

import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.dump.block_parser import Column, Parameter
from psgpu.dump.dump_reader import Dump

_SAMPLE = 100_000  # values of a field, for its quantiles


class _Field:
    def __init__(self) -> None:
        self._counts = dict.fromkeys(("instances", "values", "empty", "zeros", "nan", "inf"), 0)
        self._widths, self._whole = set[int](), True
        self._finite, self._mean, self._squares = 0, 0.0, 0.0
        self._low, self._high = math.inf, -math.inf
        self._sample, self._tickets, self._random = np.empty(0), np.empty(0), np.random.default_rng(0)
        self._alive: NDArray[np.bool_] | None = None

    def add(self, column: Column) -> None:
        values, counts = column.values, column.counts[column.counts >= 0]
        single = column.offsets[:-1][column.counts == 1]
        finite, nan = values[np.isfinite(values)], int(np.isnan(values).sum())
        empty = (counts == 0).sum() + (values[single] == 0).sum()
        for name, count in zip(
            self._counts,
            (len(counts), len(values), empty, (values == 0).sum(), nan, len(values) - len(finite) - nan),
            strict=True,
        ):
            self._counts[name] += int(count)
        self._widths, self._whole = self._widths | set(np.unique(counts).tolist()), self._whole and column.whole
        if len(self._widths) == 1 and len(values):
            alive = (values.reshape(len(counts), -1) != 0).any(axis=0)
            self._alive = alive if self._alive is None else self._alive | alive
        if len(finite):
            total, gap = self._finite + len(finite), finite.mean() - self._mean
            self._squares += finite.var() * len(finite) + gap * gap * self._finite * len(finite) / total
            self._finite, self._mean = total, self._mean + gap * len(finite) / total
            self._low, self._high = min(self._low, finite.min()), max(self._high, finite.max())
            tickets = np.concatenate([self._tickets, self._random.random(len(finite))])
            kept = np.argpartition(tickets, min(_SAMPLE, len(tickets) - 1))[:_SAMPLE]
            self._sample, self._tickets = np.concatenate([self._sample, finite])[kept], tickets[kept]

    def described(self) -> dict[str, Any]:
        """A field of whole numbers above 1 is taken for keys, among which a single 0 is an empty slot."""
        keys, result = self._whole and self._high > 1, dict[str, Any](self._counts)
        numbers = dict.fromkeys(("mean", "std", "min", "p1", "p50", "p99", "max"))
        if self._finite:
            found = (
                self._mean,
                math.sqrt(self._squares / self._finite),
                self._low,
                *np.percentile(self._sample, [1, 50, 99]),
                self._high,
            )
            numbers = dict(zip(numbers, map(float, found), strict=True))
        dead = np.flatnonzero(~self._alive).tolist() if self._alive is not None and len(self._widths) == 1 else []
        result |= {
            "kind": "keys" if keys else "numbers",
            "width": [min(self._widths, default=0), max(self._widths, default=0)],
        }
        return (
            result
            | {"empty": result["empty"] if keys or self._high <= 0 or 0 in self._widths else 0, "dead_units": dead}
            | numbers
        )


def profile_fields(dump: Dump) -> dict[str, Any]:
    fields: dict[str, _Field] = {}
    for block in dump.blocks():
        for name, column in block.fields.items():
            fields.setdefault(name, _Field()).add(column)
    return {name: field.described() for name, field in fields.items()}


def profile_parameters(dump: Dump) -> dict[str, list[dict[str, Any]]]:
    """For each parameter and batch its norm, and its distance from the first batch's. Directories follow each other."""
    folders = {folder: i for i, folder in enumerate(dict.fromkeys(os.path.dirname(file.path) for file in dump.files))}

    def lines() -> Iterator[tuple[tuple[int, int], Parameter]]:
        for block in dump.blocks({"(parameters)"}):
            yield from (((folders[os.path.dirname(block.path)], line.batch), line) for line in block.parameters)

    first: dict[str, tuple[tuple[int, int], NDArray[np.float64]]] = {}
    for place, line in lines():
        if line.name not in first or place < first[line.name][0]:
            first[line.name] = place, line.values
    series: dict[str, dict[tuple[int, int], dict[str, Any]]] = {name: {} for name in first}
    for place, (name, batch, values) in lines() if first else ():
        start = first[name][1]
        with np.errstate(all="ignore"):
            sizes = np.linalg.norm(values), np.linalg.norm(values - start) if len(values) == len(start) else math.nan
        norm, drift = (float(size) if math.isfinite(size) else None for size in sizes)
        series[name][place] = {
            "batch": batch,
            "size": len(values),
            "norm": norm,
            "drift": drift,
            "not_finite": int((~np.isfinite(values)).sum()),
        }
    return {name: [points[place] for place in sorted(points)] for name, points in series.items()}

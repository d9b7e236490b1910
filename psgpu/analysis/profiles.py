"""What a dump's fields look like, in bounded memory."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis.scores import Floats
from psgpu.dump.dump_block import ABSENT, Column
from psgpu.dump.dump_reader import Dump

STATISTICS = ("mean", "std", "min", "p1", "p50", "p99", "max")
_SAMPLE_SIZE = 100_000  # values of a field, for its percentiles


class _Distribution:
    """The STATISTICS of finite values that arrive in parts. All but the percentiles are exact."""

    def __init__(self) -> None:
        self.low = math.inf
        self.high = -math.inf
        self._count = 0
        self._mean = 0.0
        self._squared_deviations = 0.0
        self._random = np.random.default_rng(0)
        self._sample = np.empty(0)
        self._priorities = np.empty(0)

    def add(self, values: Floats) -> None:
        if not len(values):
            return
        self.low = min(self.low, values.min())
        self.high = max(self.high, values.max())

        # Chan's formula for the mean and the variance of two parts together.
        total = self._count + len(values)
        gap = values.mean() - self._mean
        self._squared_deviations += values.var() * len(values) + gap * gap * self._count * len(values) / total
        self._mean += gap * len(values) / total
        self._count = total

        # Each value gets a random priority. Those with the lowest are a uniform sample of all values so far.
        priorities = np.concatenate([self._priorities, self._random.random(len(values))])
        kept = np.argpartition(priorities, min(_SAMPLE_SIZE, len(priorities) - 1))[:_SAMPLE_SIZE]
        self._sample = np.concatenate([self._sample, values])[kept]
        self._priorities = priorities[kept]

    def statistics(self) -> dict[str, float | None]:
        if not self._count:
            return dict.fromkeys(STATISTICS)
        p1, p50, p99 = np.percentile(self._sample, [1, 50, 99]).tolist()
        return {
            "mean": float(self._mean),
            "std": math.sqrt(self._squared_deviations / self._count),
            "min": float(self.low),
            "p1": p1,
            "p50": p50,
            "p99": p99,
            "max": float(self.high),
        }


class _FieldProfile:
    def __init__(self) -> None:
        self._counts = dict.fromkeys(("instances", "values", "empty", "zeros", "nan", "inf"), 0)
        self._widths: set[int] = set()
        self._whole = True
        self._distribution = _Distribution()
        self._ever_nonzero: NDArray[np.bool_] | None = None  # for each unit, as long as the field has one width

    def add(self, column: Column) -> None:
        values = column.values
        widths = column.counts[column.counts != ABSENT]
        single_values = values[column.offsets[:-1][column.counts == 1]]
        finite = values[np.isfinite(values)]
        nans = int(np.isnan(values).sum())
        self._counts["instances"] += len(widths)
        self._counts["values"] += len(values)
        self._counts["empty"] += int((widths == 0).sum() + (single_values == 0).sum())
        self._counts["zeros"] += int((values == 0).sum())
        self._counts["nan"] += nans
        self._counts["inf"] += len(values) - len(finite) - nans

        self._widths.update(np.unique(widths).tolist())
        self._whole = self._whole and column.whole
        self._distribution.add(finite)
        if len(self._widths) > 1:
            self._ever_nonzero = None
        elif len(values):
            nonzero = (values.reshape(len(widths), -1) != 0).any(axis=0)
            self._ever_nonzero = nonzero if self._ever_nonzero is None else self._ever_nonzero | nonzero

    def summary(self) -> dict[str, Any]:
        holds_keys = self._whole and self._distribution.high > 1  # whole numbers up to 1 are labels or flags
        # A dump writes an empty slot as a single 0. In a field that is no slot, that is a value like any other.
        may_be_slot = holds_keys or self._distribution.high <= 0 or 0 in self._widths
        return {
            **self._counts,
            "empty": self._counts["empty"] if may_be_slot else 0,
            "kind": "keys" if holds_keys else "numbers",
            "width": [min(self._widths, default=0), max(self._widths, default=0)],
            "dead_units": [] if self._ever_nonzero is None else np.flatnonzero(~self._ever_nonzero).tolist(),
            **self._distribution.statistics(),
        }


def profile_fields(dump: Dump) -> dict[str, Any]:
    """Each field's counts and STATISTICS. A dead unit is a position at which every instance has 0."""
    profiles: dict[str, _FieldProfile] = {}
    for block in dump.blocks():
        for name, column in block.fields.items():
            if name not in profiles:
                profiles[name] = _FieldProfile()
            profiles[name].add(column)
    return {name: profile.summary() for name, profile in profiles.items()}

"""How the dumped parameters move from batch to batch."""

import math
import os
from typing import Any, NamedTuple

import numpy as np

from psgpu.analysis.scored_rows import Floats
from psgpu.analysis.spool import Spool
from psgpu.dump.dump_block import PARAMETERS, DumpBlock
from psgpu.dump.dump_reader import Dump

Series = dict[str, list[dict[str, Any]]]


class _Moment(NamedTuple):
    """When a parameter was dumped. Each directory, such as an epoch's, counts its batches anew."""

    directory: int
    batch: int


def profile_parameters(dump: Dump) -> Series:
    """For each parameter, batch after batch: its norm, and as "drift" its distance from the first batch's values."""
    reader = ParameterReader()
    for block in dump.blocks({PARAMETERS}):
        reader.add(block)
    return reader.finish()


class ParameterReader:
    """Keeps all values until the end, as the batches are spread over the files and the first may come last."""

    def __init__(self) -> None:
        self._directories: dict[str, int] = {}
        self._spool: Spool[Floats] = Spool()
        self._places: dict[str, dict[_Moment, int]] = {}  # in the spool

    def add(self, block: DumpBlock) -> None:
        directory = self._directories.setdefault(os.path.dirname(block.path), len(self._directories))
        for name, batch, values in block.parameters:
            self._places.setdefault(name, {})[_Moment(directory, batch)] = self._spool.put(values)

    def finish(self) -> Series:
        series = {}
        for name, places in self._places.items():
            first = self._spool.get(places[min(places)])
            series[name] = [_point(moment.batch, self._spool.get(places[moment]), first) for moment in sorted(places)]
        return series


def _point(batch: int, values: Floats, first: Floats) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        return {
            "batch": batch,
            "size": len(values),
            "norm": _finite_norm(values),
            "drift": _finite_norm(values - first) if len(values) == len(first) else None,
            "not_finite": int((~np.isfinite(values)).sum()),
        }


def _finite_norm(values: Floats) -> float | None:
    norm = float(np.linalg.norm(values))
    return norm if math.isfinite(norm) else None

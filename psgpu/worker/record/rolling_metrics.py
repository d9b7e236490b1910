"""The metrics of a job's newest passes. Each prediction in them was made before the model had learned its sample."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from psgpu.analysis.metrics import Metrics
from psgpu.data.columns import Columns
from psgpu.worker.record.phase_metrics import phase_metrics

MOST_PASSES = 1000


class _Part(NamedTuple):
    samples: int
    buckets: dict[str, Tensor]  # sparse
    sums: dict[str, Tensor]


class RollingMetrics:
    """They cover the fewest whole passes that have `window` samples, and at most MOST_PASSES."""

    def __init__(self, columns: Columns, window: int) -> None:
        self._columns = columns
        self._window = window
        self._parts: deque[_Part] = deque()
        self._samples = 0
        self._buckets: dict[str, Tensor] = {}  # of all parts. Adding to them and taking from them is exact

    def add(self, summed: Mapping[str, Tensor], samples: int) -> Metrics:
        """Take in the `Statistics.summed` of one pass, and return the metrics of the window that ends with it."""
        part = _Part(
            samples=samples,
            buckets={name: tensor.double().to_sparse() for name, tensor in summed.items() if tensor.dim() == 2},
            sums={name: tensor for name, tensor in summed.items() if tensor.dim() == 1},
        )
        self._parts.append(part)
        self._count(part, sign=1)
        while self._samples - self._parts[0].samples >= self._window or len(self._parts) > MOST_PASSES:
            self._count(self._parts.popleft(), sign=-1)
        # Running totals of these would gather rounding errors for months.
        sums = {name: torch.stack([own.sums[name] for own in self._parts]).sum(0) for name in part.sums}
        return phase_metrics(self._columns, self._buckets | sums, gaucs={})

    def _count(self, part: _Part, sign: int) -> None:
        self._samples += sign * part.samples
        for name, buckets in part.buckets.items():
            if name not in self._buckets:
                self._buckets[name] = torch.zeros(buckets.shape, dtype=torch.float64)
            self._buckets[name].add_(buckets, alpha=sign)

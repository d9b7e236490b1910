"""The kernels on the CPU."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from psgpu.embedding.backend import Cache, Kernels, Routing
from psgpu.native.jit import add, at, copy, prefetch, specialised
from psgpu.table.layout import Layout
from psgpu.table.rules import apply_pushes, read_counts
from psgpu.table.store.packed_rows import finite

Integers = NDArray[np.int32]
Floats = NDArray[np.float32]
_AHEAD = 16


class NumbaKernels(Kernels):
    def gather(self, cache: Cache, targets: Tensor, out: Tensor) -> None:
        _gather((self.layout, out.shape[1]))(cache.rows.numpy(), targets.numpy(), out.numpy())

    def pool(self, weights: Tensor, routing: Routing, out: Tensor) -> None:
        _pool(weights.shape[1])(weights.numpy(), routing.inverse.numpy(), routing.offsets.numpy(), out.numpy())

    def merge(self, grads: Tensor, routing: Routing, out: Tensor) -> None:
        _merge(self.layout.width)(grads.numpy(), routing.inverse.numpy(), routing.offsets.numpy(), out.numpy())

    def update(
        self,
        cache: Cache,
        targets: Tensor,
        counts: Tensor,
        grads: Tensor,
        routing: Routing,
        scale: float,
        bad: Tensor,
    ) -> None:
        buffer = self.buffer("update", routing.distinct, self.layout.width)
        self.merge(grads, routing, buffer)
        merged = buffer.numpy()
        if not finite(merged.reshape(-1)):
            bad.fill_(np.nan)
        if bad.item() == 0:
            keys, rows = cache.keys.numpy().view(np.uint64), cache.rows.numpy()
            apply_pushes(self.layout)(
                self.settings,
                np.uint64(self.seed),
                keys,
                rows,
                targets.numpy(),
                counts.numpy(),
                merged,
                scale,
            )


@specialised
def _gather(shape: tuple[Layout, int]) -> Callable[..., None]:
    layout, columns = shape
    width, words = layout.width, layout.words

    def run(rows: Floats, targets: Integers, out: Floats) -> None:
        target = at(targets, 0)
        for i in range(len(targets)):
            if i + _AHEAD < len(targets):
                for line in range(0, min(width + 4, 256), 16):
                    prefetch(at(rows, target[i + _AHEAD] * words + line))
            row, values = at(rows, target[i] * words), at(out, i * columns)
            if columns > width:
                values[0], values[1] = read_counts(layout, row)
            copy(at(values, columns - width), at(row, layout.weights), width)

    return run


@specialised
def _pool(width: int) -> Callable[..., None]:
    def run(weights: Floats, inverse: Integers, offsets: Integers, out: Floats) -> None:
        row, offset = at(inverse, 0), at(offsets, 0)
        if not len(offsets):
            for bag in range(len(inverse)):
                if width > 16 and bag + _AHEAD < len(inverse):
                    for line in range(0, min(width, 256), 16):
                        prefetch(at(weights, row[bag + _AHEAD] * width + line))
                copy(at(out, bag * width), at(weights, row[bag] * width), width)
            return
        for bag in range(len(offsets) - 1):
            total = at(out, bag * width)
            for column in range(width):
                total[column] = 0
            for i in range(offset[bag], offset[bag + 1]):
                add(total, at(weights, row[i] * width), width)

    return run


@specialised
def _merge(width: int) -> Callable[..., None]:
    def run(grads: Floats, inverse: Integers, offsets: Integers, out: Floats) -> None:
        row, offset = at(inverse, 0), at(offsets, 0)
        for i in range(out.size):
            at(out, i)[0] = 0
        if not len(offsets):
            for bag in range(len(inverse)):
                if width > 16 and bag + _AHEAD < len(inverse):
                    for line in range(0, min(width, 256), 16):
                        prefetch(at(out, row[bag + _AHEAD] * width + line))
                add(at(out, row[bag] * width), at(grads, bag * width), width)
            return
        for bag in range(len(offsets) - 1):
            for i in range(offset[bag], offset[bag + 1]):
                add(at(out, row[i] * width), at(grads, bag * width), width)

    return run

"""The pool and update kernels on the CPU.

Each is compiled for its width, so that a row is copied or added by a few vector instructions. The loops that
prefetch a row are written out in each kernel, as LLVM does not unroll them in a shared function.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from psgpu.embedding.backend import Cache, Kernels, Routing
from psgpu.native.jit import add, at, copy, prefetch, specialised
from psgpu.table.layout import CLICK, LINE_WORDS, PREFETCH_WORDS, SHOW, Layout
from psgpu.table.rules import apply_pushes, read_counts
from psgpu.table.store.packed_rows import finite

Integers = NDArray[np.int32]
Floats = NDArray[np.float32]

_ROWS_AHEAD = 16  # how far ahead rows are prefetched, as they are visited in no order
_WORDS_BEFORE_WEIGHTS = 4  # in the usual row: show, click, slot and has_embedx
# With less work than this for each thread, handing it out takes longer than it saves.
_LEAST_GATHERED = 8192  # rows
_LEAST_POOLED = 32768  # keys
_LEAST_UPDATED = 2048  # rows


class NumbaKernels(Kernels):
    """Threads take different rows or bags, so no sum changes its order. `merge` cannot be split that way."""

    def gather(self, cache: Cache, targets: Tensor, out: Tensor) -> None:
        gather = _gather(self.layout, out.shape[1])
        rows = cache.rows.numpy()
        target_array = targets.numpy()
        weights = out.numpy()
        self._in_parts(lambda part: gather(rows, target_array[part], weights[part]), len(targets), _LEAST_GATHERED)

    def pool(self, weights: Tensor, routing: Routing, out: Tensor) -> None:
        if routing.factors is not None:
            self._pool_with_factors(weights, routing, routing.factors.numpy(), out)
            return
        pool = pool_kernel(weights.shape[1])
        weight_array = weights.numpy()
        inverse = routing.inverse.numpy()
        offsets = routing.offsets.numpy()
        sums = out.numpy().reshape(routing.bags, weights.shape[1])

        def pool_bags(part: slice) -> None:
            if len(offsets):
                pool(weight_array, inverse, offsets[part.start : part.stop + 1], sums[part])
            else:
                pool(weight_array, inverse[part], offsets, sums[part])

        least_bags = _LEAST_POOLED * routing.bags // max(1, len(inverse))
        self._in_parts(pool_bags, routing.bags, least_bags)

    def merge(self, grads: Tensor, routing: Routing, out: Tensor) -> None:
        width = self.layout.width
        inverse = routing.inverse.numpy()
        if routing.factors is None:
            _merge(width)(grads.numpy(), inverse, routing.offsets.numpy(), out.numpy())
        else:
            _merge_with_factors(width)(grads.numpy(), inverse, _offsets(routing), routing.factors.numpy(), out.numpy())

    def update(
        self,
        cache: Cache,
        targets: Tensor,
        counts: Tensor,
        grads: Tensor,
        routing: Routing,
        scale: Tensor,
        bad: Tensor,
    ) -> None:
        self._count_step()
        buffer = self.buffer("update", routing.distinct, self.layout.width)
        self.merge(grads, routing, buffer)
        merged = buffer.numpy()
        if not finite(merged.reshape(-1)):
            bad.fill_(np.nan)
        if bad.item() != 0:
            return
        apply = apply_pushes(self.layout)
        settings = self.settings.numpy()
        keys = cache.keys.numpy().view(np.uint64)
        rows = cache.rows.numpy()
        target_array = targets.numpy()
        count_array = counts.numpy()
        factor = scale.item()

        def update_rows(part: slice) -> None:
            apply(
                settings=settings,
                seed=np.uint64(self.seed),
                keys=keys,
                rows=rows,
                targets=target_array[part],
                counts=count_array[part],
                grads=merged[part],
                scale=factor,
            )

        self._in_parts(update_rows, len(targets), _LEAST_UPDATED)

    def _pool_with_factors(self, weights: Tensor, routing: Routing, factors: Floats, out: Tensor) -> None:
        columns = weights.shape[1]
        pool = weighted_pool_kernel(columns, columns - self.layout.width)
        weight_array = weights.numpy()
        inverse = routing.inverse.numpy()
        offsets = _offsets(routing)
        sums = out.numpy().reshape(routing.bags, columns)

        def pool_bags(part: slice) -> None:
            pool(weight_array, inverse, offsets[part.start : part.stop + 1], factors, sums[part])

        self._in_parts(pool_bags, routing.bags, _LEAST_POOLED * routing.bags // max(1, len(inverse)))

    def _in_parts(self, work: Callable[[slice], None], length: int, least: int) -> None:
        self.threads.map(work, self.threads.ranges(length, least))


def _offsets(routing: Routing) -> Integers:
    """Return the bags' offsets, even if every bag holds one key."""
    return routing.offsets.numpy() if len(routing.offsets) else np.arange(routing.bags + 1, dtype=np.int32)


@specialised
def _gather(layout: Layout, columns: int) -> Callable[..., None]:
    width = layout.width
    words = layout.words
    with_counts = columns > width

    def run(rows: Floats, targets: Integers, out: Floats) -> None:
        target = at(targets, 0)
        for i in range(len(targets)):
            if i + _ROWS_AHEAD < len(targets):
                for word in range(0, min(_WORDS_BEFORE_WEIGHTS + width, PREFETCH_WORDS), LINE_WORDS):
                    prefetch(at(rows, target[i + _ROWS_AHEAD] * words + word))
            row = at(rows, target[i] * words)
            values = at(out, i * columns)
            if with_counts:
                values[SHOW], values[CLICK] = read_counts(layout, row)
            copy(at(values, columns - width), at(row, layout.weights), width)

    return run


@specialised
def pool_kernel(width: int) -> Callable[..., None]:
    is_wide = width > LINE_WORDS  # a batch's narrow rows fit the processor's cache, and need no prefetch

    def run(weights: Floats, inverse: Integers, offsets: Integers, out: Floats) -> None:
        row = at(inverse, 0)
        offset = at(offsets, 0)
        if len(offsets) == 0:  # every bag holds one key
            for bag in range(len(inverse)):
                if is_wide and bag + _ROWS_AHEAD < len(inverse):
                    for word in range(0, min(width, PREFETCH_WORDS), LINE_WORDS):
                        prefetch(at(weights, row[bag + _ROWS_AHEAD] * width + word))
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
    is_wide = width > LINE_WORDS

    def run(grads: Floats, inverse: Integers, offsets: Integers, out: Floats) -> None:
        row = at(inverse, 0)
        offset = at(offsets, 0)
        for i in range(out.size):
            at(out, i)[0] = 0
        if len(offsets) == 0:  # every bag holds one key
            for bag in range(len(inverse)):
                if is_wide and bag + _ROWS_AHEAD < len(inverse):
                    for word in range(0, min(width, PREFETCH_WORDS), LINE_WORDS):
                        prefetch(at(out, row[bag + _ROWS_AHEAD] * width + word))
                add(at(out, row[bag] * width), at(grads, bag * width), width)
            return
        for bag in range(len(offsets) - 1):
            for i in range(offset[bag], offset[bag + 1]):
                add(at(out, row[i] * width), at(grads, bag * width), width)

    return run


@specialised
def weighted_pool_kernel(width: int, count_columns: int) -> Callable[..., None]:
    def run(weights: Floats, inverse: Integers, offsets: Integers, factors: Floats, out: Floats) -> None:
        for bag in range(len(offsets) - 1):
            total = at(out, bag * width)
            for column in range(width):
                total[column] = 0
            for i in range(offsets[bag], offsets[bag + 1]):
                row = at(weights, inverse[i] * width)
                factor = factors[i]
                for column in range(count_columns):
                    total[column] += row[column]
                for column in range(count_columns, width):
                    total[column] += factor * row[column]

    return run


@specialised
def _merge_with_factors(width: int) -> Callable[..., None]:
    def run(grads: Floats, inverse: Integers, offsets: Integers, factors: Floats, out: Floats) -> None:
        for i in range(out.size):
            at(out, i)[0] = 0
        for bag in range(len(offsets) - 1):
            grad = at(grads, bag * width)
            for i in range(offsets[bag], offsets[bag + 1]):
                total = at(out, inverse[i] * width)
                factor = factors[i]
                for column in range(width):
                    total[column] += factor * grad[column]

    return run

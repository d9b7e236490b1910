"""The kernels on a GPU, or on the CPU under Triton's interpreter.

A program takes a tile of ROWS whole rows, so any width is one launch. Element offsets are 64-bit.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from psgpu.config.table_config import TableConfig
from psgpu.embedding.backend import Cache, Kernels, Routing
from psgpu.embedding.cuda.segments import Segments, make_segments
from psgpu.embedding.cuda.triton_rules import create_embedx, earns_embedx, step
from psgpu.table import layout as L

EMBED, EMBEDX, SHOW_SCALE = map(tl.constexpr, (L.EMBED, L.EMBEDX, L.SHOW_SCALE))
_TILE = 1024  # elements: eight for each thread


class TritonKernels(Kernels):
    def __init__(self, table: TableConfig, seed: int, device: torch.device) -> None:
        super().__init__(table, seed, device)
        self._settings = torch.from_numpy(self.settings).to(device)
        self._seed = torch.tensor([seed], dtype=torch.int64, device=device)

    def route(self, bags: int, distinct: int, inverse: NDArray[np.int32], offsets: NDArray[np.int32]) -> Routing:
        routing = super().route(bags, distinct, inverse, offsets)
        return routing._replace(segments=make_segments(distinct, inverse, offsets))

    def gather(self, cache: Cache, targets: Tensor, out: Tensor) -> None:
        layout, width = self.layout, out.shape[1]
        where = {"WORDS": layout.words, "COUNT_WORDS": layout.count_words, "FIRST": layout.weights}
        arrays = cache.rows, self._counts(cache), targets, out
        self._over_rows(_gather, len(targets), width, *arrays, **where, WIDTH=width, COUNTS=width - layout.width)

    def pool(self, weights: Tensor, routing: Routing, out: Tensor) -> None:
        self._sum(weights, weights, Segments(routing.inverse, routing.offsets), out.view(-1, weights.shape[1]))

    def merge(self, grads: Tensor, routing: Routing, out: Tensor) -> None:
        self._sum(grads, self._partial_sums(grads, routing), routing.segments[-1], out)

    def update(
        self, cache: Cache, targets: Tensor, counts: Tensor, grads: Tensor, routing: Routing, scale: float, bad: Tensor
    ) -> None:
        merging = grads, self._partial_sums(grads, routing), *routing.segments[-1]
        table = self._settings, self._seed, cache.keys, cache.rows, self._counts(cache)
        layout = {name.upper(): value for name, value in self.layout._asdict().items()}
        layout["EMBEDX_WEIGHTS"] = layout.pop("EMBEDX")
        self._over_rows(
            _update, len(targets), self.layout.embedx_dim, *merging, *table, targets, counts, scale, bad, **layout
        )

    def launch(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        kernel[(programs,)](*arguments, **constants, enable_fp_fusion=False)

    def _over_rows(self, kernel: Any, count: int, width: int, *arguments: Any, **constants: Any) -> None:
        columns = 1 << max(0, width - 1).bit_length()
        rows = min(128, max(1, _TILE // columns))
        if count:
            self.launch(kernel, -(-count // rows), count, *arguments, **constants, ROWS=rows, COLUMNS=columns)

    def _counts(self, cache: Cache) -> Tensor:
        return cache.rows.view(torch.float64) if self.layout.count_words == 2 and len(cache.rows) else cache.rows

    def _sum(self, values: Tensor, partials: Tensor, segments: Segments, out: Tensor) -> None:
        count, width = out.shape
        one_each = not len(segments.starts)
        self._over_rows(_sum, count, width, values, partials, *segments, out, WIDTH=width, ONE_EACH=one_each)

    def _partial_sums(self, grads: Tensor, routing: Routing) -> Tensor:
        sizes = [len(segments.starts) - 1 for segments in routing.segments[:-1]]
        partials = self.buffer("partial sums", sum(sizes) + 1, self.layout.width)
        for segments, out in zip(routing.segments, partials.split([*sizes, 1])[:-1], strict=False):
            self._sum(grads, partials, segments, out)
        return partials


@triton.jit
def _own_rows(count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    number = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return number, number < count


@triton.jit
def _segment_sums(
    values: tl.tensor,
    partials: tl.tensor,
    terms: tl.tensor,
    starts: tl.tensor,
    number: tl.tensor,
    live: tl.tensor,
    FRONT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The sums of column 0 if FRONT is 1, and of the other columns. Terms are added in their order."""
    column = FRONT + tl.arange(0, COLUMNS)[None, :]
    start = tl.load(starts + number, mask=live, other=0)
    length = tl.load(starts + number + 1, mask=live, other=0) - start
    front, rest = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    i, longest = 0, tl.max(length)
    while i < longest:
        more = i < length
        term = tl.load(terms + start + i, mask=more, other=0).to(tl.int64)
        source = tl.where(term < 0, partials + (-1 - term) * WIDTH, values + term * WIDTH)
        if FRONT:
            front += tl.load(source, mask=more, other=0.0)
        rest += tl.load(source + column, mask=more & (column < WIDTH), other=0.0)
        i += 1
    return front, rest


@triton.jit(do_not_specialize=["count"])
def _gather(
    count: tl.tensor,
    rows: tl.tensor,
    row_counts: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    WORDS: tl.constexpr,
    COUNT_WORDS: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    number, live = _own_rows(count, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    target, mask = tl.load(targets + number, mask=live, other=0).to(tl.int64), live & (column < WIDTH)
    values = tl.load(rows + target * WORDS + (FIRST - COUNTS) + column, mask=mask, other=0.0)
    if COUNTS:
        counts = tl.load(row_counts + target * (WORDS // COUNT_WORDS) + column, mask=live & (column < 2), other=0.0)
        values = tl.where(column < 2, counts.to(tl.float32), values)
    tl.store(out + number * WIDTH + column, values, mask=mask)


@triton.jit(do_not_specialize=["count", "out"])
def _sum(
    count: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    terms: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ONE_EACH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    number, live = _own_rows(count, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    mask = live & (column < WIDTH)
    if ONE_EACH:
        term = tl.load(terms + number, mask=live, other=0).to(tl.int64)
        sums = tl.load(values + term * WIDTH + column, mask=mask, other=0.0)
    else:
        _, sums = _segment_sums(values, partials, terms, starts, number, live, 0, WIDTH, ROWS, COLUMNS)
    tl.store(out + number * WIDTH + column, sums, mask=mask)


@triton.jit(do_not_specialize=["count"])
def _update(
    count: tl.tensor,
    grads: tl.tensor,
    partials: tl.tensor,
    terms: tl.tensor,
    starts: tl.tensor,
    settings: tl.tensor,
    seed: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    row_counts: tl.tensor,
    targets: tl.tensor,
    counts: tl.tensor,
    scale: tl.tensor,
    bad: tl.tensor,
    COUNT_WORDS: tl.constexpr,
    EMBED_DIM: tl.constexpr,
    EMBEDX_DIM: tl.constexpr,
    EMBED_RULE: tl.constexpr,
    EMBEDX_RULE: tl.constexpr,
    SLOT: tl.constexpr,
    HAS_EMBEDX: tl.constexpr,
    WEIGHTS: tl.constexpr,
    EMBEDX_WEIGHTS: tl.constexpr,
    EMBED_STATE: tl.constexpr,
    EMBEDX_STATE: tl.constexpr,
    END: tl.constexpr,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    number, live = _own_rows(count, ROWS)
    front, rest = _segment_sums(
        grads, partials, terms, starts, number, live, EMBED_DIM, EMBED_DIM + EMBEDX_DIM, ROWS, COLUMNS
    )
    poison = front * 0.0 + tl.sum(rest * 0.0, axis=1)[:, None]  # NaN if any term is not finite
    tl.store(bad + number * 0, poison, mask=live & (poison != 0))
    live = live & (poison == 0) & (tl.load(bad + number * 0) == 0)

    target = tl.load(targets + number, mask=live, other=0).to(tl.int64)
    row, totals = rows + target * WORDS, row_counts + target * (WORDS // COUNT_WORDS)
    pushed = counts + 3 * number
    shows, slot = tl.load(pushed, mask=live, other=0.0), tl.load(pushed + 2, mask=live, other=0.0)
    show = tl.load(totals, mask=live, other=0.0) + shows
    click = tl.load(totals + 1, mask=live, other=0.0) + tl.load(pushed + 1, mask=live, other=0.0)
    has_embedx = tl.load(row + HAS_EMBEDX, mask=live, other=0.0) != 0
    tl.debug_barrier()  # every thread has read the row's counts and its mark before any changes them
    tl.store(totals, show, mask=live)
    tl.store(totals + 1, click, mask=live)
    tl.store(row + SLOT, slot, mask=live & (slot >= 0))

    per_show = 1 / tl.where(tl.load(settings + SHOW_SCALE) * shows > 0, shows, 1.0).to(tl.float64)
    if EMBED_DIM:
        grad = front.to(tl.float64) * scale
        step(settings + EMBED, row + WEIGHTS, row + EMBED_STATE, live, grad, per_show, EMBED_RULE, 1, 1)
    if EMBEDX_DIM:
        part, weights, grads64 = settings + EMBEDX, row + EMBEDX_WEIGHTS, rest.to(tl.float64) * scale
        step(part, weights, row + EMBEDX_STATE, has_embedx, grads64, per_show, EMBEDX_RULE, EMBEDX_DIM, COLUMNS)
        new = live & ~has_embedx & earns_embedx(settings, show.to(tl.float64), click.to(tl.float64))
        if tl.max(new.to(tl.int32)) > 0:
            key = tl.load(keys + target, mask=new, other=0) ^ tl.load(seed)
            create_embedx(part, key, weights, row + END, new, EMBEDX_RULE, EMBEDX_DIM, COLUMNS)
            tl.store(row + HAS_EMBEDX, 1.0, mask=new)

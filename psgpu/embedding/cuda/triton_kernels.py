"""The kernels on a GPU, or on the CPU under Triton's interpreter.

A program takes a tile of ROWS whole rows, so any width is one launch. COLUMNS is the width rounded up to a power of
two. In a program, `number` [ROWS, 1] holds the numbers of its rows, and `live` masks those beyond the last. Element
offsets are 64-bit. `row_counts` is the memory of `rows` again, typed as show and click are.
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
from psgpu.native.threads import ONE_THREAD, Threads
from psgpu.table import layout as L

# A kernel may read only those globals that are constexpr.
EMBED = tl.constexpr(L.EMBED)
EMBEDX = tl.constexpr(L.EMBEDX)
SHOW_SCALE = tl.constexpr(L.SHOW_SCALE)
COUNT_COLUMNS = tl.constexpr(L.COUNT_COLUMNS)
CLICK = tl.constexpr(L.CLICK)
PUSHED_SLOT = tl.constexpr(L.SLOT)

_THREADS = 128  # in a program, by Triton's default of four warps
_TILE_ELEMENTS = 8 * _THREADS


class TritonKernels(Kernels):
    def __init__(self, table: TableConfig, seed: int, device: torch.device, threads: Threads = ONE_THREAD) -> None:
        super().__init__(table, seed, device, threads)
        self._settings = torch.from_numpy(self.settings).to(device)
        self._seed = torch.tensor([seed], dtype=torch.int64, device=device)

    def route(self, bags: int, distinct: int, inverse: NDArray[np.int32], offsets: NDArray[np.int32]) -> Routing:
        routing = super().route(bags, distinct, inverse, offsets)
        return routing._replace(segments=make_segments(distinct, inverse, offsets))

    def gather(self, cache: Cache, targets: Tensor, out: Tensor) -> None:
        layout = self.layout
        width = out.shape[1]
        self._launch_over_rows(
            _gather,
            count=len(targets),
            width=width,
            arguments=(cache.rows, self._row_counts(cache), targets, out),
            WORDS=layout.words,
            COUNT_WORDS=layout.count_words,
            WEIGHTS=layout.weights,
            WIDTH=width,
            COUNTS=width - layout.width,
        )

    def pool(self, weights: Tensor, routing: Routing, out: Tensor) -> None:
        bags = Segments(terms=routing.inverse, starts=routing.offsets)
        # No term is a partial sum, so any tensor will do for those.
        self._sum(weights, partials=weights, segments=bags, out=out.view(-1, weights.shape[1]))

    def merge(self, grads: Tensor, routing: Routing, out: Tensor) -> None:
        self._sum(grads, self._partial_sums(grads, routing), routing.segments[-1], out)

    def update(
        self, cache: Cache, targets: Tensor, counts: Tensor, grads: Tensor, routing: Routing, scale: float, bad: Tensor
    ) -> None:
        layout = self.layout
        segments = routing.segments[-1]
        to_merge = (grads, self._partial_sums(grads, routing), segments.terms, segments.starts)
        table = (self._settings, self._seed, cache.keys, cache.rows, self._row_counts(cache))
        self._launch_over_rows(
            _update,
            count=len(targets),
            width=layout.embedx_dim,
            arguments=(*to_merge, *table, targets, counts, scale, bad),
            COUNT_WORDS=layout.count_words,
            EMBED_DIM=layout.embed_dim,
            EMBEDX_DIM=layout.embedx_dim,
            EMBED_RULE=layout.embed_rule,
            EMBEDX_RULE=layout.embedx_rule,
            SLOT=layout.slot,
            HAS_EMBEDX=layout.has_embedx,
            WEIGHTS=layout.weights,
            EMBEDX_WEIGHTS=layout.embedx,
            EMBED_STATE=layout.embed_state,
            EMBEDX_STATE=layout.embedx_state,
            END=layout.end,
            WORDS=layout.words,
        )

    def launch(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        # A fused multiply-add rounds differently, and could give embedx to other rows than the CPU does.
        kernel[(programs,)](*arguments, **constants, enable_fp_fusion=False)

    def _launch_over_rows(
        self, kernel: Any, count: int, width: int, arguments: tuple[Any, ...], **constants: Any
    ) -> None:
        """Launch `kernel(count, *arguments)` with enough tiles for `count` rows of that width."""
        if count == 0:
            return
        columns = 1 << max(0, width - 1).bit_length()  # the next power of two
        rows = min(_THREADS, max(1, _TILE_ELEMENTS // columns))
        programs = (count + rows - 1) // rows
        self.launch(kernel, programs, count, *arguments, **constants, ROWS=rows, COLUMNS=columns)

    def _row_counts(self, cache: Cache) -> Tensor:
        if self.layout.count_words == 2 and len(cache.rows) > 0:  # an empty tensor may refuse the view
            return cache.rows.view(torch.float64)
        return cache.rows

    def _sum(self, values: Tensor, partials: Tensor, segments: Segments, out: Tensor) -> None:
        """Sum each segment into a row of `out`. Without starts, every segment is one term."""
        count, width = out.shape
        self._launch_over_rows(
            _sum,
            count=count,
            width=width,
            arguments=(values, partials, segments.terms, segments.starts, out),
            WIDTH=width,
            ONE_EACH=len(segments.starts) == 0,
        )

    def _partial_sums(self, grads: Tensor, routing: Routing) -> Tensor:
        """Compute all rounds of the routing's segments but the last."""
        rounds = routing.segments[:-1]
        sizes = [len(segments.starts) - 1 for segments in rounds]
        partials = self.buffer("partial sums", sum(sizes) + 1, self.layout.width)  # a spare row, so it is never empty
        outs = partials.split([*sizes, 1])[:-1]
        for segments, out in zip(rounds, outs, strict=True):
            self._sum(grads, partials, segments, out)
        return partials


@triton.jit
def _own_rows(count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """This program's `number` and `live`."""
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
    """Sum each row's segment, with the terms in their order.

    Returns the sums [ROWS, 1] of the first FRONT columns, which is 0 or 1, and the sums [ROWS, COLUMNS] of the rest.
    Setting embed_w apart lets an embedx of 8 weights take 8 columns, where the whole row would take 16.
    """
    column = FRONT + tl.arange(0, COLUMNS)[None, :]
    start = tl.load(starts + number, mask=live, other=0)
    length = tl.load(starts + number + 1, mask=live, other=0) - start
    front = tl.zeros((ROWS, 1), tl.float32)
    rest = tl.zeros((ROWS, COLUMNS), tl.float32)
    i = 0
    longest = tl.max(length)
    while i < longest:
        more = i < length
        term = tl.load(terms + start + i, mask=more, other=0).to(tl.int64)
        source = tl.where(term < 0, partials + (-1 - term) * WIDTH, values + term * WIDTH)  # -1 - term is ~term
        if FRONT:
            front += tl.load(source, mask=more, other=0.0)
        rest += tl.load(source + column, mask=more & (column < WIDTH), other=0.0)
        i += 1
    return front, rest


# Triton would compile a kernel again whenever a count or an address differs in being a multiple of 16.
@triton.jit(do_not_specialize=["count"])
def _gather(
    count: tl.tensor,
    rows: tl.tensor,
    row_counts: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    WORDS: tl.constexpr,
    COUNT_WORDS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill `out` [count, WIDTH]. Its first COUNTS columns, which is 0 or 2, are show and click."""
    number, live = _own_rows(count, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    target = tl.load(targets + number, mask=live, other=0).to(tl.int64)
    mask = live & (column < WIDTH)
    # The load begins COUNTS words early, so that the weights land in their columns. The counts replace those words.
    values = tl.load(rows + target * WORDS + (WEIGHTS - COUNTS) + column, mask=mask, other=0.0)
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
    """Merge each distinct row's gradients and apply the push, as `Kernels.update` says. The constants are a Layout."""
    number, live = _own_rows(count, ROWS)
    embed_grad, embedx_grads = _segment_sums(
        grads, partials, terms, starts, number, live, EMBED_DIM, EMBED_DIM + EMBEDX_DIM, ROWS, COLUMNS
    )
    # Zero times a finite number is 0, and NaN otherwise. `number * 0` gives the one pointer the shape of the mask.
    zero_or_nan = embed_grad * 0.0 + tl.sum(embedx_grads * 0.0, axis=1)[:, None]
    tl.store(bad + number * 0, zero_or_nan, mask=live & (zero_or_nan != 0))
    live = live & (zero_or_nan == 0) & (tl.load(bad + number * 0) == 0)

    target = tl.load(targets + number, mask=live, other=0).to(tl.int64)
    row = rows + target * WORDS
    stored_counts = row_counts + target * (WORDS // COUNT_WORDS)
    pushed_counts = counts + COUNT_COLUMNS * number
    pushed_show = tl.load(pushed_counts, mask=live, other=0.0)
    slot = tl.load(pushed_counts + PUSHED_SLOT, mask=live, other=0.0)
    show = tl.load(stored_counts, mask=live, other=0.0) + pushed_show
    click = tl.load(stored_counts + CLICK, mask=live, other=0.0) + tl.load(pushed_counts + CLICK, mask=live, other=0.0)
    has_embedx = tl.load(row + HAS_EMBEDX, mask=live, other=0.0) != 0  # false where not live
    tl.debug_barrier()  # every thread has read the row's counts and has_embedx before any changes them
    tl.store(stored_counts, show, mask=live)
    tl.store(stored_counts + CLICK, click, mask=live)
    tl.store(row + SLOT, slot, mask=live & (slot >= 0))

    divides_by_show = tl.load(settings + SHOW_SCALE) * pushed_show > 0  # the setting is 0 or 1
    per_show = 1 / tl.where(divides_by_show, pushed_show, 1.0).to(tl.float64)
    if EMBED_DIM:
        grad = embed_grad.to(tl.float64) * scale
        step(settings + EMBED, row + WEIGHTS, row + EMBED_STATE, live, grad, per_show, EMBED_RULE, N=1, COLUMNS=1)
    if EMBEDX_DIM:
        rule_settings = settings + EMBEDX
        weights = row + EMBEDX_WEIGHTS
        scaled = embedx_grads.to(tl.float64) * scale
        step(rule_settings, weights, row + EMBEDX_STATE, has_embedx, scaled, per_show, EMBEDX_RULE, EMBEDX_DIM, COLUMNS)
        gets_embedx = live & ~has_embedx & earns_embedx(settings, show.to(tl.float64), click.to(tl.float64))
        if tl.max(gets_embedx.to(tl.int32)) > 0:  # most tiles have no such row, and skip the hashing
            seeded_key = tl.load(keys + target, mask=gets_embedx, other=0) ^ tl.load(seed)
            create_embedx(rule_settings, seeded_key, weights, row + END, gets_embedx, EMBEDX_RULE, EMBEDX_DIM, COLUMNS)
            tl.store(row + HAS_EMBEDX, 1.0, mask=gets_embedx)

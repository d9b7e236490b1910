"""The Triton kernel that applies a step's pushes to the cached rows.

A program takes a tile of ROWS whole rows, as the rules take means over a row. COLUMNS is the tile's width, a power of
two. In a program, `number` [ROWS, 1] holds the numbers of its distinct rows, and `live` masks the unused ones. Element
offsets are 64-bit. `row_counts` is the memory of `rows` again, typed as show and click are.
"""

import triton
import triton.language as tl

from psgpu.embedding.cuda.triton_rules import create_embedx, earns_embedx, step
from psgpu.table import layout as L

# A kernel may read only those globals that are constexpr.
EMBED = tl.constexpr(L.EMBED)
EMBEDX = tl.constexpr(L.EMBEDX)
SHOW_SCALE = tl.constexpr(L.SHOW_SCALE)
COUNT_COLUMNS = tl.constexpr(L.COUNT_COLUMNS)
CLICK = tl.constexpr(L.CLICK)
PUSHED_SLOT = tl.constexpr(L.SLOT)


@triton.jit(do_not_specialize=["count"])
def update(
    count: tl.tensor,
    grads: tl.tensor,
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
    """Apply the merged `grads` and `counts`, as `Kernels.update` says. The constants are a Layout."""
    number = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    target = tl.load(targets + number, mask=number < count, other=-1)
    if (tl.max(target) < 0) | (tl.load(bad) != 0):
        return
    live = target >= 0
    target = target.to(tl.int64)
    row_grads = grads + number * (EMBED_DIM + EMBEDX_DIM)
    factor = tl.load(scale).to(tl.float64)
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
        grad = tl.load(row_grads, mask=live, other=0.0).to(tl.float64) * factor
        step(settings + EMBED, row + WEIGHTS, row + EMBED_STATE, live, grad, per_show, EMBED_RULE, N=1, COLUMNS=1)
    if EMBEDX_DIM:
        rule_settings = settings + EMBEDX
        weights = row + EMBEDX_WEIGHTS
        column = tl.arange(0, COLUMNS)[None, :]
        embedx_grads = tl.load(row_grads + EMBED_DIM + column, mask=has_embedx & (column < EMBEDX_DIM), other=0.0)
        scaled = embedx_grads.to(tl.float64) * factor
        step(rule_settings, weights, row + EMBEDX_STATE, has_embedx, scaled, per_show, EMBEDX_RULE, EMBEDX_DIM, COLUMNS)
        gets_embedx = live & ~has_embedx & earns_embedx(settings, show.to(tl.float64), click.to(tl.float64))
        if tl.max(gets_embedx.to(tl.int32)) > 0:  # most tiles have no such row, and skip the hashing
            seeded_key = tl.load(keys + target, mask=gets_embedx, other=0) ^ tl.load(seed)
            create_embedx(rule_settings, seeded_key, weights, row + END, gets_embedx, EMBEDX_RULE, EMBEDX_DIM, COLUMNS)
            tl.store(row + HAS_EMBEDX, 1.0, mask=gets_embedx)

"""The Triton kernels that apply a step's merged gradients and counts to the cached rows, as `Kernels.update` says.

`update_heads` comes first, with a thread for each row. `update_embedx` has many threads for a row, and all of them
would repeat the float64 arithmetic of embed_w if it did that too.

A program takes ROWS whole rows. In it, `number` [ROWS, 1] holds the numbers of its distinct rows, and `live` masks the
unused ones. Element offsets are 64-bit. `row_counts` is the memory of `rows` again, typed as show and click are. The
other constants are the fields of a Layout.
"""

import triton
import triton.language as tl

from psgpu.embedding.cuda.triton_rules import create_embedx, earns_embedx, step
from psgpu.table import layout as L

# A kernel may read only those globals that are constexpr.
EMBED = tl.constexpr(L.EMBED)
EMBEDX = tl.constexpr(L.EMBEDX)
SHOW_SCALE = tl.constexpr(L.SHOW_SCALE)
L2_PENALTY = tl.constexpr(L.L2_PENALTY)
STEP = tl.constexpr(L.STEP)
COUNT_COLUMNS = tl.constexpr(L.COUNT_COLUMNS)
CLICK = tl.constexpr(L.CLICK)
PUSHED_SLOT = tl.constexpr(L.SLOT)


@triton.jit
def _own_rows(count: tl.tensor, targets: tl.tensor, bad: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """This program's `number`, and the cache row of each: -1 if it is unused, or if the step is bad."""
    number = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    target = tl.load(targets + number, mask=number < count, other=-1)
    return number, tl.where(tl.load(bad) == 0, target, -1)


@triton.jit
def _per_show(settings: tl.tensor, pushed_show: tl.tensor) -> tl.tensor:
    divides_by_show = tl.load(settings + SHOW_SCALE) * pushed_show > 0  # the setting is 0 or 1
    return 1 / tl.where(divides_by_show, pushed_show, 1.0).to(tl.float64)


@triton.jit(do_not_specialize=["count"])
def update_heads(
    count: tl.tensor,
    targets: tl.tensor,
    grads: tl.tensor,
    counts: tl.tensor,
    scale: tl.tensor,
    bad: tl.tensor,
    settings: tl.tensor,
    rows: tl.tensor,
    row_counts: tl.tensor,
    WORDS: tl.constexpr,
    COUNT_WORDS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOT: tl.constexpr,
    EMBED_DIM: tl.constexpr,
    RULE: tl.constexpr,
    WEIGHTS: tl.constexpr,
    STATE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Update each row's head: show, click, slot, and embed_w with its state."""
    number, target = _own_rows(count, targets, bad, ROWS)
    if tl.max(target) < 0:
        return
    live = target >= 0
    row = rows + target.to(tl.int64) * WORDS
    stored_counts = row_counts + target.to(tl.int64) * (WORDS // COUNT_WORDS)
    pushed_counts = counts + COUNT_COLUMNS * number
    pushed_show = tl.load(pushed_counts, mask=live, other=0.0)
    slot = tl.load(pushed_counts + PUSHED_SLOT, mask=live, other=0.0)
    show = tl.load(stored_counts, mask=live, other=0.0) + pushed_show
    click = tl.load(stored_counts + CLICK, mask=live, other=0.0) + tl.load(pushed_counts + CLICK, mask=live, other=0.0)
    if EMBED_DIM:
        grad = tl.load(grads + number * WIDTH, mask=live, other=0.0).to(tl.float64) * tl.load(scale)
        per_show = _per_show(settings, pushed_show)
        penalty = tl.load(settings + L2_PENALTY)
        step_number = tl.load(settings + STEP)
        rule_settings = settings + EMBED
        weight = row + WEIGHTS
        state = row + STATE
        step(rule_settings, weight, state, live, grad, penalty, per_show, step_number, RULE, LEAD=0, N=1, COLUMNS=1)
    tl.debug_barrier()  # every thread has read the counts before any changes them
    tl.store(stored_counts, show, mask=live)
    tl.store(stored_counts + CLICK, click, mask=live)
    tl.store(row + SLOT, slot, mask=live & (slot >= 0))


@triton.jit(do_not_specialize=["count"])
def update_embedx(
    count: tl.tensor,
    targets: tl.tensor,
    grads: tl.tensor,
    counts: tl.tensor,
    scale: tl.tensor,
    bad: tl.tensor,
    settings: tl.tensor,
    rows: tl.tensor,
    row_counts: tl.tensor,
    keys: tl.tensor,
    seed: tl.tensor,
    WORDS: tl.constexpr,
    COUNT_WORDS: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_EMBEDX: tl.constexpr,
    N: tl.constexpr,
    RULE: tl.constexpr,
    WEIGHTS: tl.constexpr,
    STATE: tl.constexpr,
    END: tl.constexpr,
    LEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Update the N weights of embedx where a row has them, and create them where its new counts earn them.

    The tile [ROWS, COLUMNS] begins LEAD words before embedx, as `step` explains.
    """
    number, target = _own_rows(count, targets, bad, ROWS)
    if tl.max(target) < 0:
        return
    live = target >= 0
    row = rows + target.to(tl.int64) * WORDS
    has_embedx = tl.load(row + HAS_EMBEDX, mask=live, other=0.0) != 0  # false where not live
    stored_counts = row_counts + target.to(tl.int64) * (WORDS // COUNT_WORDS)
    show = tl.load(stored_counts, mask=live, other=0.0).to(tl.float64)
    click = tl.load(stored_counts + CLICK, mask=live, other=0.0).to(tl.float64)
    gets_embedx = live & ~has_embedx & earns_embedx(settings, show, click)

    column = tl.arange(0, COLUMNS)[None, :]
    tile_grads = grads + number * WIDTH + (WIDTH - N - LEAD) + column
    grad = tl.load(tile_grads, mask=live & (column < LEAD + N), other=0.0).to(tl.float64) * tl.load(scale)
    per_show = _per_show(settings, tl.load(counts + COUNT_COLUMNS * number, mask=live, other=0.0))
    penalty = tl.load(settings + L2_PENALTY)
    step_number = tl.load(settings + STEP)
    rule_settings = settings + EMBEDX
    tile = row + (WEIGHTS - LEAD)
    step(rule_settings, tile, row + STATE, has_embedx, grad, penalty, per_show, step_number, RULE, LEAD, N, COLUMNS)

    if tl.max(gets_embedx.to(tl.int32)) > 0:  # most tiles have no such row, and skip the hashing
        seeded_key = tl.load(keys + target, mask=gets_embedx, other=0) ^ tl.load(seed)
        create_embedx(rule_settings, seeded_key, tile, row + END, gets_embedx, RULE, LEAD, N, COLUMNS)
        tl.debug_barrier()  # every thread has read has_embedx before any changes it
        tl.store(row + HAS_EMBEDX, 1.0, mask=gets_embedx)

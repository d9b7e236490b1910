"""Whole rows to and from the store's compact form.

Every key has a head. Only a key with embedx has a tail, which its head links to, counting from 1.
Free tails link to each other in the same way.

    head: link  delta_score  unseen_days  show  click  slot  embed_w  embed state
    tail: embedx  embedx state
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import Pointer, at, copy, inline, kernel, load, prefetch, specialised, store
from psgpu.table.layout import CLICK, SHOW, Keys, Layout, Rows
from psgpu.table.rules import read_counts, score, start_row

DELTA_SCORE, UNSEEN_DAYS, COUNTS = 1, 2, 3
TAILS_USED, TAILS_MADE, FIRST_FREE = range(3)  # positions in the array that accounts for the tails
_AHEAD = 32

Floats = NDArray[np.float32]
Found = NDArray[np.int32]


def head_words(layout: Layout) -> int:
    return COUNTS + layout.has_embedx + layout.embed_dim + layout.embedx_state - layout.embed_state


def tail_words(layout: Layout) -> int:
    return layout.embedx_dim + layout.end - layout.embedx_state


@inline
def _link(head: Pointer) -> np.int64:
    return np.int64(load(head, np.uint32))


@inline
def _look_ahead(heads: Pointer, head_size: int, tails: Pointer, tail_size: int, found: Pointer, left: int) -> None:
    if left > _AHEAD:
        prefetch(at(heads, found[_AHEAD] * head_size))
        prefetch(at(heads, (found[_AHEAD] + 1) * head_size - 1))
        if found[_AHEAD // 2] >= 0:
            link = _link(at(heads, found[_AHEAD // 2] * head_size))
            prefetch(at(tails, (link - 1) * tail_size))
            prefetch(at(tails, link * tail_size - 1))


@specialised
def unpack(layout: Layout) -> Callable[..., None]:
    head_size, tail_size, dim = head_words(layout), tail_words(layout), layout.embedx_dim
    front, state_size = layout.has_embedx, layout.embedx_state - layout.embed_state

    def run(
        settings: Floats,
        seed: np.uint64,
        heads: Floats,
        tails: Floats,
        keys: Keys,
        found: Found,
        rows: Rows,
    ) -> None:
        """Fill `rows` from the stored rows `found`; -1 gives the key's initial row."""
        for i in range(len(found)):
            _look_ahead(at(heads, 0), head_size, at(tails, 0), tail_size, at(found, i), len(found) - i)
            row = at(rows, i * layout.words)
            if found[i] < 0:
                start_row(layout, at(settings, 0), seed, keys[i], row)
                continue
            head = at(heads, found[i] * head_size)
            for word in range(layout.words):
                row[word] = 0
            copy(row, at(head, COUNTS), front)
            copy(at(row, layout.weights), at(head, COUNTS + front), layout.embed_dim)
            copy(at(row, layout.embed_state), at(head, head_size - state_size), state_size)
            if _link(head):
                tail = at(tails, (_link(head) - 1) * tail_size)
                row[layout.has_embedx] = 1
                copy(at(row, layout.embedx), tail, dim)
                copy(at(row, layout.embedx_state), at(tail, dim), tail_size - dim)

    return run


@specialised
def pull(shape: tuple[Layout, bool]) -> Callable[..., None]:
    layout, with_counts = shape
    width = layout.width
    head_size, tail_size, dim, first = head_words(layout), tail_words(layout), layout.embedx_dim, 2 * with_counts

    def run(
        settings: Floats,
        seed: np.uint64,
        heads: Floats,
        tails: Floats,
        keys: Keys,
        found: Found,
        spare: Floats,
        out: Floats,
    ) -> None:
        """Like `unpack`, for the weights alone. `spare` has room for a whole row."""
        for i in range(len(found)):
            _look_ahead(at(heads, 0), head_size, at(tails, 0), tail_size, at(found, i), len(found) - i)
            values = at(out, i * (first + width))
            for column in range(first + width):
                values[column] = 0
            if found[i] < 0:
                start_row(layout, at(settings, 0), seed, keys[i], at(spare, 0))
                copy(at(values, first), at(spare, layout.weights), width)
                continue
            head = at(heads, found[i] * head_size)
            if with_counts:
                values[0], values[1] = read_counts(layout, at(head, COUNTS))
            copy(at(values, first), at(head, COUNTS + layout.has_embedx), layout.embed_dim)
            if _link(head):
                copy(at(values, first + layout.embed_dim), at(tails, (_link(head) - 1) * tail_size), dim)

    return run


@specialised
def next_history(layout: Layout) -> Callable[..., None]:
    head_size = head_words(layout)

    def run(settings: Floats, heads: Floats, found: Found, rows: Rows, pushed: Floats, history: Floats) -> None:
        """delta_score gains the score of the `pushed` counts or, if that is empty, of the change in counts."""
        for i in range(len(found)):
            if i + _AHEAD < len(found):
                prefetch(at(heads, found[i + _AHEAD] * head_size))
                prefetch(at(heads, (found[i + _AHEAD] + 1) * head_size - 1))
            gained, old_show, old_click = np.float32(0), 0.0, 0.0
            if found[i] >= 0:
                head = at(heads, found[i] * head_size)
                gained, (old_show, old_click) = head[DELTA_SCORE], read_counts(layout, at(head, COUNTS))
            if len(pushed):
                gained += score(at(settings, 0), pushed[i, SHOW], pushed[i, CLICK])
            else:
                show, click = read_counts(layout, at(rows, i * layout.words))
                gained += score(at(settings, 0), show - old_show, click - old_click)
            history[i, 0], history[i, 1] = gained, 0

    return run


@specialised
def pack(layout: Layout) -> Callable[..., None]:
    head_size, tail_size, dim = head_words(layout), tail_words(layout), layout.embedx_dim
    front, state_size = layout.has_embedx, layout.embedx_state - layout.embed_state

    def run(
        heads: Floats, tails: Floats, account: NDArray[np.int64], found: Found, rows: Rows, history: Floats
    ) -> None:
        """Store rows. A row never loses its embedx."""
        for i in range(len(found)):
            _look_ahead(at(heads, 0), head_size, at(tails, 0), tail_size, at(found, i), len(found) - i)
            row, head = at(rows, i * layout.words), at(heads, found[i] * head_size)
            copy(at(head, DELTA_SCORE), at(history, 2 * i), 2)
            copy(at(head, COUNTS), row, front)
            copy(at(head, COUNTS + front), at(row, layout.weights), layout.embed_dim)
            copy(at(head, head_size - state_size), at(row, layout.embed_state), state_size)
            if dim and row[layout.has_embedx]:
                if not _link(head):
                    store(head, np.uint32(_take_tail(at(tails, 0), tail_size, at(account, 0))))
                tail = at(tails, (_link(head) - 1) * tail_size)
                copy(tail, at(row, layout.embedx), dim)
                copy(at(tail, dim), at(row, layout.embedx_state), tail_size - dim)

    return run


@inline
def _take_tail(tails: Pointer, tail_size: int, account: Pointer) -> int:
    account[TAILS_USED] += 1
    link: int = account[FIRST_FREE]
    if link:
        account[FIRST_FREE] = _link(at(tails, (link - 1) * tail_size))
    else:
        account[TAILS_MADE] += 1
        link = account[TAILS_MADE]
    return link


@kernel
def release(heads: Floats, tails: Floats, account: NDArray[np.int64], count: int, removed: Found) -> None:
    """Follow `KeyIndex.remove` on a table that had `count` rows."""
    for i in range(len(removed)):
        if removed[i] >= 0:
            count -= 1
            head, last = at(heads, removed[i] * heads.shape[1]), at(heads, count * heads.shape[1])
            if _link(head):
                store(at(tails, (_link(head) - 1) * tails.shape[1]), np.uint32(account[FIRST_FREE]))
                account[FIRST_FREE] = _link(head)
                account[TAILS_USED] -= 1
            if removed[i] < count:
                copy(head, last, heads.shape[1])
            store(last, np.uint32(0))


def all_finite(layout: Layout, rows: Rows) -> bool:
    if layout.count_words == 2:  # the low half of a float64 may look like a float32 NaN
        return bool(np.isfinite(layout.counts(rows)).all() and np.isfinite(rows[:, layout.slot :]).all())
    return finite(rows.reshape(-1))


@kernel
def finite(values: Floats) -> bool:
    """Whether a flat array holds no NaN and no infinity."""
    largest = np.int32(0)
    for i in range(len(values)):
        largest = max(largest, np.int32(load(at(values, i), np.int32) & 0x7FFFFFFF))
    return bool(largest < 0x7F800000)

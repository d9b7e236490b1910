"""Whole rows to and from the store's compact form.

Every key has a head. Only a key with embedx has a tail, which its head links to, counting from 1.

    head: link  delta_score  unseen_days  show  click  slot  embed_w  embed state
    tail: embedx  embedx state
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from psgpu.jit import Pointer, at, copy, inline, kernel, load, prefetch, specialised, store
from psgpu.table.layout import CLICK, SHOW, Keys, Layout, Rows
from psgpu.table.rules import read_counts, score, start_row

DELTA_SCORE, UNSEEN_DAYS, _COUNTS = 1, 2, 3
_AHEAD = 16

Floats = NDArray[np.float32]


def head_words(layout: Layout) -> int:
    return _COUNTS + layout.has_embedx + layout.embed_dim + layout.embedx_state - layout.embed_state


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
        found: NDArray[np.int32],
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
            copy(row, at(head, _COUNTS), front)
            copy(at(row, layout.weights), at(head, _COUNTS + front), layout.embed_dim)
            copy(at(row, layout.embed_state), at(head, head_size - state_size), state_size)
            if _link(head):
                tail = at(tails, (_link(head) - 1) * tail_size)
                row[layout.has_embedx] = 1
                copy(at(row, layout.embedx), tail, dim)
                copy(at(row, layout.embedx_state), at(tail, dim), tail_size - dim)

    return run


@specialised
def pack(layout: Layout) -> Callable[..., int]:
    head_size, tail_size, dim = head_words(layout), tail_words(layout), layout.embedx_dim
    front, state_size = layout.has_embedx, layout.embedx_state - layout.embed_state

    def run(
        settings: Floats,
        heads: Floats,
        tails: Floats,
        tail_count: int,
        found: NDArray[np.int32],
        rows: Rows,
        pushed: Floats,
    ) -> int:
        """Store rows, and return the new number of tails. A row never loses its embedx.

        delta_score gains the score of the `pushed` counts or, if that is empty, of the change in counts.
        """
        for i in range(len(found)):
            _look_ahead(at(heads, 0), head_size, at(tails, 0), tail_size, at(found, i), len(found) - i)
            row, head = at(rows, i * layout.words), at(heads, found[i] * head_size)
            if len(pushed):
                head[DELTA_SCORE] += score(at(settings, 0), pushed[i, SHOW], pushed[i, CLICK])
            else:
                show, click = read_counts(layout, row)
                old_show, old_click = read_counts(layout, at(head, _COUNTS))
                head[DELTA_SCORE] += score(at(settings, 0), show - old_show, click - old_click)
            head[UNSEEN_DAYS] = 0
            copy(at(head, _COUNTS), row, front)
            copy(at(head, _COUNTS + front), at(row, layout.weights), layout.embed_dim)
            copy(at(head, head_size - state_size), at(row, layout.embed_state), state_size)
            if row[layout.has_embedx]:
                if not _link(head):
                    tail_count += 1
                    store(head, np.uint32(tail_count))
                tail = at(tails, (_link(head) - 1) * tail_size)
                copy(tail, at(row, layout.embedx), dim)
                copy(at(tail, dim), at(row, layout.embedx_state), tail_size - dim)
        return tail_count

    return run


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

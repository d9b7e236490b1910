"""Whole rows to and from the store's compact form.

Most keys never earn an embedx, so a row is stored in two pieces. Every key has a *head*, at its row number. Only a key
with embedx has a *tail*.

    head: link  delta_score  unseen_days  show  click  slot  embed_w  embed state
    tail: embedx  embedx state

A layout for serving leaves out the history and the two states, and has embedx in its precision (`quantization.py`).

A link is a uint32: the number of the head's tail plus one, or 0 for none. Free tails form a list, in which the first
word of each is the link to the next. Callers reserve the memory, and heads beyond the last row have the link 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import Pointer, at, copy, inline, kernel, load, prefetch, specialised, store
from psgpu.table.delta_scores import score_of_change
from psgpu.table.layout import (
    CLICK,
    DELTA_SCORE,
    HISTORY_COLUMNS,
    SHOW,
    UNSEEN_DAYS,
    WORD_BYTES,
    Keys,
    Layout,
    Rows,
    StoredRows,
)
from psgpu.table.quantization import decode, encode, encoded_words
from psgpu.table.rules import read_counts, score, start_row

# Where a head's fields begin, unless it is for serving.
HISTORY = 1
COUNTS = HISTORY + HISTORY_COLUMNS

# Positions in a tail pool: how many tails belong to keys, how many exist, and the link to the first free one.
TAILS_USED, TAILS_MADE, FIRST_FREE = range(3)

_ROWS_AHEAD = 32  # how far ahead heads are prefetched: far enough to read a link and prefetch its tail halfway
_WITHOUT_SIGN = 0x7FFFFFFF  # a mask for the bits of a float32
_INFINITY_BITS = 0x7F800000

Floats = NDArray[np.float32]
Found = NDArray[np.int32]  # row numbers, with -1 for an absent key
TailPool = NDArray[np.int64]


_NO_SETTINGS = np.empty(0, np.float32)  # only an absent key's row needs any


class Packed(NamedTuple):
    """Some keys' rows. That of key i is `heads[found[i]]`, with the tail that this links to."""

    heads: Floats
    tails: Floats
    found: Found

    @classmethod
    def absent(cls, layout: Layout, count: int) -> "Packed":
        """Memory for that many rows, none of which is there yet."""
        heads = np.zeros((count, head_words(layout)), np.float32)
        tails = np.empty((count, tail_words(layout)), np.float32)
        return cls(heads, tails, found=np.full(count, -1, np.int32))

    @classmethod
    def of(cls, layout: Layout, stored: StoredRows) -> "Packed":
        heads, tails, _ = cls.absent(layout, len(stored.keys))
        found = np.arange(len(heads), dtype=np.int32)
        pack(layout)(heads, tails, new_tail_pool(), found, stored.rows, stored.history)
        return cls(heads, tails, found)

    def chosen(self, places: NDArray[np.integer]) -> "Packed":
        """The rows of the keys at these positions. Nothing is copied."""
        return Packed(self.heads, self.tails, self.found[places])

    def have_tails(self) -> NDArray[np.bool_]:
        """Which of the rows have embedx. None may be absent."""
        flags = np.empty(len(self.found), np.bool_)
        _have_tails(self.heads, self.found, flags)
        return flags

    def whole_rows(self, layout: Layout, keys: Keys, settings: Floats, seed: int) -> Rows:
        """An absent key gives its initial row."""
        rows = np.empty((len(keys), layout.words), np.float32)
        keys = keys.view()
        keys.flags.writeable = False  # as a message's are, or numba would compile the kernel twice
        unpack(layout)(settings, np.uint64(seed), self.heads, self.tails, keys, self.found, rows)
        return rows

    def unpacked(self, layout: Layout, keys: Keys) -> StoredRows:
        """A copy of the rows with their history. None may be absent."""
        # NumPy copies one item faster than two floats.
        histories = history_of(layout, self.heads).view(np.uint64)[:, 0]
        history = histories[self.found].view(np.float32).reshape(-1, HISTORY_COLUMNS)
        return StoredRows(keys, self.whole_rows(layout, keys, _NO_SETTINGS, seed=0), history)


def new_tail_pool() -> TailPool:
    return np.zeros(3, np.int64)


def head_words(layout: Layout) -> int:
    return _first_count_word(layout) + _counts_and_slot_words(layout) + layout.embed_dim + _embed_state_words(layout)


def tail_words(layout: Layout) -> int:
    return encoded_words(layout.precision, layout.embedx_dim) + _embedx_state_words(layout)


def nbytes(layout: Layout, keys: int, with_embedx: int) -> int:
    """The size of that many packed rows, without their keys."""
    return WORD_BYTES * (keys * head_words(layout) + with_embedx * tail_words(layout))


def history_of(layout: Layout, heads: Floats) -> Floats:
    """A view [n, 2] of the heads' delta_score and unseen_days."""
    if layout.serving:
        return np.broadcast_to(np.zeros(HISTORY_COLUMNS, np.float32), (len(heads), HISTORY_COLUMNS))
    return heads[:, HISTORY : HISTORY + HISTORY_COLUMNS]


def counts_of(layout: Layout, heads: Floats) -> NDArray[np.floating]:
    """A view [n, 2] of the heads' show and click."""
    start = _first_count_word(layout)
    return layout.counts(heads[:, start : start + 2 * layout.count_words])


def _first_count_word(layout: Layout) -> int:
    return HISTORY if layout.serving else COUNTS


def _counts_and_slot_words(layout: Layout) -> int:
    return layout.slot + 1


def _embed_state_words(layout: Layout) -> int:
    return 0 if layout.serving else layout.embedx_state - layout.embed_state


def _embedx_state_words(layout: Layout) -> int:
    return 0 if layout.serving else layout.end - layout.embedx_state


@inline
def _link(head: Pointer) -> np.int64:
    return np.int64(load(head, np.uint32))


@inline
def _tail_at(tails: Pointer, tail_size: int, link: int | np.int64) -> Pointer:
    return at(tails, (link - 1) * tail_size)


@inline
def _prefetch_head(heads: Pointer, head_size: int, row: int) -> None:
    """A head may straddle two cache lines, so this prefetches its first word and its last."""
    prefetch(at(heads, row * head_size))
    prefetch(at(heads, (row + 1) * head_size - 1))


@inline
def _prefetch_rows(heads: Pointer, head_size: int, tails: Pointer, tail_size: int, found: Pointer, left: int) -> None:
    """Prefetch a later row's head, and the tail of a row half as far. `found` has `left` more row numbers."""
    if left > _ROWS_AHEAD:
        _prefetch_head(heads, head_size, found[_ROWS_AHEAD])
        nearer_row = found[_ROWS_AHEAD // 2]
        if nearer_row >= 0:
            link = _link(at(heads, nearer_row * head_size))  # a link of 0 gives a useless prefetch, but no branch
            prefetch(_tail_at(tails, tail_size, link))
            prefetch(at(tails, link * tail_size - 1))


@specialised
def unpack(layout: Layout) -> Callable[..., None]:
    head_size = head_words(layout)
    tail_size = tail_words(layout)
    counts = _first_count_word(layout)
    counts_and_slot = _counts_and_slot_words(layout)
    embed_state_size = _embed_state_words(layout)
    embedx_state_size = _embedx_state_words(layout)
    embedx_dim = layout.embedx_dim
    precision = layout.precision

    def run(
        settings: Floats, seed: np.uint64, heads: Floats, tails: Floats, keys: Keys, found: Found, rows: Rows
    ) -> None:
        """Fill `rows` [n, words] from the stored rows `found`; -1 gives the key's initial row."""
        for i in range(len(found)):
            _prefetch_rows(at(heads, 0), head_size, at(tails, 0), tail_size, at(found, i), len(found) - i)
            row = at(rows, i * layout.words)
            if found[i] < 0:
                start_row(layout, at(settings, 0), seed, keys[i], row)
                continue
            head = at(heads, found[i] * head_size)
            for word in range(layout.words):
                row[word] = 0
            copy(row, at(head, counts), counts_and_slot)
            copy(at(row, layout.weights), at(head, counts + counts_and_slot), layout.embed_dim)
            copy(at(row, layout.embed_state), at(head, head_size - embed_state_size), embed_state_size)
            if _link(head):
                tail = _tail_at(at(tails, 0), tail_size, _link(head))
                row[layout.has_embedx] = 1
                decode(precision, at(row, layout.embedx), tail, embedx_dim)
                copy(at(row, layout.embedx_state), at(tail, tail_size - embedx_state_size), embedx_state_size)

    return run


@specialised
def pull(layout: Layout, with_counts: bool) -> Callable[..., None]:
    head_size = head_words(layout)
    tail_size = tail_words(layout)
    counts = _first_count_word(layout)
    counts_and_slot = _counts_and_slot_words(layout)
    embedx_dim = layout.embedx_dim
    precision = layout.precision
    width = layout.width
    first_weight = 2 if with_counts else 0
    columns = first_weight + width

    def run(
        settings: Floats,
        seed: np.uint64,
        heads: Floats,
        tails: Floats,
        keys: Keys,
        found: Found,
        spare_row: Floats,
        out: Floats,
    ) -> None:
        """Like `unpack`, but `out` [n, columns] gets only the weights, after show and click if `with_counts`."""
        for i in range(len(found)):
            _prefetch_rows(at(heads, 0), head_size, at(tails, 0), tail_size, at(found, i), len(found) - i)
            values = at(out, i * columns)
            for column in range(columns):
                values[column] = 0
            weights = at(values, first_weight)
            if found[i] < 0:
                start_row(layout, at(settings, 0), seed, keys[i], at(spare_row, 0))
                copy(weights, at(spare_row, layout.weights), width)
                continue
            head = at(heads, found[i] * head_size)
            if with_counts:
                values[SHOW], values[CLICK] = read_counts(layout, at(head, counts))
            copy(weights, at(head, counts + counts_and_slot), layout.embed_dim)
            if _link(head):
                tail = _tail_at(at(tails, 0), tail_size, _link(head))
                decode(precision, at(weights, layout.embed_dim), tail, embedx_dim)

    return run


@specialised
def next_history(layout: Layout) -> Callable[..., None]:
    head_size = head_words(layout)

    def run(settings: Floats, heads: Floats, found: Found, rows: Rows, pushed: Floats, history: Floats) -> None:
        """Fill in the `history` [n, 2] that the stored rows `found` will have once `rows` replace them.

        delta_score gains the score of the `pushed` counts [n, 3] or, if that is empty, of the change in counts.
        """
        for i in range(len(found)):
            if i + _ROWS_AHEAD < len(found):
                _prefetch_head(at(heads, 0), head_size, found[i + _ROWS_AHEAD])
            delta_score = np.float32(0)
            old_show = 0.0
            old_click = 0.0
            if found[i] >= 0:
                head = at(heads, found[i] * head_size)
                delta_score = head[HISTORY + DELTA_SCORE]
                old_show, old_click = read_counts(layout, at(head, COUNTS))
            if len(pushed):
                delta_score += score(at(settings, 0), pushed[i, SHOW], pushed[i, CLICK])
            else:
                show, click = read_counts(layout, at(rows, i * layout.words))
                delta_score += score_of_change(at(settings, 0), old_show, old_click, show, click)
            history[i, DELTA_SCORE] = delta_score
            history[i, UNSEEN_DAYS] = 0

    return run


@specialised
def pack(layout: Layout) -> Callable[..., None]:
    head_size = head_words(layout)
    tail_size = tail_words(layout)
    counts = _first_count_word(layout)
    counts_and_slot = _counts_and_slot_words(layout)
    embed_state_size = _embed_state_words(layout)
    embedx_state_size = _embedx_state_words(layout)
    embedx_dim = layout.embedx_dim
    precision = layout.precision

    def run(heads: Floats, tails: Floats, pool: TailPool, found: Found, rows: Rows, history: Floats) -> None:
        """Store `rows` and their `history` at the row numbers `found`, none of which is -1."""
        for i in range(len(found)):
            _prefetch_rows(at(heads, 0), head_size, at(tails, 0), tail_size, at(found, i), len(found) - i)
            row = at(rows, i * layout.words)
            head = at(heads, found[i] * head_size)
            copy(at(head, HISTORY), at(history, HISTORY_COLUMNS * i), counts - HISTORY)
            copy(at(head, counts), row, counts_and_slot)
            copy(at(head, counts + counts_and_slot), at(row, layout.weights), layout.embed_dim)
            copy(at(head, head_size - embed_state_size), at(row, layout.embed_state), embed_state_size)
            if embedx_dim and row[layout.has_embedx]:
                tail = _own_tail(head, at(tails, 0), tail_size, at(pool, 0))
                encode(precision, tail, at(row, layout.embedx), embedx_dim)
                copy(at(tail, tail_size - embedx_state_size), at(row, layout.embedx_state), embedx_state_size)
            else:
                _free_tail(head, at(tails, 0), tail_size, at(pool, 0))

    return run


@inline
def _take_tail(tails: Pointer, tail_size: int, pool: Pointer) -> int:
    """The link to a free tail, or else to a new one."""
    pool[TAILS_USED] += 1
    link: int = pool[FIRST_FREE]
    if link:
        pool[FIRST_FREE] = _link(_tail_at(tails, tail_size, link))
    else:
        pool[TAILS_MADE] += 1
        link = pool[TAILS_MADE]
    return link


@inline
def _own_tail(head: Pointer, tails: Pointer, tail_size: int, pool: Pointer) -> Pointer:
    """The head's tail, which it is given first if it has none."""
    if not _link(head):
        store(head, np.uint32(_take_tail(tails, tail_size, pool)))
    return _tail_at(tails, tail_size, _link(head))


@inline
def _free_tail(head: Pointer, tails: Pointer, tail_size: int, pool: Pointer) -> None:
    if _link(head):
        store(_tail_at(tails, tail_size, _link(head)), np.uint32(pool[FIRST_FREE]))
        pool[FIRST_FREE] = _link(head)
        pool[TAILS_USED] -= 1
        store(head, np.uint32(0))


@kernel
def copy_rows(
    source_heads: Floats, source_tails: Floats, found: Found, heads: Floats, tails: Floats, pool: TailPool, rows: Found
) -> None:
    """Store the source's row `found[i]` at the row number `rows[i]`, unless one of the two is -1."""
    head_size = heads.shape[1]
    tail_size = tails.shape[1]
    for i in range(len(found)):
        _prefetch_rows(at(source_heads, 0), head_size, at(source_tails, 0), tail_size, at(found, i), len(found) - i)
        _prefetch_rows(at(heads, 0), head_size, at(tails, 0), tail_size, at(rows, i), len(rows) - i)
        if found[i] < 0 or rows[i] < 0:
            continue
        source = at(source_heads, found[i] * head_size)
        head = at(heads, rows[i] * head_size)
        copy(at(head, HISTORY), at(source, HISTORY), head_size - HISTORY)
        if _link(source):
            source_tail = _tail_at(at(source_tails, 0), tail_size, _link(source))
            copy(_own_tail(head, at(tails, 0), tail_size, at(pool, 0)), source_tail, tail_size)
        else:
            _free_tail(head, at(tails, 0), tail_size, at(pool, 0))


@kernel
def _have_tails(heads: Floats, found: Found, flags: NDArray[np.bool_]) -> None:
    for i in range(len(found)):
        flags[i] = _link(at(heads, found[i] * heads.shape[1])) != 0


@kernel
def free_tails(heads: Floats, tails: Floats, pool: TailPool, rows: Found) -> None:
    for i in range(len(rows)):
        _free_tail(at(heads, rows[i] * heads.shape[1]), at(tails, 0), tails.shape[1], at(pool, 0))


@kernel
def release(heads: Floats, tails: Floats, pool: TailPool, count: int, removed: Found) -> None:
    """Free the rows that `KeyIndex.remove` returned, in a table that had `count` rows, and move heads as it did."""
    head_size = heads.shape[1]
    tail_size = tails.shape[1]
    for i in range(len(removed)):
        if removed[i] < 0:
            continue
        count -= 1
        head = at(heads, removed[i] * head_size)
        last_head = at(heads, count * head_size)
        _free_tail(head, at(tails, 0), tail_size, at(pool, 0))
        if removed[i] < count:
            copy(head, last_head, head_size)
        store(last_head, np.uint32(0))  # the next new key gets this head, and must find it without a link


def all_finite(layout: Layout, rows: Rows) -> bool:
    """Whether whole rows hold no NaN and no infinity."""
    if layout.count_words == 2:  # the low half of a float64 may look like a float32 NaN
        return bool(np.isfinite(layout.counts(rows)).all() and np.isfinite(rows[:, layout.slot :]).all())
    return finite(rows.reshape(-1))


@kernel
def finite(values: Floats) -> bool:
    """Whether a flat array holds no NaN and no infinity."""
    # Without the sign, the bits of every finite float are a smaller integer than those of infinity or of a NaN.
    # An integer maximum without an early exit vectorises, where a test of each float does not.
    largest = np.int32(0)
    for i in range(len(values)):
        largest = max(largest, np.int32(load(at(values, i), np.int32) & _WITHOUT_SIGN))
    return bool(largest < _INFINITY_BITS)

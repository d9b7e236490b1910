"""Where each field lies in a whole row: the form in which rows travel and train.

    show  click  slot  has_embedx  embed_w  embedx  embed state  embedx state  padding

Fields are float32 words, but show and click are float64 under the Double accessors. An absent embedx
and its state are zeros. Padding to 16 bytes makes the usual row exactly one cache line.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.config.table_config import RULES, Rule, TableConfig

NAIVE, ADAGRAD, STD_ADAGRAD, ADAGRAD_V2, ADAM, SHARED_ADAM = range(len(RULES))

# Positions in the array that `settings` returns, then within each of its two parts.
NONCLK_COEFF, CLICK_COEFF, THRESHOLD, SHOW_SCALE, ZERO_INIT, EMBED, EMBEDX = 0, 1, 2, 3, 4, 5, 13
RATE, G2SUM, RANGE, LOW, HIGH, BETA1, BETA2, EPSILON = range(8)

# Columns of a push's counts.
SHOW, CLICK, SLOT = range(3)

Rows = NDArray[np.float32]
Keys = NDArray[np.uint64]


class Layout(NamedTuple):
    """Sizes and offsets in words. Kernels are compiled for each layout."""

    count_words: int
    embed_dim: int  # 1, or 0 without embed_w
    embedx_dim: int
    embed_rule: int
    embedx_rule: int
    slot: int
    has_embedx: int
    weights: int
    embedx: int
    embed_state: int
    embedx_state: int
    end: int
    words: int

    @classmethod
    def of(cls, table: TableConfig) -> "Layout":
        count_words = 2 if table.double_counts else 1
        embed_dim, dim = table.width - table.embedx_dim, table.embedx_dim
        embed_rule = RULES.index(table.embed.name) if table.embed else NAIVE
        embedx_rule = RULES.index(table.embedx.name)
        slot = 2 * count_words
        weights = slot + 2
        embed_state = weights + table.width
        embedx_state = embed_state + _state_words(embed_rule, embed_dim)
        end = embedx_state + _state_words(embedx_rule, dim)
        return cls(
            *(count_words, embed_dim, dim, embed_rule, embedx_rule),
            *(slot, slot + 1, weights, weights + embed_dim, embed_state, embedx_state, end, -(-end // 4) * 4),
        )

    @property
    def width(self) -> int:
        return self.embed_dim + self.embedx_dim

    def counts(self, rows: Rows) -> NDArray[np.floating]:
        """A view [n, 2] of show and click."""
        return (rows.view(np.float64) if self.count_words == 2 else rows)[:, :2]


def _state_words(rule: int, weights: int) -> int:
    return (0, 1, weights, 1, 2 * weights + 2, 4)[rule] if weights else 0


def settings(table: TableConfig) -> NDArray[np.float32]:
    """A table's numbers for the kernels. Paddle holds them in float32 too."""

    def part(rule: Rule) -> list[float]:
        adam = [rule.beta1_decay_rate, rule.beta2_decay_rate, rule.ada_epsilon]
        return [rule.learning_rate, rule.initial_g2sum, rule.initial_range, *rule.bounds, *adam]

    shared = [
        table.nonclk_coeff,
        table.click_coeff,
        table.embedx_threshold,
        table.show_scale,
        table.zero_init,
    ]
    return np.array(shared + part(table.embed or table.embedx) + part(table.embedx), np.float32)


def empty_rows(count: int, words: int) -> Rows:
    """Uninitialised rows that start on a cache line."""
    buffer = np.empty(count * words + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + count * words].reshape(count, words)


class StoredRows(NamedTuple):
    """Rows with all that a server knows of them."""

    keys: Keys
    rows: Rows
    history: NDArray[np.float32]  # [n, 2]: delta_score, unseen_days

    @classmethod
    def empty(cls, layout: Layout) -> "StoredRows":
        return cls(np.empty(0, np.uint64), np.empty((0, layout.words), np.float32), np.empty((0, 2), np.float32))

    def take(self, places: NDArray[np.integer]) -> "StoredRows":
        return StoredRows(self.keys[places], self.rows.take(places, axis=0), self.history.take(places, axis=0))

"""Where each field lies in a whole row: the form in which rows travel and train.

    show  click  slot  has_embedx  embed_w  embedx  embed state  embedx state  padding

Fields are float32 words, but show and click are float64 under the Double accessors. An absent embedx
and its state are zeros. Padding to 16 bytes makes the usual row exactly one cache line.
"""

import math
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from psgpu.config.table_config import RULES, RowPrecision, Rule, TableConfig

NAIVE, ADAGRAD, STD_ADAGRAD, ADAGRAD_V2, ADAM, SHARED_ADAM, FTRL, TORCH_ADAGRAD, TORCH_SPARSE_ADAM = range(len(RULES))

PRECISIONS: tuple[RowPrecision, ...] = get_args(RowPrecision)
FP32, FP16, INT8 = range(len(PRECISIONS))

# Positions among a rule's settings. A row has two *parts*, embed_w and embedx, and each has its own rule.
# A *gain* is 1 - beta. Worked out from a beta of 0.999 in float32, it would have only five right digits.
_RULE_SETTINGS = 13
RATE, G2SUM, RANGE, LOW, HIGH, BETA1, BETA2, GAIN1, GAIN2, EPSILON, FTRL_BETA, FTRL_L1, FTRL_L2 = range(_RULE_SETTINGS)

# Positions in the array that `settings` returns. The settings of the two rules begin at EMBED and at EMBEDX.
NONCLK_COEFF, CLICK_COEFF, THRESHOLD, SHOW_SCALE, ZERO_INIT, L2_PENALTY, STEP, EMBED = range(8)
EMBEDX = EMBED + _RULE_SETTINGS

# Columns of a push's counts.
COUNT_COLUMNS = 3
SHOW, CLICK, SLOT = range(COUNT_COLUMNS)

# Columns of a stored row's history.
HISTORY_COLUMNS = 2
DELTA_SCORE, UNSEEN_DAYS = range(HISTORY_COLUMNS)

# Columns of a stored row's scores: SHOW, CLICK and this one.
STORED_DELTA_SCORE = 2
SCORE_COLUMNS = 3

MOST_STEPS = 2**24  # a table's count of steps is a float32, and stays there

WORD_BYTES = 4
LINE_WORDS = 16  # in a cache line
PREFETCH_WORDS = 256  # of a row at most: the processor's own prefetcher follows a longer one
_PADDING_WORDS = 4  # a row's size is a multiple of this

Rows = NDArray[np.float32]
Keys = NDArray[np.uint64]
Scores = NDArray[np.float64]


class Layout(NamedTuple):
    """Sizes and offsets in words. Kernels are compiled for each layout."""

    count_words: int  # of show, and of click: 1 for float32, 2 for float64
    embed_dim: int  # 1, or 0 without embed_w
    embedx_dim: int
    embed_rule: int  # a position in RULES
    embedx_rule: int
    # Where the fields begin. Show and click come first, and `weights` is embed_w followed by embedx.
    slot: int
    has_embedx: int
    weights: int
    embedx: int
    embed_state: int
    embedx_state: int
    end: int  # where the padding begins
    words: int  # in a row, with the padding
    # What a store keeps of a row. Whole rows are the same whatever these are.
    serving: int  # 1 if it keeps no history and no optimizer state, which then read as zeros
    precision: int  # of embedx: a position in PRECISIONS

    @classmethod
    def of(cls, table: TableConfig, serving_precision: RowPrecision | None = None) -> "Layout":
        """With a `serving_precision`, a store keeps only what a publication in that precision has."""
        count_words = 2 if table.double_counts else 1
        embed_dim = table.width - table.embedx_dim
        embed_rule = RULES.index(table.embed.name) if table.embed else NAIVE
        embedx_rule = RULES.index(table.embedx.name)
        slot = 2 * count_words
        has_embedx = slot + 1
        weights = has_embedx + 1
        embed_state = weights + table.width
        embedx_state = embed_state + _state_words(embed_rule, embed_dim)
        end = embedx_state + _state_words(embedx_rule, table.embedx_dim)
        return cls(
            count_words=count_words,
            embed_dim=embed_dim,
            embedx_dim=table.embedx_dim,
            embed_rule=embed_rule,
            embedx_rule=embedx_rule,
            slot=slot,
            has_embedx=has_embedx,
            weights=weights,
            embedx=weights + embed_dim,
            embed_state=embed_state,
            embedx_state=embedx_state,
            end=end,
            words=math.ceil(end / _PADDING_WORDS) * _PADDING_WORDS,
            serving=int(serving_precision is not None),
            precision=PRECISIONS.index(serving_precision or "fp32"),
        )

    @property
    def width(self) -> int:
        """The number of weights in a row."""
        return self.embed_dim + self.embedx_dim

    def moments(self) -> list[slice]:
        """Where the state of each of the two rules lies, without the words in which the Adams count steps."""
        counting_words = {ADAM: 2, SHARED_ADAM: 2, TORCH_SPARSE_ADAM: 1}
        return [slice(start, end - counting_words.get(rule, 0)) for rule, start, end in self._states()]

    def step_words(self) -> list[int]:
        """Where a row has the number of its last step. Only torch_sparse_adam keeps that, so most layouts have none."""
        return [end - 1 for rule, start, end in self._states() if rule == TORCH_SPARSE_ADAM and end > start]

    def _states(self) -> list[tuple[int, int, int]]:
        """Each part's rule, and where its state begins and ends."""
        return [
            (self.embed_rule, self.embed_state, self.embedx_state),
            (self.embedx_rule, self.embedx_state, self.end),
        ]

    def counts(self, rows: Rows) -> NDArray[np.floating]:
        """A view [n, 2] of show and click."""
        if self.count_words == 2:
            return rows.view(np.float64)[:, :2]
        return rows[:, :2]


def _state_words(rule: int, weights: int) -> int:
    """The size of a rule's state for a part with that many weights."""
    if weights == 0:
        return 0
    return {
        NAIVE: 0,
        ADAGRAD: 1,  # g2sum
        STD_ADAGRAD: weights,  # a g2sum for each weight
        ADAGRAD_V2: 1,
        ADAM: 2 * weights + 2,  # the first moments, the second moments, and the powers of beta1 and beta2
        SHARED_ADAM: 4,  # the same, with one moment of each kind
        FTRL: 2 * weights,  # the paper's z times the rate for each weight, and then its n for each
        TORCH_ADAGRAD: weights,  # a sum of squared gradients for each weight
        TORCH_SPARSE_ADAM: 2 * weights + 1,  # the first moments, the second moments, and the number of the last step
    }[rule]


def settings(table: TableConfig, step: int = 0) -> NDArray[np.float32]:
    """A table's numbers for the kernels, at the positions named above. Paddle holds them in float32 too.

    `step` is the number of the step that is being taken, from 1. Only torch_sparse_adam reads it.
    """
    of_table = [
        table.nonclk_coeff,
        table.click_coeff,
        table.embedx_threshold,
        table.show_scale,
        table.zero_init,
        table.l2_penalty,
        min(step, MOST_STEPS),
    ]
    of_embed = _rule_settings(table.embed or table.embedx)  # without embed_w they only fill the space
    return np.array(of_table + of_embed + _rule_settings(table.embedx), np.float32)


def _rule_settings(rule: Rule) -> list[float]:
    low, high = rule.bounds
    return [
        rule.learning_rate,
        rule.initial_g2sum,
        rule.initial_range,
        low,
        high,
        rule.beta1_decay_rate,
        rule.beta2_decay_rate,
        1 - rule.beta1_decay_rate,
        1 - rule.beta2_decay_rate,
        rule.ada_epsilon,
        rule.beta,
        rule.l1,
        rule.l2,
    ]


def empty_rows(count: int, words: int) -> Rows:
    """Uninitialised rows [count, words] that start on a cache line."""
    buffer = np.empty(count * words + LINE_WORDS, np.float32)
    bytes_to_next_line = -buffer.ctypes.data % (LINE_WORDS * WORD_BYTES)
    start = bytes_to_next_line // WORD_BYTES
    return buffer[start : start + count * words].reshape(count, words)


class StoredRows(NamedTuple):
    """Whole rows with their keys, and with the history that only a server keeps."""

    keys: Keys
    rows: Rows
    history: NDArray[np.float32]  # [n, 2]: delta_score, unseen_days

    @classmethod
    def empty(cls, layout: Layout) -> "StoredRows":
        return cls(
            keys=np.empty(0, np.uint64),
            rows=np.empty((0, layout.words), np.float32),
            history=np.empty((0, HISTORY_COLUMNS), np.float32),
        )

    def part(self, span: slice) -> "StoredRows":
        """A view of these rows."""
        return StoredRows(self.keys[span], self.rows[span], self.history[span])

    def take(self, places: NDArray[np.integer]) -> "StoredRows":
        """A copy of the rows at these positions."""
        return StoredRows(self.keys[places], self.rows.take(places, axis=0), self.history.take(places, axis=0))

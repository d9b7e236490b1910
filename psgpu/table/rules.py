"""The sparse arithmetic on whole rows, for servers and CPU workers alike. See docs/arithmetic.md.

`settings` points to the array of `layout.settings`, and `rule_settings` to one rule's stretch of it. A step is computed
in float64 and stored as float32. The layout is a constant to the compiler, so no branch on a rule is left at run time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import Pointer, at, inline, load, prefetch, specialised, store
from psgpu.native.vectors import descend, sum_of_squares
from psgpu.table import layout as L
from psgpu.table.layout import Keys, Layout, Rows
from psgpu.table.sharding import SPLITMIX_STEP, mix

_ROWS_AHEAD = 12  # how far ahead rows are prefetched: less than for a copy, as an update takes longer
_ADAGRAD_V2_EPSILON = 1e-8


class _StepCount(NamedTuple):
    """What torch_sparse_adam needs to know of a step. It is the same for all rows, and so is worked out once."""

    number: np.float32
    bias_correction: np.float64


@inline
def score(settings: Pointer, show: Any, click: Any) -> np.float32:
    """Every operation rounds to float32, as in Paddle, so that all back ends decide alike."""
    return np.float32(settings[L.NONCLK_COEFF] * np.float32(show - click) + settings[L.CLICK_COEFF] * np.float32(click))


@inline
def read_counts(layout: Layout, counts: Pointer) -> tuple[np.float64, np.float64]:
    """The show and the click that begin at `counts`, whether they take one word each or two."""
    if layout.count_words == 2:
        return load(counts, np.float64), load(at(counts, 2), np.float64)
    return np.float64(counts[0]), np.float64(counts[1])


@inline
def _add_counts(layout: Layout, row: Pointer, pushed: Pointer) -> None:
    if layout.count_words == 2:
        store(row, load(row, np.float64) + pushed[L.SHOW])
        store(at(row, 2), load(at(row, 2), np.float64) + pushed[L.CLICK])
    else:
        row[0] += pushed[L.SHOW]
        row[1] += pushed[L.CLICK]


@inline
def _clip(rule_settings: Pointer, weight: Any) -> np.float32:
    return min(max(np.float32(weight), rule_settings[L.LOW]), rule_settings[L.HIGH])


@inline
def _initial_weight(rule_settings: Pointer, seed: np.uint64, key: np.uint64, column: int) -> np.float32:
    """A weight that is uniform in [-range, range). Column 0 is embed_w, and embedx begins at 1."""
    # The key seeds a SplitMix64 stream with one draw for each column. A float32 holds the draw's top 24 bits exactly.
    draw = mix(mix(key ^ seed) + np.uint64(column + 1) * np.uint64(SPLITMIX_STEP))
    top_bits = np.int64(draw >> np.uint64(40))
    within_one = np.float32(top_bits - (1 << 23)) * np.float32(2.0**-23)
    return _clip(rule_settings, within_one * rule_settings[L.RANGE])


@inline
def _start_state(rule: int, rule_settings: Pointer, state_end: Pointer) -> None:
    """Initialise a zeroed state. Only the Adams need more: their last two words are the powers of beta1 and beta2."""
    if rule == L.ADAM or rule == L.SHARED_ADAM:
        state_end[-2] = rule_settings[L.BETA1]
        state_end[-1] = rule_settings[L.BETA2]


@inline
def _create_embedx(layout: Layout, settings: Pointer, seed: np.uint64, key: np.uint64, row: Pointer) -> None:
    rule_settings = at(settings, L.EMBEDX)
    row[layout.has_embedx] = 1
    for i in range(layout.embedx_dim):
        row[layout.embedx + i] = _initial_weight(rule_settings, seed, key, i + 1)
    _start_state(layout.embedx_rule, rule_settings, state_end=at(row, layout.end))


@inline
def start_row(layout: Layout, settings: Pointer, seed: np.uint64, key: np.uint64, row: Pointer) -> None:
    """Fill in the row of a key that has never been pushed."""
    for i in range(layout.words):
        row[i] = 0
    row[layout.slot] = -1
    if layout.embed_dim:
        rule_settings = at(settings, L.EMBED)
        if not settings[L.ZERO_INIT]:
            row[layout.weights] = _initial_weight(rule_settings, seed, key, 0)
        _start_state(layout.embed_rule, rule_settings, state_end=at(row, layout.embedx_state))
    else:
        _create_embedx(layout, settings, seed, key, row)


@inline
def _step(
    rule: int,
    n: int,
    rule_settings: Pointer,
    weights: Pointer,
    state: Pointer,
    grads: Pointer,
    scale: Any,
    per_show: Any,
    count: _StepCount,
) -> None:
    """Update n weights and their state. The gradient is `scale * grads`, times `per_show` for Paddle's adagrads."""
    rate = np.float64(rule_settings[L.RATE])
    if rule == L.ADAM or rule == L.SHARED_ADAM:
        _adam(rule == L.SHARED_ADAM, n, rule_settings, weights, state, grads, scale)
    elif rule == L.FTRL:
        _ftrl(n, rule_settings, weights, state, grads, scale)
    elif rule == L.TORCH_ADAGRAD:
        _torch_adagrad(n, rule_settings, weights, state, grads, scale)
    elif rule == L.TORCH_SPARSE_ADAM:
        _torch_sparse_adam(n, rule_settings, weights, state, grads, scale, count)
    elif rule == L.STD_ADAGRAD:
        initial_g2sum = np.float64(rule_settings[L.G2SUM])
        for i in range(n):
            grad = grads[i] * scale * per_show
            damping = np.sqrt(initial_g2sum / (initial_g2sum + state[i]))
            weights[i] = _clip(rule_settings, weights[i] - rate * grad * damping)
            state[i] += grad * grad
    else:
        # The other rules have one rate for all n weights.
        if rule != L.NAIVE:
            scale *= per_show
            old_g2sum = np.float64(state[0])
            state[0] = old_g2sum + sum_of_squares(grads, n) * (scale * scale * (1 / n))
            if rule == L.ADAGRAD:  # Paddle's adagrad steps with the old g2sum, and its adagrad_v2 with the new one
                rate *= np.sqrt(rule_settings[L.G2SUM] / (rule_settings[L.G2SUM] + old_g2sum))
            else:
                rate /= np.sqrt(np.float64(state[0])) + _ADAGRAD_V2_EPSILON
        descend(weights, grads, rate * scale, rule_settings[L.LOW], rule_settings[L.HIGH], n)


@inline
def _adam(
    shared: bool, n: int, rule_settings: Pointer, weights: Pointer, state: Pointer, grads: Pointer, scale: Any
) -> None:
    """With `shared`, all n weights start from one pair of moments, which becomes the mean of their new ones."""
    moments = 1 if shared else n
    first_moments = state
    second_moments = at(state, moments)
    beta_powers = at(state, 2 * moments)
    beta1 = np.float64(rule_settings[L.BETA1])
    beta2 = np.float64(rule_settings[L.BETA2])
    rate = rule_settings[L.RATE] * np.sqrt(1.0 - beta_powers[1]) / (1.0 - beta_powers[0])
    first_sum = 0.0
    second_sum = 0.0
    for i in range(n):
        grad = grads[i] * scale
        moment = 0 if shared else i
        first = beta1 * first_moments[moment] + (1 - beta1) * grad
        second = beta2 * second_moments[moment] + (1 - beta2) * grad * grad
        weights[i] = _clip(rule_settings, weights[i] - rate * first / (np.sqrt(second) + rule_settings[L.EPSILON]))
        if shared:
            first_sum += first
            second_sum += second
        else:
            first_moments[i] = first
            second_moments[i] = second
    if shared:
        first_moments[0] = first_sum / n
        second_moments[0] = second_sum / n
    beta_powers[0] *= beta1
    beta_powers[1] *= beta2


@inline
def _ftrl(n: int, rule_settings: Pointer, weights: Pointer, state: Pointer, grads: Pointer, scale: Any) -> None:
    """FTRL-Proximal: algorithm 1 of McMahan et al. 2013, with every term multiplied by the rate, their alpha.

    So the state has the rate times their z. Nothing divides by the rate, and a new rate does not rescale the weights.
    """
    linear_sums = state
    square_sums = at(state, n)
    rate = np.float64(rule_settings[L.RATE])
    beta = np.float64(rule_settings[L.FTRL_BETA])
    l1 = rate * rule_settings[L.FTRL_L1]
    l2 = rate * rule_settings[L.FTRL_L2]
    for i in range(n):
        grad = grads[i] * scale
        linear = np.float64(linear_sums[i])
        old_squares = np.float64(square_sums[i])
        if linear == 0 and old_squares == 0:  # the paper starts from a weight of 0, and would forget any other
            linear = -beta * weights[i]
        square_sums[i] = old_squares + grad * grad
        root = np.sqrt(np.float64(square_sums[i]))
        linear += rate * grad - (root - np.sqrt(old_squares)) * weights[i]
        linear_sums[i] = linear
        within_l1 = min(max(linear, -l1), l1)
        weights[i] = _clip(rule_settings, (within_l1 - linear) / (beta + root + l2))


@inline
def _torch_adagrad(
    n: int, rule_settings: Pointer, weights: Pointer, square_sums: Pointer, grads: Pointer, scale: Any
) -> None:
    rate = np.float64(rule_settings[L.RATE])
    initial_g2sum = np.float64(rule_settings[L.G2SUM])
    epsilon = np.float64(rule_settings[L.EPSILON])
    for i in range(n):
        grad = grads[i] * scale
        squares = square_sums[i] + grad * grad
        square_sums[i] = squares
        weights[i] = _clip(rule_settings, weights[i] - rate * grad / (np.sqrt(initial_g2sum + squares) + epsilon))


@inline
def _step_count(rule: int, rule_settings: Pointer, number: np.float32) -> _StepCount:
    if rule != L.TORCH_SPARSE_ADAM:
        return _StepCount(number, np.float64(1))
    power1 = (1 - np.float64(rule_settings[L.GAIN1])) ** np.float64(number)
    power2 = (1 - np.float64(rule_settings[L.GAIN2])) ** np.float64(number)
    return _StepCount(number, np.sqrt(1 - power2) / (1 - power1))


@inline
def _torch_sparse_adam(
    n: int, rule_settings: Pointer, weights: Pointer, state: Pointer, grads: Pointer, scale: Any, count: _StepCount
) -> None:
    """The bias correction goes by the table's steps, and not by the row's own as in `_adam`."""
    first_moments = state
    second_moments = at(state, n)
    rate = rule_settings[L.RATE] * count.bias_correction
    gain1 = np.float64(rule_settings[L.GAIN1])
    gain2 = np.float64(rule_settings[L.GAIN2])
    epsilon = np.float64(rule_settings[L.EPSILON])
    for i in range(n):
        grad = grads[i] * scale
        first = (1 - gain1) * first_moments[i] + gain1 * grad
        second = (1 - gain2) * second_moments[i] + gain2 * grad * grad
        first_moments[i] = first
        second_moments[i] = second
        weights[i] = _clip(rule_settings, weights[i] - rate * first / (np.sqrt(second) + epsilon))
    state[2 * n] = count.number


@inline
def _push(
    layout: Layout,
    settings: Pointer,
    seed: np.uint64,
    key: Pointer,
    row: Pointer,
    counts: Pointer,
    grads: Pointer,
    scale: float,
    embed_count: _StepCount,
    embedx_count: _StepCount,
) -> None:
    """Apply one merged push to a row. `key` is a pointer because reading it misses the cache, and few rows need it."""
    if counts[L.SLOT] >= 0:
        row[layout.slot] = counts[L.SLOT]
    _add_counts(layout, row, counts)
    divides_by_show = settings[L.SHOW_SCALE] != 0 and counts[L.SHOW] > 0
    per_show = 1.0 / (counts[L.SHOW] if divides_by_show else 1.0)
    penalty = np.float64(settings[L.L2_PENALTY])
    if penalty != 0:
        for i in range(layout.embed_dim + layout.embedx_dim):
            grads[i] = grads[i] * scale + penalty * row[layout.weights + i]
        scale = 1.0

    if layout.embed_dim:
        _step(
            rule=layout.embed_rule,
            n=1,
            rule_settings=at(settings, L.EMBED),
            weights=at(row, layout.weights),
            state=at(row, layout.embed_state),
            grads=grads,
            scale=scale,
            per_show=per_show,
            count=embed_count,
        )
    if row[layout.has_embedx]:
        _step(
            rule=layout.embedx_rule,
            n=layout.embedx_dim,
            rule_settings=at(settings, L.EMBEDX),
            weights=at(row, layout.embedx),
            state=at(row, layout.embedx_state),
            grads=at(grads, layout.embed_dim),
            scale=scale,
            per_show=per_show,
            count=embedx_count,
        )
    elif layout.embedx_dim:
        show, click = read_counts(layout, row)
        if score(settings, show, click) >= settings[L.THRESHOLD]:
            _create_embedx(layout, settings, seed, key[0], row)  # as in Paddle, this push's gradient for it is dropped


@specialised
def apply_pushes(layout: Layout) -> Callable[..., None]:
    width = layout.width

    def run(
        settings: NDArray[np.float32],
        seed: np.uint64,
        keys: Keys,
        rows: Rows,
        targets: NDArray[np.int32],
        counts: NDArray[np.float32],
        grads: NDArray[np.float32],
        scale: float,
    ) -> None:
        """Apply merged push i, with `counts[i]` and the gradient `scale * grads[i]`, to `rows[targets[i]]`.

        `counts` is [n, 3] and `grads` is [n, width]. `keys` has a key for each of `rows`. If the table has an
        `l2_penalty`, `grads` is overwritten.
        """
        target = at(targets, 0)
        embed_count = _step_count(layout.embed_rule, at(settings, L.EMBED), settings[L.STEP])
        embedx_count = _step_count(layout.embedx_rule, at(settings, L.EMBEDX), settings[L.STEP])
        for i in range(len(targets)):
            if i + _ROWS_AHEAD < len(targets):
                for word in range(0, min(layout.words, L.PREFETCH_WORDS), L.LINE_WORDS):
                    prefetch(at(rows, target[i + _ROWS_AHEAD] * layout.words + word))
            _push(
                layout,
                at(settings, 0),
                seed,
                key=at(keys, target[i]),
                row=at(rows, target[i] * layout.words),
                counts=at(counts, L.COUNT_COLUMNS * i),
                grads=at(grads, i * width),
                scale=scale,
                embed_count=embed_count,
                embedx_count=embedx_count,
            )

    return run

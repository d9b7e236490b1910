"""The sparse arithmetic on whole rows, for servers and CPU workers alike. See docs/arithmetic.md."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import Pointer, at, inline, load, prefetch, specialised, store
from psgpu.native.vectors import descend, sum_of_squares
from psgpu.table import layout as L
from psgpu.table.layout import Keys, Layout, Rows
from psgpu.table.sharding import mix

_AHEAD = 12


@inline
def score(settings: Pointer, show: Any, click: Any) -> np.float32:
    """Every operation rounds to float32, as in Paddle, so that all back ends decide alike."""
    return np.float32(settings[L.NONCLK_COEFF] * np.float32(show - click) + settings[L.CLICK_COEFF] * np.float32(click))


@inline
def read_counts(layout: Layout, counts: Pointer) -> tuple[np.float64, np.float64]:
    if layout.count_words == 2:
        return load(counts, np.float64), load(at(counts, 2), np.float64)
    return np.float64(counts[0]), np.float64(counts[1])


@inline
def _clip(part: Pointer, weight: Any) -> np.float32:
    return min(max(np.float32(weight), part[L.LOW]), part[L.HIGH])


@inline
def _draw(part: Pointer, seed: np.uint64, key: np.uint64, column: int) -> np.float32:
    """Uniform in [-range, range). Column 0 is embed_w, and embedx begins at 1."""
    bits = mix(mix(key ^ seed) + np.uint64(column + 1) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40)
    return _clip(part, np.float32(np.int64(bits) - (1 << 23)) * np.float32(2.0**-23) * part[L.RANGE])


@inline
def _start_state(rule: int, part: Pointer, state_end: Pointer) -> None:
    if rule == L.ADAM or rule == L.SHARED_ADAM:
        state_end[-2], state_end[-1] = part[L.BETA1], part[L.BETA2]


@inline
def _create_embedx(layout: Layout, settings: Pointer, seed: np.uint64, key: np.uint64, row: Pointer) -> None:
    row[layout.has_embedx] = 1
    for i in range(layout.embedx_dim):
        row[layout.embedx + i] = _draw(at(settings, L.EMBEDX), seed, key, i + 1)
    _start_state(layout.embedx_rule, at(settings, L.EMBEDX), at(row, layout.end))


@inline
def start_row(layout: Layout, settings: Pointer, seed: np.uint64, key: np.uint64, row: Pointer) -> None:
    """Fill in the row of a key that has never been pushed."""
    for i in range(layout.words):
        row[i] = 0
    row[layout.slot] = -1
    if layout.embed_dim:
        if not settings[L.ZERO_INIT]:
            row[layout.weights] = _draw(at(settings, L.EMBED), seed, key, 0)
        _start_state(layout.embed_rule, at(settings, L.EMBED), at(row, layout.embedx_state))
    else:
        _create_embedx(layout, settings, seed, key, row)


@inline
def _step(
    rule: int,
    n: int,
    part: Pointer,
    weights: Pointer,
    state: Pointer,
    grads: Pointer,
    scale: Any,
    per_show: Any,
) -> None:
    """Update n weights. The gradient is `scale * grads`; the adagrads multiply it by `per_show` too."""
    rate = np.float64(part[L.RATE])
    if rule == L.ADAM or rule == L.SHARED_ADAM:
        _adam(rule == L.SHARED_ADAM, n, part, weights, state, grads, scale)
    elif rule == L.STD_ADAGRAD:
        g2sum = np.float64(part[L.G2SUM])
        for i in range(n):
            grad = grads[i] * scale * per_show
            weights[i] = _clip(part, weights[i] - rate * grad * np.sqrt(g2sum / (g2sum + state[i])))
            state[i] += grad * grad
    else:
        if rule != L.NAIVE:
            scale *= per_show
            old = np.float64(state[0])
            state[0] = old + sum_of_squares(grads, n) * (scale * scale * (1 / n))
            if rule == L.ADAGRAD:  # steps with the old sum, where its successor takes the new one
                rate *= np.sqrt(part[L.G2SUM] / (part[L.G2SUM] + old))
            else:
                rate /= np.sqrt(np.float64(state[0])) + 1e-8
        descend(weights, grads, rate * scale, part[L.LOW], part[L.HIGH], n)


@inline
def _adam(shared: bool, n: int, part: Pointer, weights: Pointer, state: Pointer, grads: Pointer, scale: Any) -> None:
    moments = 1 if shared else n
    first, second, powers = state, at(state, moments), at(state, 2 * moments)
    beta1, beta2 = np.float64(part[L.BETA1]), np.float64(part[L.BETA2])
    rate = part[L.RATE] * np.sqrt(1.0 - powers[1]) / (1.0 - powers[0])
    first_sum = second_sum = 0.0
    for i in range(n):
        grad = grads[i] * scale
        mean = beta1 * first[0 if shared else i] + (1 - beta1) * grad
        square = beta2 * second[0 if shared else i] + (1 - beta2) * grad * grad
        weights[i] = _clip(part, weights[i] - rate * mean / (np.sqrt(square) + part[L.EPSILON]))
        if shared:
            first_sum += mean
            second_sum += square
        else:
            first[i], second[i] = mean, square
    if shared:
        first[0], second[0] = first_sum / n, second_sum / n
    powers[0] *= beta1
    powers[1] *= beta2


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
) -> None:
    if counts[L.SLOT] >= 0:
        row[layout.slot] = counts[L.SLOT]
    if layout.count_words == 2:
        store(row, load(row, np.float64) + counts[L.SHOW])
        store(at(row, 2), load(at(row, 2), np.float64) + counts[L.CLICK])
    else:
        row[0] += counts[L.SHOW]
        row[1] += counts[L.CLICK]
    per_show = 1.0 / (counts[L.SHOW] if settings[L.SHOW_SCALE] != 0 and counts[L.SHOW] > 0 else 1.0)

    if layout.embed_dim:
        weights, state = at(row, layout.weights), at(row, layout.embed_state)
        _step(layout.embed_rule, 1, at(settings, L.EMBED), weights, state, grads, scale, per_show)
    if row[layout.has_embedx]:
        weights, state, grads = (
            at(row, layout.embedx),
            at(row, layout.embedx_state),
            at(grads, layout.embed_dim),
        )
        _step(
            layout.embedx_rule,
            layout.embedx_dim,
            at(settings, L.EMBEDX),
            weights,
            state,
            grads,
            scale,
            per_show,
        )
    elif layout.embedx_dim:
        show, click = read_counts(layout, row)
        if score(settings, show, click) >= settings[L.THRESHOLD]:
            _create_embedx(layout, settings, seed, key[0], row)  # and this push's gradient is dropped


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
        """Apply merged push i, with counts [n, 3] and gradient `scale * grads[i]`, to `rows[targets[i]]`."""
        target = at(targets, 0)
        for i in range(len(targets)):
            if i + _AHEAD < len(targets):
                for line in range(0, min(layout.words, 256), 16):
                    prefetch(at(rows, target[i + _AHEAD] * layout.words + line))
            key, row = at(keys, target[i]), at(rows, target[i] * layout.words)
            _push(layout, at(settings, 0), seed, key, row, at(counts, 3 * i), at(grads, i * width), scale)

    return run

"""The sparse arithmetic in Triton, on tiles of [rows, columns]. It mirrors psgpu/table/rules.py.

`row` is a column [rows, 1] of pointers, and `live` masks it. Arithmetic is float64, as on the CPU.
"""

import triton
import triton.language as tl

from psgpu.table import layout as L

# A kernel may read only those globals that are constexpr.
ADAGRAD, STD_ADAGRAD, ADAGRAD_V2, ADAM, SHARED_ADAM = map(
    tl.constexpr, (L.ADAGRAD, L.STD_ADAGRAD, L.ADAGRAD_V2, L.ADAM, L.SHARED_ADAM)
)
RATE, G2SUM, RANGE, LOW, HIGH, BETA1, BETA2, EPSILON = map(
    tl.constexpr, (L.RATE, L.G2SUM, L.RANGE, L.LOW, L.HIGH, L.BETA1, L.BETA2, L.EPSILON)
)
NONCLK_COEFF, CLICK_COEFF, THRESHOLD = map(tl.constexpr, (L.NONCLK_COEFF, L.CLICK_COEFF, L.THRESHOLD))


@triton.jit
def _read(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float64)


@triton.jit
def _clip(part: tl.tensor, weights: tl.tensor) -> tl.tensor:
    weights, low, high = weights.to(tl.float32), tl.load(part + LOW), tl.load(part + HIGH)
    return tl.where(weights < low, low, tl.where(weights > high, high, weights))


@triton.jit
def _mean(values: tl.tensor, mask: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(mask, values, 0.0), axis=1)[:, None] / N


@triton.jit
def step(
    part: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    live: tl.tensor,
    grad: tl.tensor,
    per_show: tl.tensor,
    RULE: tl.constexpr,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Update the N weights of one part of each row."""
    column = tl.arange(0, COLUMNS)[None, :]
    mask = live & (column < N)
    rate, mean = tl.load(part + RATE).to(tl.float64), grad * per_show
    g2sum = tl.load(part + G2SUM).to(tl.float64)
    before = _read(weights + column, mask)
    # Several threads may hold a row's state while one stores it, so a barrier parts loads from stores.
    if RULE == ADAGRAD or RULE == ADAGRAD_V2:
        old = _read(state, live)
        new = (old + _mean(mean * mean, mask, N)).to(tl.float32)
        if RULE == ADAGRAD:
            change = rate * mean * tl.sqrt(g2sum / (g2sum + old))
        else:
            change = rate * mean / (tl.sqrt(new.to(tl.float64)) + 1e-8)
        tl.debug_barrier()
        tl.store(state, new, mask=live)
    elif RULE == STD_ADAGRAD:
        old = _read(state + column, mask)
        change = rate * mean * tl.sqrt(g2sum / (g2sum + old))
        tl.debug_barrier()
        tl.store(state + column, (old + mean * mean).to(tl.float32), mask=mask)
    elif RULE == ADAM or RULE == SHARED_ADAM:
        change = rate * _adam(part, state, live, grad, RULE == SHARED_ADAM, N, COLUMNS)
    else:
        change = rate * grad
        tl.debug_barrier()
    tl.store(weights + column, _clip(part, before - change), mask=mask)


@triton.jit
def _adam(
    part: tl.tensor,
    state: tl.tensor,
    live: tl.tensor,
    grad: tl.tensor,
    SHARED: tl.constexpr,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Update the state. Returns the step for a rate of 1."""
    column = tl.arange(0, COLUMNS)[None, :]
    mask = live & (column < N)
    beta1, beta2 = tl.load(part + BETA1).to(tl.float64), tl.load(part + BETA2).to(tl.float64)
    if SHARED:
        first, second, powers, held = state, state + 1, state + 2, live
    else:
        first, second, powers, held = state + column, state + N + column, state + 2 * N, mask
    mean = beta1 * _read(first, held) + (1 - beta1) * grad
    square = beta2 * _read(second, held) + (1 - beta2) * grad * grad
    power1, power2 = _read(powers, live), _read(powers + 1, live)
    change = tl.sqrt(1 - power2) / (1 - power1) * mean / (tl.sqrt(square) + tl.load(part + EPSILON).to(tl.float64))
    tl.debug_barrier()
    if SHARED:
        tl.store(first, _mean(mean, mask, N).to(tl.float32), mask=live)
        tl.store(second, _mean(square, mask, N).to(tl.float32), mask=live)
    else:
        tl.store(first, mean.to(tl.float32), mask=mask)
        tl.store(second, square.to(tl.float32), mask=mask)
    tl.store(powers, (power1 * beta1).to(tl.float32), mask=live)
    tl.store(powers + 1, (power2 * beta2).to(tl.float32), mask=live)
    return change


@triton.jit
def earns_embedx(settings: tl.tensor, show: tl.tensor, click: tl.tensor) -> tl.tensor:
    """From float64 counts. It decides as the CPU does only if the kernel is built without fused multiply-add."""
    nonclicks = tl.load(settings + NONCLK_COEFF) * (show - click).to(tl.float32)
    return nonclicks + tl.load(settings + CLICK_COEFF) * click.to(tl.float32) >= tl.load(settings + THRESHOLD)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB
    return word ^ (word >> 31)


@triton.jit
def create_embedx(
    part: tl.tensor,
    seeded_key: tl.tensor,
    weights: tl.tensor,
    state_end: tl.tensor,
    live: tl.tensor,
    RULE: tl.constexpr,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    word = _mix(seeded_key.to(tl.uint64, bitcast=True)) + (column + 2).to(tl.uint64) * 0x9E3779B97F4A7C15
    drawn = ((_mix(word) >> 40).to(tl.int32) - (1 << 23)).to(tl.float32) * (1 / (1 << 23)) * tl.load(part + RANGE)
    tl.store(weights + column, _clip(part, drawn), mask=live & (column < N))
    if RULE == ADAM or RULE == SHARED_ADAM:
        tl.store(state_end - 2, tl.load(part + BETA1), mask=live)
        tl.store(state_end - 1, tl.load(part + BETA2), mask=live)

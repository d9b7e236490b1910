"""The sparse arithmetic in Triton, on tiles of [rows, columns]. It mirrors psgpu/table/rules.py.

`weights` and `state` are columns [rows, 1] of pointers into each row, and `live` masks them. `rule_settings` points to
one rule's stretch of the table's settings. Arithmetic is float64, as on the CPU.
"""

import triton
import triton.language as tl

from psgpu.table import layout as L

# A kernel may read only those globals that are constexpr.
ADAGRAD = tl.constexpr(L.ADAGRAD)
STD_ADAGRAD = tl.constexpr(L.STD_ADAGRAD)
ADAGRAD_V2 = tl.constexpr(L.ADAGRAD_V2)
ADAM = tl.constexpr(L.ADAM)
SHARED_ADAM = tl.constexpr(L.SHARED_ADAM)
FTRL = tl.constexpr(L.FTRL)
TORCH_ADAGRAD = tl.constexpr(L.TORCH_ADAGRAD)
TORCH_SPARSE_ADAM = tl.constexpr(L.TORCH_SPARSE_ADAM)
RATE = tl.constexpr(L.RATE)
G2SUM = tl.constexpr(L.G2SUM)
RANGE = tl.constexpr(L.RANGE)
LOW = tl.constexpr(L.LOW)
HIGH = tl.constexpr(L.HIGH)
BETA1 = tl.constexpr(L.BETA1)
BETA2 = tl.constexpr(L.BETA2)
GAIN1 = tl.constexpr(L.GAIN1)
GAIN2 = tl.constexpr(L.GAIN2)
EPSILON = tl.constexpr(L.EPSILON)
FTRL_BETA = tl.constexpr(L.FTRL_BETA)
FTRL_L1 = tl.constexpr(L.FTRL_L1)
FTRL_L2 = tl.constexpr(L.FTRL_L2)
NONCLK_COEFF = tl.constexpr(L.NONCLK_COEFF)
CLICK_COEFF = tl.constexpr(L.CLICK_COEFF)
THRESHOLD = tl.constexpr(L.THRESHOLD)


@triton.jit
def _read(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float64)


@triton.jit
def _clip(rule_settings: tl.tensor, weights: tl.tensor) -> tl.tensor:
    weights = weights.to(tl.float32)
    low = tl.load(rule_settings + LOW)
    high = tl.load(rule_settings + HIGH)
    return tl.where(weights < low, low, tl.where(weights > high, high, weights))


@triton.jit
def _mean(values: tl.tensor, mask: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(mask, values, 0.0), axis=1)[:, None] / N


@triton.jit
def step(
    rule_settings: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    live: tl.tensor,
    grad: tl.tensor,
    penalty: tl.tensor,
    per_show: tl.tensor,
    step_number: tl.tensor,
    RULE: tl.constexpr,
    LEAD: tl.constexpr,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Update N weights of each row, and their state.

    The gradient is `grad` plus `penalty` times the weights, and Paddle's adagrads multiply it by `per_show`.

    `weights` and `grad` begin with LEAD other words, which are stored back as they were. Vector loads and stores need
    that: they begin at a multiple of their size, and one mask holds for all their words.
    """
    tile_column = tl.arange(0, COLUMNS)[None, :]
    tile_mask = live & (tile_column < LEAD + N)
    column = tile_column - LEAD
    mask = tile_mask & (column >= 0)
    rate = tl.load(rule_settings + RATE).to(tl.float64)
    initial_g2sum = tl.load(rule_settings + G2SUM).to(tl.float64)
    before = tl.load(weights + tile_column, mask=tile_mask, other=0.0)
    if penalty != 0:
        grad += penalty.to(tl.float64) * before.to(tl.float64)
    grad_per_show = grad * per_show
    # Several threads may read a row's state while one stores it, so a barrier separates the loads from the stores.
    if RULE == ADAGRAD or RULE == ADAGRAD_V2:
        old_g2sum = _read(state, live)
        new_g2sum = (old_g2sum + _mean(grad_per_show * grad_per_show, mask, N)).to(tl.float32)
        if RULE == ADAGRAD:
            change = rate * grad_per_show * tl.sqrt(initial_g2sum / (initial_g2sum + old_g2sum))
        else:
            change = rate * grad_per_show / (tl.sqrt(new_g2sum.to(tl.float64)) + 1e-8)
        tl.debug_barrier()
        tl.store(state, new_g2sum, mask=live)
    elif RULE == STD_ADAGRAD:
        old_g2sum = _read(state + column, mask)
        change = rate * grad_per_show * tl.sqrt(initial_g2sum / (initial_g2sum + old_g2sum))
        tl.debug_barrier()
        tl.store(state + column, (old_g2sum + grad_per_show * grad_per_show).to(tl.float32), mask=mask)
    elif RULE == ADAM or RULE == SHARED_ADAM:
        change = rate * _adam(rule_settings, state, live, column, mask, grad, RULE == SHARED_ADAM, N)
    elif RULE == TORCH_ADAGRAD:
        squares = _read(state + column, mask) + grad * grad
        change = rate * grad / (tl.sqrt(initial_g2sum + squares) + tl.load(rule_settings + EPSILON).to(tl.float64))
        tl.debug_barrier()
        tl.store(state + column, squares.to(tl.float32), mask=mask)
    elif RULE == TORCH_SPARSE_ADAM:
        change = rate * _torch_sparse_adam(rule_settings, state + column, mask, grad, step_number, N)
        tl.store(state + 2 * N, step_number, mask=live)
    elif RULE == FTRL:
        unclipped = _ftrl(rule_settings, state + column, mask, before.to(tl.float64), grad, N)
    else:
        change = rate * grad
        tl.debug_barrier()
    if RULE != FTRL:  # that gives the weights themselves
        unclipped = before.to(tl.float64) - change
    after = _clip(rule_settings, unclipped)
    tl.store(weights + tile_column, tl.where(column >= 0, after, before), mask=tile_mask)


@triton.jit
def _adam(
    rule_settings: tl.tensor,
    state: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    grad: tl.tensor,
    SHARED: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    """Update the state. Returns the step for a rate of 1."""
    beta1 = tl.load(rule_settings + BETA1).to(tl.float64)
    beta2 = tl.load(rule_settings + BETA2).to(tl.float64)
    if SHARED:
        first_moments = state
        second_moments = state + 1
        beta_powers = state + 2
        moment_mask = live
    else:
        first_moments = state + column
        second_moments = state + N + column
        beta_powers = state + 2 * N
        moment_mask = mask
    first = beta1 * _read(first_moments, moment_mask) + (1 - beta1) * grad
    second = beta2 * _read(second_moments, moment_mask) + (1 - beta2) * grad * grad
    power1 = _read(beta_powers, live)
    power2 = _read(beta_powers + 1, live)
    bias_correction = tl.sqrt(1 - power2) / (1 - power1)
    change = bias_correction * first / (tl.sqrt(second) + tl.load(rule_settings + EPSILON).to(tl.float64))
    tl.debug_barrier()
    if SHARED:
        tl.store(first_moments, _mean(first, mask, N).to(tl.float32), mask=live)
        tl.store(second_moments, _mean(second, mask, N).to(tl.float32), mask=live)
    else:
        tl.store(first_moments, first.to(tl.float32), mask=mask)
        tl.store(second_moments, second.to(tl.float32), mask=mask)
    tl.store(beta_powers, (power1 * beta1).to(tl.float32), mask=live)
    tl.store(beta_powers + 1, (power2 * beta2).to(tl.float32), mask=live)
    return change


@triton.jit
def _torch_sparse_adam(
    rule_settings: tl.tensor,
    first_moments: tl.tensor,
    mask: tl.tensor,
    grad: tl.tensor,
    step_number: tl.tensor,
    N: tl.constexpr,
) -> tl.tensor:
    """Update the moments. Returns the step for a rate of 1. `first_moments` is a tile of pointers."""
    second_moments = first_moments + N
    gain1 = tl.load(rule_settings + GAIN1).to(tl.float64)
    gain2 = tl.load(rule_settings + GAIN2).to(tl.float64)
    first = (1 - gain1) * _read(first_moments, mask) + gain1 * grad
    second = (1 - gain2) * _read(second_moments, mask) + gain2 * grad * grad
    tl.debug_barrier()
    tl.store(first_moments, first.to(tl.float32), mask=mask)
    tl.store(second_moments, second.to(tl.float32), mask=mask)
    uncorrected = first / (tl.sqrt(second) + tl.load(rule_settings + EPSILON).to(tl.float64))
    # The powers come last, when few other values need registers.
    power1 = tl.exp(step_number.to(tl.float64) * tl.log(1 - gain1))
    power2 = tl.exp(step_number.to(tl.float64) * tl.log(1 - gain2))
    return uncorrected * tl.sqrt(1 - power2) / (1 - power1)


@triton.jit
def _ftrl(
    rule_settings: tl.tensor,
    linear_sums: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    N: tl.constexpr,
) -> tl.tensor:
    """Update the state. Returns the new weights. `linear_sums` is a tile of pointers, and `weights` one of values."""
    square_sums = linear_sums + N
    rate = tl.load(rule_settings + RATE).to(tl.float64)
    beta = tl.load(rule_settings + FTRL_BETA).to(tl.float64)
    l1 = rate * tl.load(rule_settings + FTRL_L1).to(tl.float64)
    l2 = rate * tl.load(rule_settings + FTRL_L2).to(tl.float64)
    linear = _read(linear_sums, mask)
    old_squares = _read(square_sums, mask)
    linear = tl.where((linear == 0) & (old_squares == 0), -beta * weights, linear)
    new_squares = (old_squares + grad * grad).to(tl.float32)
    root = tl.sqrt(new_squares.to(tl.float64))
    linear += rate * grad - (root - tl.sqrt(old_squares)) * weights
    tl.debug_barrier()
    tl.store(linear_sums, linear.to(tl.float32), mask=mask)
    tl.store(square_sums, new_squares, mask=mask)
    within_l1 = tl.where(linear < -l1, -l1, tl.where(linear > l1, l1, linear))
    return (within_l1 - linear) / (beta + root + l2)


@triton.jit
def earns_embedx(settings: tl.tensor, show: tl.tensor, click: tl.tensor) -> tl.tensor:
    """Whether the score of float64 counts reaches the threshold. It matches the CPU only without fused multiply-add."""
    nonclicks = tl.load(settings + NONCLK_COEFF) * (show - click).to(tl.float32)
    return nonclicks + tl.load(settings + CLICK_COEFF) * click.to(tl.float32) >= tl.load(settings + THRESHOLD)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    """The finaliser of SplitMix64, as in psgpu/table/sharding.py."""
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB
    return word ^ (word >> 31)


@triton.jit
def create_embedx(
    rule_settings: tl.tensor,
    seeded_key: tl.tensor,
    weights: tl.tensor,
    state_end: tl.tensor,
    live: tl.tensor,
    RULE: tl.constexpr,
    LEAD: tl.constexpr,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the initial weights and state of embedx. `seeded_key` is the key XOR the table's seed.

    `weights` begins with LEAD other words, as for `step`.
    """
    tile_column = tl.arange(0, COLUMNS)[None, :]
    tile_mask = live & (tile_column < LEAD + N)
    column = tile_column - LEAD
    # The key seeds a SplitMix64 stream. Its first draw is for embed_w, so that of embedx column c is number c + 2.
    draw = _mix(_mix(seeded_key.to(tl.uint64, bitcast=True)) + (column + 2).to(tl.uint64) * 0x9E3779B97F4A7C15)
    top_bits = (draw >> 40).to(tl.int32)  # 24, which a float32 holds exactly
    within_one = (top_bits - (1 << 23)).to(tl.float32) * (1 / (1 << 23))
    initial = _clip(rule_settings, within_one * tl.load(rule_settings + RANGE))
    if LEAD:
        initial = tl.where(column >= 0, initial, tl.load(weights + tile_column, mask=tile_mask, other=0.0))
    tl.store(weights + tile_column, initial, mask=tile_mask)
    if RULE == ADAM or RULE == SHARED_ADAM:  # their state ends with the powers of beta1 and beta2
        tl.store(state_end - 2, tl.load(rule_settings + BETA1), mask=live)
        tl.store(state_end - 1, tl.load(rule_settings + BETA2), mask=live)

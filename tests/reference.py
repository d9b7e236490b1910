"""The sparse arithmetic in plain NumPy and Python integers. It shares no code with the kernels."""

from dataclasses import dataclass

import numpy as np

f32 = np.float32


def mix(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


@dataclass
class Part:
    weights: np.ndarray
    state: np.ndarray


@dataclass
class Row:
    embed: Part | None
    embedx: Part | None
    show: float = 0.0
    click: float = 0.0
    slot: float = -1.0
    delta_score: float = 0.0


def step(rule, part, grad, show):
    rate, g2sum, n, state = float(f32(rule.learning_rate)), rule.initial_g2sum, len(grad), part.state.astype(float)
    mean = grad / show
    if rule.name == "naive":
        change = rate * grad
    elif rule.name in ("adagrad", "std_adagrad"):
        change = rate * mean * np.sqrt(g2sum / (g2sum + state))
        state += (mean**2).mean() if rule.name == "adagrad" else mean**2
    elif rule.name == "adagrad_v2":
        state += (mean**2).mean()
        change = rate * mean / (np.sqrt(state) + 1e-8)
    else:
        beta1, beta2 = float(f32(rule.beta1_decay_rate)), float(f32(rule.beta2_decay_rate))
        size, (power1, power2) = (n if rule.name == "adam" else 1), state[-2:]
        first = beta1 * state[:size] + (1 - beta1) * grad
        second = beta2 * state[size : 2 * size] + (1 - beta2) * grad**2
        change = rate * np.sqrt(1 - power2) / (1 - power1) * first / (np.sqrt(second) + rule.ada_epsilon)
        moments = [first, second] if rule.name == "adam" else [[first.mean()], [second.mean()]]
        state = np.concatenate([*moments, [power1 * beta1, power2 * beta2]])
    part.weights, part.state = np.clip(part.weights - change, *rule.bounds).astype(f32), state.astype(f32)


class ReferenceTable:
    def __init__(self, config, seed=0):
        self.config, self.seed, self.rows = config, seed, {}

    def score(self, show, click):
        return f32(self.config.nonclk_coeff) * f32(show - click) + f32(self.config.click_coeff) * f32(click)

    def part(self, rule, key, columns, random=True):
        bits = [mix((mix(key ^ self.seed) + (column + 1) * 0x9E3779B97F4A7C15) % 2**64) >> 40 for column in columns]
        drawn = np.clip(f32(np.array(bits) / 2**23 - 1) * f32(rule.initial_range), *rule.bounds)
        n, betas = len(columns), [rule.beta1_decay_rate, rule.beta2_decay_rate]
        states = {"naive": [], "std_adagrad": [0] * n, "adam": [0] * 2 * n + betas, "shared_adam": [0, 0, *betas]}
        return Part(f32(drawn * random), np.array(states.get(rule.name, [0]), f32))

    def new_embedx(self, key):
        return self.part(self.config.embedx, key, range(1, self.config.embedx_dim + 1))

    def row(self, key):
        if key in self.rows:
            return self.rows[key]
        if self.config.embed is None:
            return Row(None, self.new_embedx(key))
        return Row(self.part(self.config.embed, key, [0], not self.config.zero_init), None)

    def pull(self, keys):
        def weights(row):
            embedx = row.embedx.weights if row.embedx else np.zeros(self.config.embedx_dim)
            return [*(row.embed.weights if row.embed else []), *embedx]

        return np.array([weights(self.row(int(key))) for key in keys], f32).reshape(len(keys), self.config.width)

    def push(self, keys, grads, show, click, slot):
        config, keys = self.config, np.asarray(keys, np.uint64)
        rounded = float if config.double_counts else lambda value: float(f32(value))
        for key in dict.fromkeys(keys.tolist()):
            own = keys == np.uint64(key)
            grad, shows, clicks = np.asarray(grads, float)[own].sum(0), float(show[own].sum()), float(click[own].sum())
            row = self.rows[key] = self.row(key)
            row.show, row.click = rounded(row.show + shows), rounded(row.click + clicks)
            row.slot, row.delta_score = slot[own].min(), row.delta_score + self.score(shows, clicks)
            divisor = shows if config.show_scale and shows else 1.0
            if row.embed:
                step(config.embed, row.embed, grad[:1], divisor)
            if row.embedx:
                step(config.embedx, row.embedx, grad[-config.embedx_dim :], divisor)
            elif config.embedx_dim and self.score(row.show, row.click) >= config.embedx_threshold:
                row.embedx = self.new_embedx(key)

    def lines(self):
        """Key to [slot, show, click, embed_w, embed state, embedx, embedx state], the last two if present."""
        return {
            key: [row.slot, row.show, row.click]
            + [value for part in (row.embed, row.embedx) if part for value in (*part.weights, *part.state)]
            for key, row in self.rows.items()
        }


def lines_of(layout, keys, rows):
    """Whole rows in the form of `ReferenceTable.lines`."""
    lines = {}
    for key, row, counts in zip(keys.tolist(), rows, layout.counts(rows), strict=True):
        embed = [*row[layout.weights : layout.embedx], *row[layout.embed_state : layout.embedx_state]]
        embedx = [*row[layout.embedx : layout.embed_state], *row[layout.embedx_state : layout.end]]
        lines[key] = [row[layout.slot], *counts, *embed, *(embedx if row[layout.has_embedx] else [])]
    return lines


def assert_same_lines(found, expected, rtol=2e-5, atol=1e-6):
    """Keys, slots, counts and the presence of embedx exactly; weights and state closely."""
    assert sorted(found) == sorted(expected)
    for key, line in expected.items():
        assert (len(found[key]), found[key][:3]) == (len(line), line[:3]), key
    flat = [np.concatenate([[], *(lines[key] for key in expected)]) for lines in (found, expected)]
    np.testing.assert_allclose(*flat, rtol=rtol, atol=atol)

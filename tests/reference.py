"""The sparse arithmetic in plain NumPy and Python integers. It shares no code with the kernels."""

from dataclasses import dataclass

import numpy as np

f32 = np.float32


def mix(word):
    """The finaliser of SplitMix64."""
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


@dataclass
class Part:
    """embed_w or embedx, with its optimizer state."""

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


def step(rule, part, grad, show, number):
    """Update the part in float64, and store it as float32. It is the table's step of that number."""
    rate = float(f32(rule.learning_rate))
    state = part.state.astype(float)
    grad_per_show = grad / show
    if rule.name == "naive":
        change = rate * grad
    elif rule.name in ("adagrad", "std_adagrad"):
        change = rate * grad_per_show * np.sqrt(rule.initial_g2sum / (rule.initial_g2sum + state))
        squares = grad_per_show**2
        state += squares.mean() if rule.name == "adagrad" else squares
    elif rule.name == "adagrad_v2":
        state += (grad_per_show**2).mean()
        change = rate * grad_per_show / (np.sqrt(state) + 1e-8)
    elif rule.name == "torch_adagrad":
        state += grad**2
        change = rate * grad / (np.sqrt(rule.initial_g2sum + state) + rule.ada_epsilon)
    elif rule.name == "torch_sparse_adam":
        beta1 = rule.beta1_decay_rate
        beta2 = rule.beta2_decay_rate
        old_first, old_second = np.split(state[:-1], 2)
        first = beta1 * old_first + (1 - beta1) * grad
        second = beta2 * old_second + (1 - beta2) * grad**2
        change = rate * np.sqrt(1 - beta2**number) / (1 - beta1**number) * first / (np.sqrt(second) + rule.ada_epsilon)
        state = np.concatenate([first, second, [number]])
    elif rule.name == "ftrl":
        new_weights, state = ftrl(rule, part.weights.astype(float), state, grad)
        change = part.weights - new_weights
    else:
        beta1 = float(f32(rule.beta1_decay_rate))
        beta2 = float(f32(rule.beta2_decay_rate))
        old_first, old_second = np.split(state[:-2], 2)
        power1, power2 = state[-2:]
        first = beta1 * old_first + (1 - beta1) * grad
        second = beta2 * old_second + (1 - beta2) * grad**2
        change = rate * np.sqrt(1 - power2) / (1 - power1) * first / (np.sqrt(second) + rule.ada_epsilon)
        moments = [first, second] if rule.name == "adam" else [[first.mean()], [second.mean()]]
        state = np.concatenate([*moments, [power1 * beta1, power2 * beta2]])
    part.weights = np.clip(part.weights - change, *rule.bounds).astype(f32)
    part.state = state.astype(f32)


def ftrl(rule, weights, state, grad):
    """Return the new weights and state. That is the rate times z, and then n."""
    rate, beta, l1, l2 = (float(f32(value)) for value in (rule.learning_rate, rule.beta, rule.l1, rule.l2))
    rate_z, n = np.split(state, 2)
    rate_z = np.where((rate_z == 0) & (n == 0), -beta * weights, rate_z)
    new_n = (n + grad**2).astype(f32).astype(float)
    rate_z = rate_z + rate * grad - (np.sqrt(new_n) - np.sqrt(n)) * weights
    shrunk = np.sign(rate_z) * np.maximum(np.abs(rate_z) - rate * l1, 0)
    return -shrunk / (beta + np.sqrt(new_n) + rate * l2), np.concatenate([rate_z, new_n])


def initial_state(rule, weights):
    betas = [rule.beta1_decay_rate, rule.beta2_decay_rate]
    states = {
        "naive": [],
        "adagrad": [0],
        "std_adagrad": [0] * weights,
        "adagrad_v2": [0],
        "adam": [0] * (2 * weights) + betas,
        "shared_adam": [0, 0, *betas],
        "ftrl": [0] * (2 * weights),
        "torch_adagrad": [0] * weights,
        "torch_sparse_adam": [0] * (2 * weights + 1),
    }
    return np.array(states[rule.name], f32)


class ReferenceTable:
    def __init__(self, config, seed=0):
        self.config = config
        self.seed = seed
        self.rows = {}
        self.steps = 0

    def score(self, show, click):
        return f32(self.config.nonclk_coeff) * f32(show - click) + f32(self.config.click_coeff) * f32(click)

    def part(self, rule, key, columns, random=True):
        """A new part. Column 0 is embed_w, and embedx begins at 1."""
        weights = np.zeros(len(columns), f32)
        if random:
            draws = [mix((mix(key ^ self.seed) + (column + 1) * 0x9E3779B97F4A7C15) % 2**64) for column in columns]
            within_one = f32([(draw >> 40) / 2**23 - 1 for draw in draws])
            weights = f32(np.clip(within_one * f32(rule.initial_range), *rule.bounds))
        return Part(weights, initial_state(rule, len(columns)))

    def new_embedx(self, key):
        return self.part(self.config.embedx, key, range(1, self.config.embedx_dim + 1))

    def row(self, key):
        """The key's row, or its initial row, which is not stored."""
        if key in self.rows:
            return self.rows[key]
        if self.config.embed is None:
            return Row(embed=None, embedx=self.new_embedx(key))
        return Row(embed=self.part(self.config.embed, key, [0], random=not self.config.zero_init), embedx=None)

    def pull(self, keys):
        def weights(row):
            embed = row.embed.weights if row.embed else []
            embedx = row.embedx.weights if row.embedx else np.zeros(self.config.embedx_dim)
            return [*embed, *embedx]

        return np.array([weights(self.row(int(key))) for key in keys], f32).reshape(len(keys), self.config.width)

    def push(self, keys, grads, show, click, slot):
        """Merge each key's occurrences and update its row once. A negative slot is none."""
        self.steps += 1
        keys = np.asarray(keys, np.uint64)
        grads = np.asarray(grads, float)
        for key in dict.fromkeys(keys.tolist()):
            own = keys == np.uint64(key)
            row = self.rows.setdefault(key, self.row(key))
            row.slot = min(slot[own & (slot >= 0)], default=row.slot)
            self._update(key, row, grads[own].sum(axis=0), float(show[own].sum()), float(click[own].sum()))

    def _update(self, key, row, grad, show, click):
        config = self.config
        count_type = np.float64 if config.double_counts else f32
        row.show = float(count_type(row.show + show))
        row.click = float(count_type(row.click + click))
        row.delta_score += self.score(show, click)
        divisor = show if config.show_scale and show != 0 else 1.0
        penalty = float(f32(config.l2_penalty))
        if row.embed:
            step(config.embed, row.embed, grad[:1] + penalty * row.embed.weights.astype(float), divisor, self.steps)
        if row.embedx:
            own_grad = grad[-config.embedx_dim :]
            step(config.embedx, row.embedx, own_grad + penalty * row.embedx.weights.astype(float), divisor, self.steps)
        elif config.embedx_dim and self.score(row.show, row.click) >= config.embedx_threshold:
            row.embedx = self.new_embedx(key)

    def lines(self):
        """Map each key to [slot, show, click, embed_w, embed state, embedx, embedx state], without absent parts."""
        lines = {}
        for key, row in self.rows.items():
            lines[key] = [row.slot, row.show, row.click]
            for part in (row.embed, row.embedx):
                if part:
                    lines[key] += [*part.weights, *part.state]
        return lines


def lines_of(layout, keys, rows):
    """Whole rows in the form of `ReferenceTable.lines`."""
    lines = {}
    for key, row, counts in zip(keys.tolist(), rows, layout.counts(rows), strict=True):
        embed = [*row[layout.weights : layout.embedx], *row[layout.embed_state : layout.embedx_state]]
        embedx = [*row[layout.embedx : layout.embed_state], *row[layout.embedx_state : layout.end]]
        lines[key] = [row[layout.slot], *counts, *embed]
        if row[layout.has_embedx]:
            lines[key] += embedx
    return lines


def assert_same_lines(found, expected, rtol=2e-5, atol=1e-6):
    """Compare keys, slots, counts and the presence of embedx exactly, and weights and state closely."""
    assert sorted(found) == sorted(expected)
    found_values = []
    expected_values = []
    for key, line in expected.items():
        assert len(found[key]) == len(line), key
        assert found[key][:3] == line[:3], key
        found_values += found[key]
        expected_values += line
    np.testing.assert_allclose(np.float64(found_values), np.float64(expected_values), rtol=rtol, atol=atol)

"""Noticing that a loop of the user's own leaves its embeddings where they began."""

import numpy as np
from numpy.typing import NDArray

from psgpu.client.pull_push import Client, table_config
from psgpu.config.table_config import Rule, TableConfig
from psgpu.errors import warn
from psgpu.table.layout import Keys

_WATCHED_STEPS = 30
# On MovieLens' films in batches of 256, adagrad's largest change is 2.5e-5 under a mean loss and 7e-3 under a sum.
_NEGLIGIBLE_CHANGE = 1e-4
_PER_SHOW_RULES = ("adagrad", "std_adagrad")
# The others divide by the size of the gradients, so their steps are about as large as their rate.
_PROPORTIONAL_RULES = (*_PER_SHOW_RULES, "naive", "ftrl")


class NegligibleSteps:
    """Warns once if none of the first steps on new rows can change any weight by much.

    It is over at the first step that can, so a healthy run pays for one look at gradients that are on the host anyway.
    Rows that have been trained before are not judged: late in a run, small steps are as they should be.
    """

    def __init__(self, client: Client, table: int) -> None:
        self._client = client
        self._table = table
        self._config = table_config(client, table)
        self._rules = [rule for rule in (self._config.embed, self._config.embedx) if rule]
        is_frozen = not any(rule.learning_rate for rule in self._rules)
        self._is_over = is_frozen or any(rule.name not in _PROPORTIONAL_RULES for rule in self._rules)
        self._changes: list[float] = []  # the largest of each step so far

    def watch(self, keys: Keys, grads: NDArray[np.float32], shows: NDArray[np.int64]) -> None:
        """Call it before each push, whose keys may repeat."""
        if self._is_over or not grads.any():
            return
        self._changes.append(_largest_change(self._config, keys, grads, shows))
        if self._changes[-1] >= _NEGLIGIBLE_CHANGE:
            self._is_over = True
        elif len(self._changes) == 1:
            _, were_trained = self._client.pull(keys, self._table, found=True)
            self._is_over = bool(were_trained.any())
        elif len(self._changes) == _WATCHED_STEPS:
            self._is_over = True
            warn(self._message())

    def _message(self) -> str:
        return (
            f"the embeddings of table {self._table} are barely learning: none of the first {_WATCHED_STEPS} steps "
            f"changed a weight by more than {max(self._changes):.1e}. The steps of the rule {self._rules[-1].name} "
            "shrink with the gradient, and a mean loss divides that by the batch size. Serve the table with "
            'rule="torch_adagrad" or "torch_sparse_adam", or call step(scale=batch_size), or raise the rate.'
        )


def _largest_change(config: TableConfig, keys: Keys, grads: NDArray[np.float32], shows: NDArray[np.int64]) -> float:
    """The most by which the push moves a weight of a new row. A row that has taken steps moves less."""
    distinct, inverse = np.unique(keys, return_inverse=True)
    merged = np.zeros((len(distinct), config.width), np.float32)
    np.add.at(merged, inverse, grads)
    divisors = np.bincount(inverse, shows).clip(min=1) if config.show_scale else 1

    def of_part(rule: Rule, columns: slice) -> float:
        sizes = np.abs(merged[:, columns]).max(axis=1, initial=0)
        if rule.name in _PER_SHOW_RULES:
            sizes = sizes / divisors
        if rule.name == "ftrl":
            sizes = sizes / (rule.beta + sizes)
        return rule.learning_rate * float(sizes.max())

    if config.embed is None:
        return of_part(config.embedx, slice(None))
    return max(of_part(config.embed, slice(1)), of_part(config.embedx, slice(1, None)))

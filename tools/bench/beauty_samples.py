"""Amazon Beauty's item sequences as a click log. The data is not ours to distribute, so PSGPU_TEST_DATA must have it.

Peers import this, so it needs only NumPy.
"""

import gzip
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

HISTORY = 20


class BeautySamples(NamedTuple):
    click: np.ndarray
    user: np.ndarray
    item: np.ndarray
    history: np.ndarray  # [samples, HISTORY]: oldest first, and 0 past the end; ids begin at 1


def sequences_file() -> Path | None:
    """Each of its lines is a user and that user's items, in the order of time."""
    folder = os.environ.get("PSGPU_TEST_DATA")
    path = Path(folder or "", "data/beauty/sequences.txt.gz")
    return path if folder and path.exists() else None


def training_samples() -> BeautySamples:
    """A user's items are clicks, but for the first and the last two. Each has a random item as its non-click."""
    rng = np.random.default_rng(0)
    with gzip.open(sequences_file(), "rt") as file:
        users = [[int(word) for word in line.split()] for line in file]
    last_item = max(max(items) for _, *items in users)
    rows = []
    for user, *items in users:
        for place in range(1, len(items) - 2):
            history = items[:place][-HISTORY:]
            padded = history + [0] * (HISTORY - len(history))
            rows.append([1, user, items[place], *padded])
            rows.append([0, user, rng.integers(1, last_item + 1), *padded])
    table = rng.permutation(np.array(rows))
    return BeautySamples(click=table[:, 0], user=table[:, 1], item=table[:, 2], history=table[:, 3:])

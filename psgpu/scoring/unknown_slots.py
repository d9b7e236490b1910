"""Warning whoever asks for predictions of slots whose keys the tables lack, and not of a new user now and then.

One request may be about a single new user, or about a few new candidates. So a slot is named only if no key of it has
been found since the model was loaded, and it has had many rows that differ in one call, or many different keys in all.
"""

import threading
from collections import defaultdict

import numpy as np

from psgpu.data.columns import Columns
from psgpu.data.samples import Samples
from psgpu.embedding.found_keys import missing_keys_warning
from psgpu.errors import warn
from psgpu.scoring.pooling import ASKED, FOUND, KeyCounts

_ROWS_IN_ONE_CALL = 10
_KEYS_IN_ALL_CALLS = 20


class UnknownSlots:
    """One model's. Safe from any thread."""

    def __init__(self, columns: Columns) -> None:
        self._names = columns.keys
        self._lock = threading.Lock()
        self._was_found = np.zeros(len(self._names), bool)
        self._was_named = np.zeros(len(self._names), bool)
        self._is_settled = False  # every slot was found or named
        self._keys: defaultdict[int, set[int]] = defaultdict(set)  # some of each slot that has never been found

    def judge(self, counts: KeyCounts, samples: Samples) -> None:
        """Take in a call's counts, and warn if that is due. The samples are the call's, or its first ones."""
        if self._is_settled:
            return
        with self._lock:
            self._was_found |= counts[FOUND] > 0
            is_open = ~(self._was_found | self._was_named)
            self._is_settled = not is_open.any()
            is_suspect = is_open & (counts[ASKED] > 0)
            slots = [slot for slot in np.flatnonzero(is_suspect).tolist() if self._has_enough_evidence(slot, samples)]
            self._was_named[slots] = True
        warn(missing_keys_warning("the data", [self._names[slot] for slot in slots]))

    def _has_enough_evidence(self, slot: int, samples: Samples) -> bool:
        """A row stands for its first key, as one user may have many."""
        bags = samples.with_slots([slot]).keys
        first_keys = bags.data[bags.offsets[:-1][bags.lengths > 0]]
        distinct = np.unique(first_keys)
        if len(first_keys) >= _ROWS_IN_ONE_CALL and len(distinct) > 1:
            return True
        self._keys[slot].update(distinct.tolist())
        return len(self._keys[slot]) >= _KEYS_IN_ALL_CALLS

"""Which new keys a job stores (`--admit-after`), and how many keys it keeps (`--max-keys`).

Both are decided at the end of a training pass, from the keys' rows and hashes alone. So no layout changes them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from psgpu.client.leased.held_tables import HeldTables
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.table.layout import Keys, Layout
from psgpu.table.sharding import SPLITMIX_STEP, salted_hashes, table_seed
from psgpu.worker.feed.rows.resident import ResidentRows
from psgpu.worker.feed.rows.write_back import WriteBack
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import JobState

_HEADROOM_PARTS = 20  # an eviction before the last pass frees one such part of the limit, as each reads the whole table
_DRAW_BITS = 53  # of a hash, which a float64 holds exactly


def are_admitted(keys: Keys, shows: NDArray[np.floating], admit_after: int, salt: int) -> NDArray[np.bool_]:
    """Each is with the probability `shows / admit_after`."""
    draws = (salted_hashes(keys, salt) >> np.uint64(64 - _DRAW_BITS)) / 2.0**_DRAW_BITS
    admitted: NDArray[np.bool_] = draws * admit_after < shows
    return admitted


class _NewRows(NamedTuple):
    """Those of a pass's rows that the servers lack, and that no earlier pass has admitted. On the device."""

    places: Tensor  # in the cache
    initial: Tensor  # their content before the pass


class KeyGate:
    """It is for the stepping thread, and all workers make the same calls. Lists have an item for each table."""

    def __init__(self, plan: JobPlan, state: JobState, tables: HeldTables, group: Group, device: Device) -> None:
        """It counts in the `state`."""
        self.may_evict = False  # after the pass that has begun. Then no row may be pulled ahead, or stay on the device
        self._plan = plan
        self._admit_after = plan.schedule.admit_after
        self._max_keys = plan.schedule.max_keys
        self._table_ids = [table.id for table in plan.descriptor.tables]
        self._layouts = [Layout.of(table) for table in plan.descriptor.tables]
        self._state = state
        self._tables = tables
        self._group = group
        self._device = device
        self._new: list[_NewRows] = []
        self._most_keys_held = self._keys_on_servers()  # by all workers and servers together

    def begin_training_pass(self, resident: ResidentRows, rows: Sequence[Tensor]) -> None:
        """`rows` are the places of the pass's rows in the cache."""
        if not (self._admit_after or self._max_keys):
            return
        new_places = [
            _never_trained(cache.rows, own.long(), layout)
            for cache, own, layout in zip(resident.caches, rows, self._layouts, strict=True)
        ]
        if self._admit_after:
            self._new = [
                _NewRows(places, initial=cache.rows.index_select(0, places))
                for cache, places in zip(resident.caches, new_places, strict=True)
            ]
        if self._max_keys:
            self._most_keys_held += self._summed([len(places) for places in new_places])
            self.may_evict = bool(self._most_keys_held.max() > self._max_keys)

    def admit(self, resident: ResidentRows) -> None:
        """After the pass's steps, and before its rows are written: give up the new rows that are not admitted."""
        if not self._new:
            return
        turned_away = self._summed([self._turn_away(resident, table, new) for table, new in enumerate(self._new)])
        self._new = []
        self._most_keys_held -= turned_away
        counts = dict(zip(self._table_ids, turned_away.tolist(), strict=True))
        self._state.not_admitted.update(counts)
        if self._plan.uses_running_servers:  # a job's own have no metrics
            self._tables.note_not_admitted(counts)

    def evict(self, resident: ResidentRows, write_back: WriteBack, ends_training: bool) -> None:
        """After `admit`: bring every table that has too many keys back under the limit."""
        if not self.may_evict:
            return
        self.may_evict = False
        resident.write_back()
        write_back.wait()
        kept = self._max_keys if ends_training else self._max_keys - self._max_keys // _HEADROOM_PARTS
        self._most_keys_held = self._keys_on_servers()
        for table, table_id in enumerate(self._table_ids):
            if self._most_keys_held[table] > self._max_keys:
                evicted = self._tables.evict(table_id, kept)
                self._most_keys_held[table] -= evicted
                self._state.evicted[table_id] += evicted

    def epoch_counts(self) -> dict[str, int]:
        """The metrics of the epoch whose training has just ended, and which the state does not list yet."""
        totals = {}
        if self._admit_after:
            totals["keys_not_admitted"] = self._state.not_admitted.total()
        if self._max_keys:
            totals["keys_evicted"] = self._state.evicted.total()
        return {
            name: total - sum(end.metrics.get(name, 0) for end in self._state.ended) for name, total in totals.items()
        }

    def _turn_away(self, resident: ResidentRows, table: int, new: _NewRows) -> int:
        """Returns the number of rows. One that was new has no other shows than those of this pass."""
        cache = resident.caches[table]
        layout = self._layouts[table]
        keys = self._device.download(cache.keys.index_select(0, new.places)).view(np.uint64)
        count_words = self._device.download(cache.rows[:, : 2 * layout.count_words].index_select(0, new.places))
        pass_number = self._state.earlier_passes + self._state.passes
        salt = (table_seed(self._plan.seed, self._table_ids[table]) ^ pass_number * SPLITMIX_STEP) % 2**64
        admitted = are_admitted(keys, layout.counts(count_words)[:, 0], self._admit_after, salt)
        refused = self._device.upload(np.flatnonzero(~admitted))
        resident.reset(table, new.places.index_select(0, refused), new.initial.index_select(0, refused))
        return len(refused)

    def _keys_on_servers(self) -> NDArray[np.int64]:
        if not self._max_keys:
            return np.zeros(len(self._table_ids), np.int64)
        counts = self._tables.key_counts()
        return np.array([counts[table_id] for table_id in self._table_ids])

    def _summed(self, counts: list[int]) -> NDArray[np.int64]:
        summed: NDArray[np.int64] = np.sum(self._group.gather_integers(counts), axis=0)
        return summed


def _never_trained(cache_rows: Tensor, places: Tensor, layout: Layout) -> Tensor:
    """Those of the places whose rows have neither a show nor a slot, like `are_stored` on the host."""
    starts = cache_rows[:, : layout.slot + 1].index_select(0, places)
    is_new = (starts[:, : layout.count_words] == 0).all(dim=1) & (starts[:, layout.slot] < 0)
    return places.index_select(0, is_new.nonzero()[:, 0])

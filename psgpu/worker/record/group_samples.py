"""The evaluated samples with their groups, which gauc needs all at once.

A *member* is a sample in one group. It takes 8 bytes for its key, 8 for each binary target, and with click counts 4 for
its shows. Members stay with their worker until the phase ends, and then each group's go to one worker.

The result is the one that `psgpu-dump metrics --group` gives for the job's dump. So the samples are taken as the dump's
format holds them, whether or not the job dumps.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.analysis.group_auc import distinct_pairs, group_aucs, mean_auc
from psgpu.analysis.scored_rows import Floats, ScoredRows
from psgpu.data.columns import SHOW
from psgpu.distributed.collectives import Group
from psgpu.dump.number_format import as_written
from psgpu.native.key_index import KeyIndex
from psgpu.native.pages import Growing
from psgpu.native.ragged import Ragged
from psgpu.table.layout import Keys
from psgpu.table.sharding import group_by, shard_of
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.record.chunk import Chunk
from psgpu.worker.record.sample_labels import labels_of

_KEYS = "groups/keys"  # in a checkpoint's statistics
_VALUES = "groups/values"


class GroupSamples:
    """One worker's members in one phase. Methods that take the `workers` must be called by all of them."""

    def __init__(self, plan: JobPlan) -> None:
        self._columns = plan.data.columns
        assert self._columns.group
        self._slot = plan.dumped_slots.index(self._columns.group)
        self._targets = [number for number, target in enumerate(plan.schema.targets) if target.loss == "binary"]
        self._has_six_digits = plan.dump.format == "text"
        self._empty_is_key_0 = plan.dump.format != "parquet"
        self._keys = Growing(np.uint64)
        # Each target's label and prediction, and then perhaps the shows.
        self._values = Growing(np.float32, 2 * len(self._targets) + int(plan.schema.click_counts))

    def add(self, chunk: Chunk) -> None:
        samples, places = chunk.real_samples()
        predictions = chunk.predictions_at(places)
        values = []
        for target in self._targets:
            values += [labels_of(self._columns, samples, target), predictions[:, target]]
        if self._columns.schema.click_counts:
            values.append(samples.values[:, SHOW])
        rows, keys = self._members(samples.with_slots([self._slot]).keys)
        self._append(keys, np.column_stack(values)[rows])

    def gaucs(self, workers: Group) -> dict[str, float | None]:
        """Return each binary target's, by its name."""
        keys, values = self._send_to(shard_of(self._keys.array, workers.size), workers)
        groups = KeyIndex().insert(keys)
        shows = self._as_dumped(values[:, -1]) if self._columns.schema.click_counts else None
        gaucs = {}
        for position, target in enumerate(self._targets):
            labels = self._as_dumped(values[:, 2 * position])
            predictions = self._as_dumped(values[:, 2 * position + 1])
            labelled = ~np.isnan(labels)
            aucs = group_aucs(ScoredRows(labels, predictions, shows).take(labelled), groups[labelled])
            gaucs[self._columns.schema.targets[target].name] = mean_auc(np.concatenate(workers.gather_objects(aucs)))
        return gaucs

    def for_checkpoint(self, workers: Group) -> dict[str, Tensor]:
        """The first worker gets the members of all."""
        keys, values = self._send_to(np.zeros(len(self._keys), np.int32), workers)
        return {_KEYS: torch.from_numpy(keys.view(np.int64)), _VALUES: torch.from_numpy(values)}

    def restore(self, saved: Mapping[str, Tensor], workers: Group) -> None:
        own = slice(workers.rank, None, workers.size)
        self._append(saved[_KEYS].numpy().view(np.uint64)[own], saved[_VALUES].numpy()[own])

    def _members(self, slot: Ragged) -> tuple[NDArray[np.int64], Keys]:
        """Return the row and the key of each member."""
        sizes = slot.lengths
        rows = np.repeat(np.arange(len(slot)), sizes)
        keys = slot.data
        if sizes.max(initial=0) > 1:
            distinct, numbers = np.unique(keys, return_inverse=True)
            rows, groups = distinct_pairs(rows, numbers.astype(np.int32))
            keys = distinct[groups]
        if self._empty_is_key_0:
            empty = np.flatnonzero(sizes == 0)
            rows = np.concatenate([rows, empty])
            keys = np.concatenate([keys, np.zeros(len(empty), np.uint64)])
        return rows, keys

    def _append(self, keys: Keys, values: NDArray[np.float32]) -> None:
        self._keys.extend(len(keys))[:] = keys
        self._values.extend(len(keys))[:] = values

    def _send_to(self, destinations: NDArray[np.int32], workers: Group) -> tuple[Keys, NDArray[np.float32]]:
        """Send a copy of each member to the worker of that number, and return those that arrive here."""
        if workers.size == 1:
            return self._keys.array, self._values.array
        order, sent = group_by(destinations, workers.size)
        received = workers.transpose(sent)
        keys = workers.exchange_array(self._keys.array[order], received, sent)
        return keys, workers.exchange_array(self._values.array[order], received, sent)

    def _as_dumped(self, values: NDArray[np.float32]) -> Floats:
        return as_written(values) if self._has_six_digits else values.astype(np.float64)

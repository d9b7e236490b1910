"""A shard's operations on whole tables: from a request to what is deleted and changed."""

from collections import Counter
from collections.abc import Mapping
from typing import cast

import numpy as np

from psgpu.checkpoint.records import MaintenanceEntry, TableMaintenance
from psgpu.config.table_config import TableConfig
from psgpu.errors import InputError
from psgpu.protos import service_pb2 as pb
from psgpu.server.shard_state import ShardState
from psgpu.table.eviction import Ranked, lowest_ranked
from psgpu.table.lifecycle import Selection
from psgpu.table.row_operation import RowOperation

Operation = pb.MaintainRequest
Settings = Mapping[int, TableConfig]  # the lease holder's tables by id, with its thresholds


def selection_of(number: int) -> Selection:
    """The name of a request's selection. Raises for a number that the protocol lacks."""
    if number not in pb.Selection.values():
        raise InputError(f"no selection {number}")
    return cast(Selection, pb.Selection.Name(number).lower())


class Maintainer:
    """Its caller holds the state's lock for writing."""

    def __init__(self, state: ShardState) -> None:
        self.evicted: Counter[int] = Counter()  # keys, by table id
        self.not_admitted: Counter[int] = Counter()
        self._state = state
        self._writes_when_frozen = -1
        self._ranked: tuple[object, Ranked] | None = None  # the last result of `lowest`, with all that it depends on

    def run(self, request: pb.MaintainRequest, settings: Settings) -> list[int]:
        """SHRINK, COUNT_STALE and EVICT return the number of keys for each table, and the others an empty list."""
        selection = selection_of(request.selection)
        job = request.lease.job
        match request.operation:
            case Operation.CLEAR:
                if len(request.seeds) != len(settings):
                    raise InputError(f"CLEAR needs a seed for each of {len(settings)} tables")
                steps = [TableMaintenance(id=i, new_seed=seed) for i, seed in zip(settings, request.seeds, strict=True)]
                self._state.maintain(
                    MaintenanceEntry(kind="CLEAR", job=job, tables=tuple(steps), publication=request.publication)
                )
            case Operation.SHRINK | Operation.COUNT_STALE:
                return self._shrink(job, settings, only_counts=request.operation == Operation.COUNT_STALE)
            case Operation.AGE:
                steps = [TableMaintenance(id=table_id, operation=RowOperation(kind="age")) for table_id in settings]
                self._state.maintain(MaintenanceEntry(kind="AGE", job=job, tables=tuple(steps)))
            case Operation.PUBLISHED:
                self._mark_published(job, settings, selection, request.publication)
            case Operation.SAVED:
                self._mark_saved(request)
            case Operation.EVICT:
                return [self._evict(job, request.table, settings, request.keys, request.cut)]
            case Operation.NOT_ADMITTED:
                _check_held(request.table, settings)
                self.not_admitted[request.table] += request.keys
            case _:
                raise InputError(f"no operation {request.operation}")
        return []

    def freeze(self, settings: Settings, changes_since: str) -> None:
        self._state.changes.freeze(self._state.tables, settings, changes_since)
        self._writes_when_frozen = self._state.writes

    def lowest(self, table_id: int, settings: Settings, count: int) -> Ranked:
        """The table's `count` lowest keys. The table is read only once for a series of equal calls."""
        _check_held(table_id, settings)
        if count == 0:
            raise InputError("the number of lowest keys must be at least 1")
        question = (settings[table_id], count, self._state.writes)
        if self._ranked is None or self._ranked[0] != question:
            self._ranked = (question, lowest_ranked(self._state.tables[table_id], settings[table_id], count))
        return self._ranked[1]

    def _shrink(self, job: str, settings: Settings, only_counts: bool) -> list[int]:
        stale = [self._state.tables[table_id].stale_keys(config) for table_id, config in settings.items()]
        if not only_counts:
            steps = [
                TableMaintenance(
                    id=config.id,
                    removed=len(keys),
                    operation=RowOperation(kind="decay", rate=config.show_click_decay_rate),
                )
                for config, keys in zip(settings.values(), stale, strict=True)
            ]
            self._state.maintain(MaintenanceEntry(kind="SHRINK", job=job, tables=tuple(steps)), np.concatenate(stale))
        return [len(keys) for keys in stale]

    def _mark_published(self, job: str, settings: Settings, selection: Selection, publication: str) -> None:
        steps = []
        if selection in ("base", "delta"):  # the others leave delta_score as it is
            steps = [
                TableMaintenance(id=table_id, operation=RowOperation.publishing(config, is_delta=selection == "delta"))
                for table_id, config in settings.items()
            ]
        self._state.maintain(MaintenanceEntry(kind="PUBLISHED", job=job, tables=tuple(steps), publication=publication))

    def _mark_saved(self, request: pb.MaintainRequest) -> None:
        state = self._state
        if not request.frozen or state.writes == self._writes_when_frozen:
            self._state.maintain(
                MaintenanceEntry(
                    kind="SAVED", job=request.lease.job, checkpoint=request.checkpoint, publication=request.publication
                )
            )
        if request.frozen:
            state.changes.note_saved(request.checkpoint)
        else:
            state.changes.thaw()
            state.changes.follow(state.tables, request.checkpoint)

    def _evict(self, job: str, table_id: int, settings: Settings, count: int, cut: int) -> int:
        ranks, keys = self.lowest(table_id, settings, count)
        evicted = keys[ranks <= np.uint64(cut)]
        self._ranked = None
        step = TableMaintenance(id=table_id, removed=len(evicted))
        self._state.maintain(MaintenanceEntry(kind="EVICT", job=job, tables=(step,)), evicted)
        self.evicted[table_id] += len(evicted)
        return len(evicted)


def _check_held(table_id: int, settings: Settings) -> None:
    if table_id not in settings:
        raise InputError(f"the lease holder's descriptor has no table {table_id}")

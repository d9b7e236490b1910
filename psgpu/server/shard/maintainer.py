"""A shard's operations on whole tables: from a request to what is deleted and changed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from psgpu.checkpoint.records import MaintenanceEntry, MaintenanceKind, TableMaintenance
from psgpu.config.table_config import TableConfig
from psgpu.errors import InputError
from psgpu.protos import service_pb2 as pb
from psgpu.server.shard.shard_state import ShardState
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
        match request.operation:
            case Operation.CLEAR:
                if len(request.seeds) != len(settings):
                    raise InputError(f"CLEAR needs a seed for each of {len(settings)} tables")
                steps = [TableMaintenance(id=i, new_seed=seed) for i, seed in zip(settings, request.seeds, strict=True)]
                self._state.maintain(_entry(request, "CLEAR", steps))
            case Operation.SHRINK | Operation.COUNT_STALE:
                return self._shrink(request, settings, only_counts=request.operation == Operation.COUNT_STALE)
            case Operation.AGE:
                steps = [TableMaintenance(id=table_id, operation=RowOperation(kind="age")) for table_id in settings]
                self._state.maintain(_entry(request, "AGE", steps))
            case Operation.PUBLISHED:
                self._mark_published(request, settings, selection)
            case Operation.SAVED:
                self._mark_saved(request)
            case Operation.EVICT:
                return [self._evict(request, settings)]
            case Operation.NOT_ADMITTED:
                _check_held(request.table, settings)
                self.not_admitted[request.table] += request.keys
            case _:
                raise InputError(f"no operation {request.operation}")
        return []

    def repeat(self, request: pb.MaintainRequest, settings: Settings) -> list[int]:
        """Return what `run` did for a request that it has carried out already."""
        if request.operation == Operation.COUNT_STALE:
            return self.run(request, settings)
        if request.operation in (Operation.SHRINK, Operation.EVICT):
            return list(self._state.last_deleted)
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

    def _shrink(self, request: pb.MaintainRequest, settings: Settings, only_counts: bool) -> list[int]:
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
            self._state.maintain(_entry(request, "SHRINK", steps), np.concatenate(stale))
        return [len(keys) for keys in stale]

    def _mark_published(self, request: pb.MaintainRequest, settings: Settings, selection: Selection) -> None:
        steps = []
        if selection in ("base", "delta"):  # the others leave delta_score as it is
            steps = [
                TableMaintenance(id=table_id, operation=RowOperation.publishing(config, is_delta=selection == "delta"))
                for table_id, config in settings.items()
            ]
        self._state.maintain(_entry(request, "PUBLISHED", steps))

    def _mark_saved(self, request: pb.MaintainRequest) -> None:
        state = self._state
        if not request.frozen or state.writes == self._writes_when_frozen:
            self._state.maintain(_entry(request, "SAVED", steps=[]))
        if request.frozen:
            state.changes.note_saved(request.checkpoint)
        else:
            state.changes.thaw()
            state.changes.follow(state.tables, request.checkpoint)

    def _evict(self, request: pb.MaintainRequest, settings: Settings) -> int:
        table_id = request.table
        ranks, keys = self.lowest(table_id, settings, request.keys)
        evicted = keys[ranks <= np.uint64(request.cut)]
        self._ranked = None
        step = TableMaintenance(id=table_id, removed=len(evicted))
        self._state.maintain(_entry(request, "EVICT", [step]), evicted)
        self.evicted[table_id] += len(evicted)
        return len(evicted)


def _entry(request: pb.MaintainRequest, kind: MaintenanceKind, steps: Sequence[TableMaintenance]) -> MaintenanceEntry:
    return MaintenanceEntry(
        kind=kind,
        job=request.lease.job,
        tables=tuple(steps),
        publication=request.publication,
        checkpoint=request.checkpoint,
        sender=request.sender,
        sequence=request.sequence,
    )


def _check_held(table_id: int, settings: Settings) -> None:
    if table_id not in settings:
        raise InputError(f"the lease holder's descriptor has no table {table_id}")

"""Reading a data directory of version 1: a snapshot, and logs of every write since it began.

Snapshot N was written while the server went on, so it holds some of the writes in log N. That is harmless: a record
holds the resulting rows, and replaying it twice changes nothing.
"""

import os
import re
from collections.abc import Iterable, Iterator

import numpy as np

from psgpu.checkpoint import manifest
from psgpu.checkpoint.files.write_log import read_log
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.records import LogEntry, RowsEntry, log_entry_from_json
from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.errors import InputError, warn
from psgpu.protos import service_pb2 as pb
from psgpu.server.shard.maintainer import Maintainer
from psgpu.server.shard.shard_state import ShardState
from psgpu.system.storage import Local
from psgpu.table.layout import HISTORY_COLUMNS, StoredRows

_OWN_NAME = re.compile(r"\.?(log-)?\d{6,}(\.partial)?")  # a snapshot or a log, whole or not


def newest_snapshot(root: Local) -> Checkpoint | None:
    if manifest.complete_numbers(root):
        snapshot = manifest.open_checkpoint(root).require("snapshot")
        if snapshot.manifest.shard is None:
            raise InputError(f"{snapshot.directory / manifest.MANIFEST}: damaged: it does not say which shard it holds")
        return snapshot
    if _log_numbers(root):
        raise InputError(f"{root}: damaged: it has logs and no snapshot")
    return None


def records(snapshot: Checkpoint, root: Local) -> Iterator[tuple[LogEntry, memoryview]]:
    """Yield the entries and the data of the logs from the snapshot's number on."""
    first = snapshot.manifest.sequence
    last = max([first, *_log_numbers(root)])
    for number in range(first, last + 1):
        path = root / f"log-{number:06d}"
        if path.kind:
            for record in read_log(path, whole_bytes=0 if number == last else None):
                yield log_entry_from_json(record.entry, path), record.data
        elif last == 1:  # only the first snapshot comes before its log
            warn(f"{path} is missing. If a server has ever run on this directory, its writes are lost.")
        else:
            raise InputError(f"{path} is missing")


def replay(snapshot: Checkpoint, root: Local, state: ShardState) -> None:
    """Load the snapshot into the state, and replay the logs. No file is changed."""
    state.load(snapshot)
    maintainer = Maintainer(state)
    for entry, data in records(snapshot, root):
        if isinstance(entry, RowsEntry):
            _replay_rows(state, entry, bytes(data))
        else:
            settings = {table.id: table for table in parse_descriptor(entry.fleet_desc, "the log").tables}
            maintainer.run(pb.MaintainRequest.FromString(bytes(data)), settings)


def own_names(snapshot: Checkpoint, root: Local) -> list[str]:
    """Those of its snapshots and logs, whole or not. A directory with a number above the snapshot's is not one."""
    names = filter(_OWN_NAME.fullmatch, root.names())
    return [name for name in names if not name.isdecimal() or int(name) <= snapshot.manifest.sequence]


def remove_files(root: Local, names: Iterable[str]) -> None:
    """Only names of snapshots and logs count, and a link is removed without what it leads to."""
    for name in filter(_OWN_NAME.fullmatch, names):
        path = root / name
        if os.path.islink(path.path):
            path.remove()
        else:
            manifest.discard(path)


def _log_numbers(root: Local) -> list[int]:
    endings = [name.removeprefix("log-") for name in root.names() if name.startswith("log-")]
    return [int(ending) for ending in endings if ending.isdecimal()]


def _replay_rows(state: ShardState, entry: RowsEntry, data: bytes) -> None:
    table = state.tables[entry.table]
    count = entry.keys
    row_words = table.layout.words
    keys = np.frombuffer(data, np.uint64, count)
    floats = np.frombuffer(data, np.float32, offset=keys.nbytes)
    rows = floats[: count * row_words].reshape(count, row_words)
    history = floats[count * row_words :].reshape(count, HISTORY_COLUMNS)
    table.restore(StoredRows(keys, rows, history))
    state.note_write(entry.origin.writer, entry.origin.sender, entry.origin.sequence)

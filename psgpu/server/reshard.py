"""Moving stopped servers' data to another number of shards. The old directories stay as they are."""

import contextlib
from collections.abc import Sequence
from typing import Any

from psgpu.checkpoint import contents, manifest
from psgpu.checkpoint.copies import check_new
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.records import ShardRecord
from psgpu.checkpoint.row_files import Written, write_rows
from psgpu.errors import InputError
from psgpu.server.data_directory import DataDirectory
from psgpu.server.shard_state import ShardState
from psgpu.system.storage import Location, locate

_ROWS = 1 << 15


def reshard(sources: Sequence[str], targets: Sequence[str]) -> int:
    """It holds one old shard in memory at a time. Returns the number of keys."""
    if len({locate(path).real() for path in (*sources, *targets)}) < len(sources) + len(targets):
        raise InputError("a directory is given twice")
    for target in targets:
        check_new(locate(target))
    with contextlib.ExitStack() as stack:
        old = {}
        for path in sources:
            directory = stack.enter_context(contextlib.closing(DataDirectory(path))) if locate(path).kind else None
            snapshot = directory and directory.snapshot()
            if not (directory and snapshot and snapshot.manifest.shard):
                raise InputError(f"{path} is not a server's data directory")
            old[snapshot.manifest.shard.shard] = directory, snapshot
        if sorted(old) != [(i, len(sources)) for i in range(len(sources))]:
            raise InputError(f"these are shards {', '.join(f'{i}/{n}' for i, n in old)}; give every shard once")
        new = [stack.enter_context(contextlib.closing(DataDirectory(path))).root for path in targets]
        stack.callback(manifest.discard, (new[0] / "whole").staging())
        stack.callback(manifest.discard, new[0] / "whole")
        whole, senders = _gather([old[position] for position in sorted(old)], new[0] / "whole")
        descriptor = whole.descriptor()
        for shard, root in enumerate(new):
            rows = {table.id: contents.rows_of(whole, table, (shard, len(new))) for table in descriptor.tables}
            record = ShardRecord(shard=(shard, len(new)), writer="client", senders=tuple(senders))
            fields: dict[str, Any] = {"kind": "snapshot", "sequence": 1, "shard": record}
            contents.write_checkpoint(
                manifest.numbered(root, 1), descriptor, contents.seeds_of(whole), rows, {}, **fields
            )
        return sum(table.keys for table in whole.manifest.tables)


def _gather(
    old: list[tuple[DataDirectory, Checkpoint]], directory: Location
) -> tuple[Checkpoint, list[tuple[str, int]]]:
    staging, descriptor, senders = manifest.begin(directory), old[0][1].descriptor(), dict[str, int]()
    files, seeds = {table.id: list[Written]() for table in descriptor.tables}, None
    for shard, (data, _) in enumerate(old):
        state = ShardState(descriptor, (shard, len(old)))
        data.recover(state)
        own = {number: table.seed for number, table in state.tables.items()}
        if (seeds := seeds or own) != own:
            raise InputError(f"{old[0][0].root} and {data.root} have different seeds, and are not of one service")
        senders |= {name: max(sequence, senders.get(name, 0)) for name, sequence in state.senders.items()}
        for number, table in state.tables.items():
            batches = (table.scan(start, _ROWS) for start in range(0, len(table), _ROWS))
            files[number].append(write_rows(staging / contents.rows_name(number, shard), table.layout, batches))
    listed = [(number, own[number], written, list[Written]()) for number, written in files.items()]
    return contents.finish(directory, descriptor, listed, {}), list(senders.items())

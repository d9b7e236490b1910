"""Moving stopped servers' data to another number of shards. The old directories stay as they are."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from psgpu.checkpoint import contents, manifest
from psgpu.checkpoint.copies import check_new
from psgpu.checkpoint.manifest import Checkpoint, Metadata
from psgpu.checkpoint.records import ShardRecord
from psgpu.checkpoint.row_files import Written, write_row_file
from psgpu.errors import InputError
from psgpu.server.data_directory import DataDirectory
from psgpu.server.shard_state import CLIENT, ShardState
from psgpu.system.storage import Location, locate

_BATCH_ROWS = 1 << 15


class _OldShard(NamedTuple):
    directory: DataDirectory
    snapshot: Checkpoint


def reshard(sources: Sequence[str], targets: Sequence[str]) -> int:
    """Copy the data directories of all old shards into one for each new shard, and return the number of keys.

    The rows pass through a temporary checkpoint, so that only one old shard is in memory at a time.
    """
    paths = [*sources, *targets]
    if len({locate(path).real() for path in paths}) < len(paths):
        raise InputError("a directory is given twice")
    for target in targets:
        check_new(locate(target))
    with contextlib.ExitStack() as stack:
        old_shards = _open_old_shards(sources, stack)
        new_roots = [_lock(path, stack).root for path in targets]
        temporary = new_roots[0] / "whole"
        stack.callback(manifest.discard, temporary.staging())
        stack.callback(manifest.discard, temporary)
        whole, senders = _gather(old_shards, temporary)
        for shard, root in enumerate(new_roots):
            _write_first_snapshot(root, whole, position=(shard, len(new_roots)), senders=senders)
        return sum(table.keys for table in whole.manifest.tables)


def _lock(path: str, stack: contextlib.ExitStack) -> DataDirectory:
    """Open a data directory, which keeps servers out of it until the stack closes."""
    return stack.enter_context(contextlib.closing(DataDirectory(path)))


def _open_old_shards(paths: Sequence[str], stack: contextlib.ExitStack) -> list[_OldShard]:
    """Return them in shard order. Raise unless they are all the shards of one service."""
    by_position = {}
    for path in paths:
        not_a_shard = InputError(f"{path} is not a server's data directory")
        if not locate(path).kind:  # opening it would create it
            raise not_a_shard
        directory = _lock(path, stack)
        snapshot = directory.snapshot()
        if snapshot is None or snapshot.manifest.shard is None:
            raise not_a_shard
        by_position[snapshot.manifest.shard.shard] = _OldShard(directory, snapshot)
    expected = [(shard, len(paths)) for shard in range(len(paths))]
    if sorted(by_position) != expected:
        given = ", ".join(f"{shard}/{shards}" for shard, shards in by_position)
        raise InputError(f"these are shards {given}; give every shard once")
    return [by_position[position] for position in expected]


def _gather(old_shards: list[_OldShard], directory: Location) -> tuple[Checkpoint, dict[str, int]]:
    """Write all rows as one checkpoint. Return it, and the last push that any shard applied from each sender."""
    staging = manifest.begin(directory)
    first = old_shards[0]
    descriptor = first.snapshot.descriptor()
    files: dict[int, list[Written]] = {table.id: [] for table in descriptor.tables}
    seeds: dict[int, int] = {}
    senders: dict[str, int] = {}
    for shard, old in enumerate(old_shards):
        state = ShardState(descriptor, position=(shard, len(old_shards)))
        old.directory.recover(state)
        shard_seeds = {table_id: table.seed for table_id, table in state.tables.items()}
        if old is first:
            seeds = shard_seeds
        elif shard_seeds != seeds:
            raise InputError(
                f"{first.directory.root} and {old.directory.root} have different seeds, and are not of one service"
            )
        for sender, sequence in state.senders.items():
            senders[sender] = max(sequence, senders.get(sender, 0))
        for table_id, table in state.tables.items():
            batches = (table.scan(start, _BATCH_ROWS) for start in range(0, len(table), _BATCH_ROWS))
            files[table_id].append(write_row_file(staging / contents.rows_name(table_id, shard), table.layout, batches))
    tables = [contents.TableFiles(id=table_id, seed=seeds[table_id], rows=rows) for table_id, rows in files.items()]
    return contents.finish(directory, descriptor, tables=tables, extra_files={}, metadata=Metadata()), senders


def _write_first_snapshot(
    root: Location, whole: Checkpoint, position: tuple[int, int], senders: dict[str, int]
) -> None:
    descriptor = whole.descriptor()
    shard = ShardRecord(shard=position, writer=CLIENT, senders=tuple(senders.items()))
    contents.write_checkpoint(
        manifest.numbered(root, 1),
        descriptor,
        seeds=contents.seeds_of(whole),
        rows={table.id: contents.rows_of(whole, table, position) for table in descriptor.tables},
        metadata=Metadata(kind="snapshot", sequence=1, shard=shard),
    )

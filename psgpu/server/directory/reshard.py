"""Moving stopped servers' data to another number of shards. The old directories stay as they are."""

import contextlib
from collections.abc import Sequence

import numpy as np

from psgpu.checkpoint.copies import check_new
from psgpu.config.paddle.descriptor import check_same_layouts
from psgpu.errors import InputError
from psgpu.server.directory.data_directory import DataDirectory
from psgpu.server.shard.shard_state import CLIENT, ShardState
from psgpu.system.storage import Local, locate
from psgpu.table.sharding import group_by, shard_of
from psgpu.table.sparse_table import Table
from psgpu.table.store.packed_rows import Packed
from psgpu.tier import disk_rows
from psgpu.tier.disk_tier import DiskTier
from psgpu.tier.segment_files import Segments


def reshard(sources: Sequence[str], targets: Sequence[str]) -> int:
    """Copy the data directories of all old shards into one for each new shard, and return the number of keys.

    It holds no more in memory than the index of one old shard.
    """
    paths = [*sources, *targets]
    if len({locate(path).real() for path in paths}) < len(paths):
        raise InputError("a directory is given twice")
    for target in targets:
        check_new(locate(target))
    with contextlib.ExitStack() as stack:
        old_shards = _open_old_shards(sources, stack)
        new_shards = [_lock(path, stack) for path in targets]
        for new in new_shards:
            if new.has_tables:  # another process has filled it since the first look
                raise InputError(f"{new.root} exists already; choose another --output")
            stack.callback(new.abandon)
        seeds: dict[int, int] = {}
        senders: dict[str, int] = {}  # the last push that any shard applied from each
        keys = 0
        for old in old_shards:
            state = _read(old, scratch=new_shards[0].root)
            own_seeds = {table_id: table.seed for table_id, table in state.tables.items()}
            if seeds and own_seeds != seeds:
                raise InputError(
                    f"{old_shards[0].root} and {old.root} have different seeds, and are not of one service"
                )
            seeds = own_seeds
            for sender, sequence in state.senders.items():
                senders[sender] = max(sequence, senders.get(sender, 0))
            keys += sum(_copy_rows(table, new_shards) for table in state.tables.values())
            assert state.tier
            state.tier.segments.close()
            state.tier.keep_only([])
            del state  # its index is freed before the next one is built

        for shard, new in enumerate(new_shards):
            empty = ShardState(old_shards[0].descriptor(), position=(shard, len(new_shards)))
            for table_id, table in empty.tables.items():
                table.seed = seeds[table_id]
            empty.writer = CLIENT
            empty.senders.update(senders)
            new.commit(empty)
        return keys


def _lock(path: str, stack: contextlib.ExitStack) -> DataDirectory:
    """Open a data directory, which keeps servers out of it until the stack closes."""
    return stack.enter_context(contextlib.closing(DataDirectory(path, role="psgpu-table reshard")))


def _open_old_shards(paths: Sequence[str], stack: contextlib.ExitStack) -> list[DataDirectory]:
    """Return them in shard order. Raise unless they are all the shards of one service."""
    by_position = {}
    for path in paths:
        not_a_shard = InputError(f"{path} is not a server's data directory")
        if not locate(path).kind:  # opening it would create it
            raise not_a_shard
        directory = _lock(path, stack)
        if not directory.has_tables:
            raise not_a_shard
        by_position[directory.position] = directory
    expected = [(shard, len(paths)) for shard in range(len(paths))]
    if sorted(by_position) != expected:
        given = ", ".join(f"{shard}/{shards}" for shard, shards in by_position)
        raise InputError(f"these are shards {given}; give every shard once")
    directories = [by_position[position] for position in expected]
    for other in directories[1:]:
        check_same_layouts(directories[0].descriptor(), other.descriptor(), str(directories[0].root), str(other.root))
    return directories


def _read(directory: DataDirectory, scratch: Local) -> ShardState:
    """The rows of version 1 pass through files without names under `scratch`."""
    segments = Segments(scratch, fsync=None) if directory.is_old else directory.segments
    state = ShardState(directory.descriptor(), directory.position, tier=DiskTier(segments, cache_bytes=0))
    directory.read_into(state)
    return state


def _copy_rows(table: Table, new_shards: Sequence[DataDirectory]) -> int:
    """Append each row to its new shard's segments, and return their number. No key comes twice, so none is stale."""
    for batch in table.batches():
        packed = Packed.of(table.layout, batch)
        order, sizes = group_by(shard_of(batch.keys, len(new_shards)), len(new_shards))
        for new, places in zip(new_shards, np.split(order, np.cumsum(sizes)[:-1]), strict=True):
            encoded = disk_rows.encode(table.config.id, table.layout, batch.keys[places], packed.chosen(places))
            new.segments.append(encoded.entry, encoded.data)
    return len(table)

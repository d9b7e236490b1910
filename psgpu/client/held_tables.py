"""Saving, loading, shrinking and publishing the tables of running servers, under their lease."""

from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from psgpu.checkpoint import manifest
from psgpu.checkpoint.checked_files import check_space, verify_file
from psgpu.checkpoint.manifest import Checkpoint, Metadata
from psgpu.checkpoint.records import ModelRecord, ProgressRecord
from psgpu.client.connection import Shards
from psgpu.client.row_transfer import scan_deleted, scan_rows, write_rows
from psgpu.client.team import Alone, Team, run_once, run_shared
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import TableConfig
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.system.storage import Location
from psgpu.table.layout import Layout
from psgpu.table.lifecycle import Selection

if TYPE_CHECKING:  # pyarrow is slow to import, so the modules that need it are imported where they are used
    from psgpu.checkpoint.row_files import Written

Operation = pb.MaintainRequest

_BATCHES_IN_FLIGHT = 3  # while a file is loaded
_SMALL_FILES_BYTES = 1 << 16  # allowed for the manifest and the descriptor


class _ShardFiles(NamedTuple):
    """What was written for one shard of one table."""

    table: int
    rows: "Written"
    deleted: "Written | None"  # only a publication has deleted keys


class HeldTables:
    """Every member of the team makes the same calls, with no write of its own in flight.

    They divide the files among them, so all must see the same storage. Arguments that go into a manifest, and the
    `extra_files` (further files' contents, by name), are taken from the first member.
    """

    def __init__(self, shards: Shards, lease: pb.Lease, descriptor: Descriptor, team: Team | None = None) -> None:
        self._shards = shards
        self._lease = lease
        self._descriptor = descriptor
        self._team = team or Alone()

    def shrink(self, dry_run: bool = False) -> dict[int, int]:
        """Decay show and click, and delete the stale keys. Returns their number by table id."""
        operation = Operation.COUNT_STALE if dry_run else Operation.SHRINK
        replies = self._maintain(pb.MaintainRequest(operation=operation))
        return {table.id: sum(reply.deleted[i] for reply in replies) for i, table in enumerate(self._descriptor.tables)}

    def age(self) -> None:
        """Add a day to every key's unseen_days."""
        self._maintain(pb.MaintainRequest(operation=Operation.AGE))

    def load(self, checkpoint: Checkpoint | None) -> bool:
        """Make the tables the checkpoint's, or empty. Returns False if they hold it already."""
        descriptions = self._describe()
        has_rows = any(table.keys for reply in descriptions for table in reply.tables)
        seeds = {table.id: table.seed for table in descriptions[0].tables}
        if checkpoint:
            if all(reply.checkpoint == checkpoint.manifest.id for reply in descriptions):
                return False
            if has_rows:  # a damaged checkpoint must not cost the servers their rows
                files = checkpoint.manifest.files
                run_shared(self._team, [partial(verify_file, checkpoint.directory, file) for file in files])
            stored_seeds = {table.id: table.seed for table in checkpoint.manifest.tables}
            self._clear(seeds | stored_seeds, _expected_keys(checkpoint))
            self._load_rows(checkpoint)
        elif has_rows:
            self._clear(seeds, expected_keys={})
        self._shards.describe()  # every member needs the new seeds
        return True

    def save(
        self,
        root: Location,
        extra_files: Mapping[str, bytes],
        *,
        model: ModelRecord | None = None,
        progress: ProgressRecord | None = None,
    ) -> Checkpoint:
        """Write all rows as the next numbered checkpoint under `root`."""
        number = run_once(self._team, lambda: manifest.next_number(root))
        descriptions = self._describe()
        # A checkpoint lacks the deleted keys, so no delta may follow it while there are any.
        has_deleted = any(table.deleted for reply in descriptions for table in reply.tables)
        parent = "" if has_deleted else _common_publication(descriptions)
        metadata = Metadata(sequence=number, parent=parent, model=model, progress=progress)
        saved = self._write(root, "all", extra_files, metadata)
        self._maintain(pb.MaintainRequest(operation=Operation.SAVED, checkpoint=saved.manifest.id))
        return saved

    def follows(self, root: Location) -> bool:
        """Whether the newest publication there is the last one that these tables gave."""
        newest = run_once(self._team, partial(newest_publication, root))
        return newest is not None and newest.manifest.id == _common_publication(self._describe())

    def publish(
        self,
        root: Location,
        selection: Selection,
        extra_files: Mapping[str, bytes],
        *,
        model: ModelRecord | None = None,
    ) -> Checkpoint:
        """Write the selected rows as the next publication under `root`.

        The "eligible" rows make a base that changes nothing in the tables. One goes before a delta that could not
        follow the newest publication.
        """
        if selection == "delta" and not self.follows(root):
            self.publish(root, "eligible", extra_files, model=model)
        newest = run_once(self._team, partial(newest_publication, root))
        metadata = Metadata(
            kind="delta" if selection == "delta" else "base",
            sequence=newest.manifest.sequence + 1 if newest else 1,
            parent=newest.manifest.id if newest else "",
            model=model,
        )
        published = self._write(root, selection, extra_files, metadata)
        request = pb.MaintainRequest(
            operation=Operation.PUBLISHED, selection=selection.upper(), publication=published.manifest.id
        )
        self._maintain(request)
        return published

    def _clear(self, seeds: Mapping[int, int], expected_keys: Mapping[int, int]) -> None:
        """Both are by table id. `expected_keys` are those that all shards together are about to get."""
        request = pb.MaintainRequest(operation=Operation.CLEAR)
        for table in self._descriptor.tables:
            request.seeds.append(seeds[table.id])
            request.expected_keys.append(expected_keys.get(table.id, 0) // len(self._shards.connections))
        self._maintain(request)

    def _load_rows(self, checkpoint: Checkpoint) -> None:
        """Fill the empty tables, and tell the servers which checkpoint they then equal."""
        configs = {table.id: table for table in self._descriptor.tables}
        tasks = [
            partial(self._load_file, checkpoint, configs[table.id], name)
            for table in checkpoint.manifest.tables
            for name in table.shards
        ]
        run_shared(self._team, tasks)
        request = pb.MaintainRequest(
            operation=Operation.SAVED, checkpoint=checkpoint.manifest.id, publication=checkpoint.manifest.parent
        )
        self._maintain(request)

    def _load_file(self, checkpoint: Checkpoint, table: TableConfig, name: str) -> None:
        from psgpu.checkpoint.row_files import read_row_file

        send = partial(write_rows, self._shards, self._lease, table.id)
        in_flight: deque[Future[None]] = deque()
        with ThreadPoolExecutor(_BATCHES_IN_FLIGHT, "load") as pool:
            for batch in read_row_file(checkpoint.directory, checkpoint.file(name), Layout.of(table)):
                in_flight.append(pool.submit(send, batch.keys, batch.rows, batch.history))
                if len(in_flight) > _BATCHES_IN_FLIGHT:
                    in_flight.popleft().result()
            for future in in_flight:
                future.result()

    def _write(
        self, root: Location, selection: Selection, extra_files: Mapping[str, bytes], metadata: Metadata
    ) -> Checkpoint:
        """Write the directory of the metadata's number. The first member begins and commits it, and all fill it."""
        from psgpu.checkpoint import contents

        directory = manifest.numbered(root, metadata.sequence)

        def begin() -> Location:
            staging = manifest.begin(directory)  # first, as it frees what a killed save has left
            check_space(directory, self._estimate_bytes(selection) + sum(map(len, extra_files.values())))
            return staging

        def commit(written: list[_ShardFiles]) -> Checkpoint:
            self._shards.call_all("RenewLease", self._lease)  # it is still ours, so nobody wrote during the scan
            tables = []
            for table in self._descriptor.tables:
                own = [files for files in written if files.table == table.id]
                rows = [files.rows for files in own]
                deleted = [files.deleted for files in own if files.deleted]
                seed = self._shards.table(table.id).seed
                tables.append(contents.TableFiles(id=table.id, seed=seed, rows=rows, deleted=deleted))
            return contents.finish(
                directory, self._descriptor, tables=tables, extra_files=extra_files, metadata=metadata
            )

        staging = run_once(self._team, begin)
        tasks = [
            partial(self._write_shard, staging, table, shard, selection)
            for table in self._descriptor.tables
            for shard in range(len(self._shards.connections))
        ]
        written = run_shared(self._team, tasks)
        return run_once(self._team, partial(commit, written))

    def _write_shard(self, staging: Location, table: TableConfig, shard: int, selection: Selection) -> _ShardFiles:
        from psgpu.checkpoint import contents, row_files

        serving = selection != "all"
        batches = scan_rows(self._shards, shard, table.id, selection)
        rows = row_files.write_row_file(
            staging / contents.rows_name(table.id, shard), Layout.of(table), batches, serving
        )
        deleted = None
        if serving:
            keys = scan_deleted(self._shards, shard, table.id)
            deleted = row_files.write_key_file(staging / contents.deleted_name(table.id, shard), keys)
        return _ShardFiles(table=table.id, rows=rows, deleted=deleted)

    def _estimate_bytes(self, selection: Selection) -> int:
        """The size of the row files. A delta's rows count as nothing, as their number is not known beforehand."""
        sizes = self._shards.sizes()
        total = _SMALL_FILES_BYTES
        if selection == "delta":
            return total
        for table in self._descriptor.tables:
            layout = Layout.of(table)
            key = wire.KEY_BYTES // wire.WORD_BYTES
            show_and_click = 2 * layout.count_words
            slot_and_embedx_offset = 2
            key_words = key + show_and_click + slot_and_embedx_offset + layout.embed_dim
            embedx_words = layout.embedx_dim
            if selection == "all":  # with the history and the optimizer's state
                state_offsets = 2
                key_words += wire.HISTORY_WORDS + state_offsets + (layout.embedx_state - layout.embed_state)
                embedx_words += layout.end - layout.embedx_state
            size = sizes[table.id]
            total += wire.WORD_BYTES * (size["keys"] * key_words + size["keys_with_embedx"] * embedx_words)
        return total

    def _describe(self) -> list[pb.DescribeReply]:
        """Ask the servers once, so that all members decide on the same answers."""
        return run_once(self._team, self._shards.describe)

    def _maintain(self, request: pb.MaintainRequest) -> list[pb.MaintainReply]:
        """Add the lease to the request, and send it to every server once."""
        request.lease.CopyFrom(self._lease)
        return run_once(self._team, partial(self._shards.call_all, "Maintain", request))


def newest_publication(root: Location) -> Checkpoint | None:
    if not manifest.complete_numbers(root):
        return None
    return manifest.open_checkpoint(root).require("base", "delta")


def _expected_keys(checkpoint: Checkpoint) -> dict[int, int]:
    """The number of keys that the manifest gives for each table, by id, if the table's files could hold that many."""
    expected = {}
    for table in checkpoint.manifest.tables:
        file_bytes = sum(checkpoint.file(name).size for name in table.shards)
        if 0 < wire.KEY_BYTES * table.keys < file_bytes < 2**63:
            expected[table.id] = table.keys
    return expected


def _common_publication(descriptions: Sequence[pb.DescribeReply]) -> str:
    """The id of the publication that all shards gave last, or "" if they differ."""
    publications = {reply.publication for reply in descriptions}
    return publications.pop() if len(publications) == 1 else ""

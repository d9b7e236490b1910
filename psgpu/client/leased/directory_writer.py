"""Writing a checkpoint's or a publication's directory from what running servers send."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Literal

from psgpu.checkpoint import contents, manifest
from psgpu.checkpoint.contents import ShardFiles
from psgpu.checkpoint.files.checked_files import check_space, share_file
from psgpu.checkpoint.manifest import Checkpoint, Metadata
from psgpu.checkpoint.records import ChangeRecord
from psgpu.checkpoint.rows.row_files import Written, write_key_file, write_row_file
from psgpu.checkpoint.rows.stored_rows import changes_of
from psgpu.client.leased.team import Team, run_once, run_shared
from psgpu.client.row_transfer import scan_deleted, scan_frozen, scan_frozen_removed, scan_rows
from psgpu.client.shards import Shards
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import RowPrecision, TableConfig
from psgpu.errors import JobError
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.system.shared_storage import wait_until_seen
from psgpu.system.storage import Location
from psgpu.table.layout import PRECISIONS, Layout, StoredRows
from psgpu.table.lifecycle import Selection
from psgpu.table.quantization import encoded_words
from psgpu.table.row_operation import RowOperation

_SMALL_FILES_BYTES = 1 << 16  # allowed for the manifest and the descriptor

WriteShard = Callable[[TableConfig, int], ShardFiles]  # writes one shard's files of one table


class DirectoryWriter:
    """One member of a team calls `begin`. Then all call `finish`, with one of the other methods."""

    def __init__(
        self, shards: Shards, lease: pb.Lease, descriptor: Descriptor, directory: Location, precision: RowPrecision
    ) -> None:
        self._shards = shards
        self._lease = lease
        self._descriptor = descriptor
        self._directory = directory
        self._staging = directory.staging()
        self._precision = precision

    def begin(self, content: Selection | Literal["changes"], extra_files: Mapping[str, bytes]) -> None:
        """Make the staging directory. Raises if its files are known not to fit."""
        self._check_lease()
        manifest.begin(self._directory)  # first, as it frees what a killed save has left
        other_bytes = _SMALL_FILES_BYTES + sum(map(len, extra_files.values()))
        check_space(self._directory, self._estimate_bytes(content) + other_bytes)

    def finish(
        self, team: Team, write_shard: WriteShard, extra_files: Mapping[str, bytes], metadata: Metadata
    ) -> Checkpoint:
        """All members fill the directory, and the first commits it with its `extra_files` and `metadata`."""
        _wait_until_all_see(team, self._staging)
        shards = len(self._shards.connections)

        def write(table: TableConfig, shard: int) -> ShardFiles:
            self._check_lease()
            return write_shard(table, shard)

        tasks = [partial(write, table, shard) for table in self._descriptor.tables for shard in range(shards)]
        written = run_shared(team, tasks)

        def commit() -> Checkpoint:
            self._check_lease()  # it is still ours, so nobody else wrote during the scan
            tables = [
                contents.TableFiles(
                    id=table.id, seed=self._shards.table(table.id).seed, shards=written[i * shards : (i + 1) * shards]
                )
                for i, table in enumerate(self._descriptor.tables)
            ]
            return contents.finish(
                self._directory, self._descriptor, tables=tables, extra_files=extra_files, metadata=metadata
            )

        committed = run_once(team, commit)
        _wait_until_all_see(team, self._directory / manifest.MANIFEST)  # any member may load it, or build on it
        return committed

    def selected_rows(self, selection: Selection, table: TableConfig, shard: int) -> ShardFiles:
        """Write the rows as they are, so nothing may change them meanwhile. All but "all" make a publication."""
        serving = selection != "all"
        batches = scan_rows(self._shards, shard, table.id, selection)
        rows = self._write_rows(contents.rows_name(table.id, shard), table, batches, serving)
        if not serving:
            return ShardFiles(keys=rows.keys, rows=rows.file)
        keys = scan_deleted(self._shards, shard, table.id)
        deleted = write_key_file(self._staging / contents.deleted_name(table.id, shard), keys)
        return ShardFiles(keys=rows.keys, rows=rows.file, deleted=deleted.file)

    def frozen_rows(self, table: TableConfig, shard: int) -> ShardFiles:
        batches = scan_frozen(self._shards, self._lease, shard, table.id)
        rows = self._write_rows(contents.rows_name(table.id, shard), table, batches)
        return ShardFiles(keys=rows.keys, rows=rows.file)

    def frozen_changes(
        self, base: Checkpoint, frozen: Sequence[pb.FreezeReply], table: TableConfig, shard: int
    ) -> ShardFiles:
        """Take over the files of the base, and add the changes since. `frozen` has each shard's reply."""
        base_table = next(record for record in base.manifest.tables if record.id == table.id)
        earlier = changes_of(base_table, shard)
        rows_name, removed_name = contents.change_names(table.id, shard, number=len(earlier) + 1)
        batches = scan_frozen(self._shards, self._lease, shard, table.id)
        rows = self._write_rows(rows_name, table, batches)
        keys = scan_frozen_removed(self._shards, self._lease, shard, table.id)
        removed = write_key_file(self._staging / removed_name, keys)
        frozen_table = frozen[shard].tables[self._descriptor.tables.index(table)]
        change = ChangeRecord(
            operations=tuple(map(_to_operation, frozen_table.operations)),
            removed=removed_name,
            rows=rows_name,
            keys=rows.keys + removed.keys,
        )

        first_file = base.file(base_table.shards[shard])
        earlier_files = [base.file(name) for old in earlier for name in (old.rows, old.removed)]
        for file in (first_file, *earlier_files):
            share_file(base.directory, file, self._staging)
        return ShardFiles(
            keys=frozen_table.keys,
            rows=first_file,
            changes=(*earlier, change),
            change_files=(*earlier_files, rows.file, removed.file),
        )

    def _check_lease(self) -> None:
        """A run that has been replaced must keep out of the staging directory, which its successor uses too."""
        self._shards.call_all("RenewLease", self._lease)

    def _write_rows(
        self, name: str, table: TableConfig, batches: Iterable[StoredRows], serving: bool = False
    ) -> Written:
        """The file of a table that does not fit into memory would only push everything else out of the page cache."""
        fits_memory = not self._shards.table(table.id).reads_disk
        return write_row_file(
            self._staging / name, Layout.of(table), batches, serving, keep_cached=fits_memory, precision=self._precision
        )

    def _estimate_bytes(self, content: Selection | Literal["changes"]) -> int:
        """The size of the row files. A delta's rows count as nothing, as their number is not known beforehand."""
        if content == "delta":
            return 0
        layouts = {table.id: Layout.of(table) for table in self._descriptor.tables}
        total = 0
        for info in (info for reply in self._shards.describe() for info in reply.tables if info.id in layouts):
            layout = layouts[info.id]
            key = wire.KEY_BYTES // wire.WORD_BYTES
            show_and_click = 2 * layout.count_words
            slot_and_embedx_offset = 2
            key_words = key + show_and_click + slot_and_embedx_offset + layout.embed_dim
            embedx_words = encoded_words(PRECISIONS.index(self._precision), layout.embedx_dim)
            if content in ("all", "changes"):  # with the history and the optimizer's state
                state_offsets = 2
                key_words += wire.HISTORY_WORDS + state_offsets + (layout.embedx_state - layout.embed_state)
                embedx_words += layout.end - layout.embedx_state
            size = wire.WORD_BYTES * (info.keys * key_words + info.keys_with_embedx * embedx_words)
            total += size * info.changed // max(1, info.keys) if content == "changes" else size
        return total


def _wait_until_all_see(team: Team, path: Location) -> None:
    """The first member has made it."""

    def wait() -> None:
        if not wait_until_seen(path):
            raise JobError(f"{path}: worker 0 has made it, and this machine does not see it. All must share it.")

    if team.size > 1:
        run_shared(team, [wait] * team.size)


def _to_operation(message: pb.RowOperation) -> RowOperation:
    return RowOperation(**{field.name: getattr(message, field.name) for field in dataclasses.fields(RowOperation)})

"""Saving, loading, shrinking and publishing the tables of running servers, under their lease."""

import contextlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from psgpu.checkpoint import manifest
from psgpu.checkpoint.files.checked_files import verify_file
from psgpu.checkpoint.manifest import Checkpoint, Metadata
from psgpu.checkpoint.records import ModelRecord, ProgressRecord, TableRecord
from psgpu.client.leased.key_limit import evict_down_to
from psgpu.client.leased.save_base import choose_base
from psgpu.client.leased.team import Alone, Team, run_once, run_shared
from psgpu.client.row_transfer import scan_rows, write_rows
from psgpu.client.shards import Shards
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import RowPrecision, TableConfig
from psgpu.errors import InputError, ServiceError
from psgpu.protos import service_pb2 as pb
from psgpu.rpc.wire import ServerRestarted
from psgpu.system.storage import Location
from psgpu.table.layout import PRECISIONS, Layout
from psgpu.table.lifecycle import Selection

if TYPE_CHECKING:  # pyarrow is slow to import, so the modules that need it are imported where they are used
    from psgpu.client.leased.directory_writer import DirectoryWriter, WriteShard

Operation = pb.MaintainRequest
Result = TypeVar("Result")

_BATCHES_IN_FLIGHT = 3  # while a file is loaded
_MOST_ATTEMPTS = 10  # at a save or a publication, which may be the very thing that kills a server


class SaveOvertaken(ServiceError):
    """A server restarted during a save, and rows had been written since that began. Nothing else is amiss."""


class _BegunSave(NamedTuple):
    metadata: Metadata
    instances: list[str]  # of the servers, for the frozen rows end with those
    base: Checkpoint | None  # whose files it takes over
    frozen: list[pb.FreezeReply]  # none from the first release's servers, which cannot freeze


class HeldTables:
    """Every member of the team makes the same calls, with no write of its own in flight.

    They divide the files among them, so all must see the same storage. Arguments that go into a manifest, and the
    `extra_files` (further files' contents, by name), are taken from the first member. If a server restarts, a save or
    a publication begins again.
    """

    def __init__(self, shards: Shards, lease: pb.Lease, descriptor: Descriptor, team: Team | None = None) -> None:
        self._shards = shards
        self._lease = lease
        self._descriptor = descriptor
        self._team = team or Alone()
        self._last: Checkpoint | None = None  # that the tables were loaded from or saved as

    def shrink(self, dry_run: bool = False) -> dict[int, int]:
        """Decay show and click, and delete the stale keys. Returns their number by table id."""
        operation = Operation.COUNT_STALE if dry_run else Operation.SHRINK
        replies = self._maintain(pb.MaintainRequest(operation=operation))
        return {table.id: sum(reply.deleted[i] for reply in replies) for i, table in enumerate(self._descriptor.tables)}

    def age(self) -> None:
        """Add a day to every key's unseen_days."""
        self._maintain(pb.MaintainRequest(operation=Operation.AGE))

    def key_counts(self) -> dict[int, int]:
        """By table id."""
        return {table_id: size["keys"] for table_id, size in run_once(self._team, self._shards.sizes).items()}

    def evict(self, table: int, most_keys: int) -> int:
        """Delete the keys with the lowest scores until the table has no more than that. Returns their number."""
        return run_once(self._team, partial(evict_down_to, self._shards, self._lease, table, most_keys))

    def note_not_admitted(self, counts: Mapping[int, int]) -> None:
        """Tell the first server, for its metrics, how many new keys of each table were turned away."""
        if self._team.rank == 0 and self._shards.descriptions[0].revision:
            for table, keys in counts.items():
                request = pb.MaintainRequest(
                    lease=self._lease, operation=Operation.NOT_ADMITTED, table=table, keys=keys
                )
                self._shards.connections[0].call("Maintain", request)

    def load(self, checkpoint: Checkpoint | None) -> bool:
        """Make the tables the checkpoint's, or empty. Returns False if they hold it already."""
        self._last = checkpoint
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
            self._clear(seeds | stored_seeds, checkpoint.expected_keys(len(descriptions)))
            self._load_rows(checkpoint)
        elif has_rows:
            self._clear(seeds, expected_keys={})
        self._shards.describe()  # every member needs the new seeds
        return True

    def begin_save(
        self,
        root: Location,
        extra_files: Mapping[str, bytes],
        *,
        model: ModelRecord | None = None,
        progress: ProgressRecord | None = None,
    ) -> Callable[[Team], Checkpoint]:
        """Make the tables, as they are now, the next numbered checkpoint under `root`.

        All members must call the returned function, which writes it, before the next save or load. They may do so on
        another thread, with a team for that, and write rows meanwhile. Only then can it raise SaveOvertaken.
        """
        metadata = Metadata(model=model, progress=progress)

        def begin(shards: Shards) -> _BegunSave:
            return run_once(self._team, partial(self._freeze, shards, root, extra_files, metadata))

        begun = self._despite_restarts(self._team, begin)

        def save_again(team: Team, shards: Shards) -> Checkpoint:
            _check_unwritten(begun, run_once(team, shards.describe))
            again = run_once(team, partial(self._freeze, shards, root, extra_files, metadata))
            _check_unwritten(begun, again.frozen)
            return self._finish_save(root, again, extra_files, team)

        def finish(team: Team) -> Checkpoint:
            try:
                return self._finish_save(root, begun, extra_files, team)
            except ServerRestarted:
                return self._despite_restarts(team, partial(save_again, team))

        if begun.frozen:
            return finish
        saved = finish(self._team)
        return lambda _: saved

    def follows(self, root: Location, precision: RowPrecision | None = None) -> bool:
        """Whether the newest publication there is the last one that these tables gave, and has any given precision."""
        newest = run_once(self._team, partial(newest_publication, root))
        if newest is None or precision not in (None, newest.manifest.precision):
            return False
        return newest.manifest.id == _common_publication(self._describe())

    def has_eligible_keys(self) -> bool:
        """Whether any key passes the thresholds for a base."""

        def search(shards: Shards) -> bool:
            return any(
                len(batch.keys)
                for table in self._descriptor.tables
                for shard in range(len(shards.connections))
                for batch in scan_rows(shards, shard, table.id, "eligible")
            )

        return self._despite_restarts(self._team, lambda shards: run_once(self._team, partial(search, shards)))

    def publish(
        self,
        root: Location,
        selection: Selection,
        extra_files: Mapping[str, bytes],
        *,
        model: ModelRecord | None = None,
        precision: RowPrecision = "fp32",
        report: Callable[[Checkpoint], None] = lambda published: None,
    ) -> Checkpoint:
        """Write the selected rows as the next publication under `root`, with their embedx in that precision.

        The "eligible" rows make a base that changes nothing in the tables. One goes before a delta that could not
        follow the newest publication, or that has another precision. `report` gets each that is written.
        """
        if precision not in PRECISIONS:
            raise InputError(f"precision is {precision!r}; choose from {', '.join(PRECISIONS)}")

        def attempt(shards: Shards) -> Checkpoint:
            if selection == "delta" and not self.follows(root, precision):
                report(self._publish_once(shards, root, "eligible", extra_files, model, precision))
            published = self._publish_once(shards, root, selection, extra_files, model, precision)
            report(published)
            return published

        return self._despite_restarts(self._team, attempt)

    def _despite_restarts(self, team: Team, attempt: Callable[[Shards], Result]) -> Result:
        """Repeat the attempt until no server restarts during it. It gets shards that raise if one does."""
        for _ in range(_MOST_ATTEMPTS):
            # Every member asks, as only it knows which of its writes a restarted server must have.
            instances_by_member = run_shared(team, [self._instances] * team.size)
            instances = instances_by_member[0]
            if any(other != instances for other in instances_by_member):
                continue
            with contextlib.suppress(ServerRestarted):
                return attempt(self._shards.pinned_to(instances))
        addresses = ", ".join(connection.address for connection in self._shards.connections)
        raise ServiceError(f"the servers ({addresses}) have restarted in {_MOST_ATTEMPTS} attempts to read all rows")

    def _instances(self) -> list[str]:
        return [reply.instance for reply in self._shards.describe()]

    def _publish_once(
        self,
        shards: Shards,
        root: Location,
        selection: Selection,
        extra_files: Mapping[str, bytes],
        model: ModelRecord | None,
        precision: RowPrecision,
    ) -> Checkpoint:
        newest = run_once(self._team, partial(newest_publication, root))
        metadata = Metadata(
            kind="delta" if selection == "delta" else "base",
            sequence=newest.manifest.sequence + 1 if newest else 1,
            parent=newest.manifest.id if newest else "",
            precision=precision,
            model=model,
        )
        writer = self._writer(shards, root, metadata)
        run_once(self._team, partial(writer.begin, selection, extra_files))
        published = writer.finish(self._team, partial(writer.selected_rows, selection), extra_files, metadata)
        request = pb.MaintainRequest(
            operation=Operation.PUBLISHED, selection=selection.upper(), publication=published.manifest.id
        )
        self._maintain(request)
        return published

    def _clear(self, seeds: Mapping[int, int], expected_keys: Mapping[int, int]) -> None:
        """Both are by table id. `expected_keys` are those that each shard should make room for."""
        request = pb.MaintainRequest(operation=Operation.CLEAR)
        for table in self._descriptor.tables:
            request.seeds.append(seeds[table.id])
            request.expected_keys.append(expected_keys.get(table.id, 0))
        self._maintain(request)

    def _load_rows(self, checkpoint: Checkpoint) -> None:
        """Fill the empty tables, and tell the servers which checkpoint they then equal."""
        configs = {table.id: table for table in self._descriptor.tables}
        tasks = [
            partial(self._load_shard, checkpoint, table, configs[table.id], shard)
            for table in checkpoint.manifest.tables
            for shard in range(len(table.shards))
        ]
        run_shared(self._team, tasks)
        request = pb.MaintainRequest(
            operation=Operation.SAVED, checkpoint=checkpoint.manifest.id, publication=checkpoint.manifest.parent
        )
        self._maintain(request)

    def _load_shard(self, checkpoint: Checkpoint, record: TableRecord, table: TableConfig, shard: int) -> None:
        from psgpu.checkpoint.rows.stored_rows import read_written_shard

        send = partial(write_rows, self._shards, self._lease, table.id)
        in_flight: deque[Future[None]] = deque()
        with ThreadPoolExecutor(_BATCHES_IN_FLIGHT, "load") as pool:
            for batch in read_written_shard(checkpoint, record, Layout.of(table), shard):
                in_flight.append(pool.submit(send, batch.keys, batch.rows, batch.history))
                if len(in_flight) > _BATCHES_IN_FLIGHT:
                    in_flight.popleft().result()
            for future in in_flight:
                future.result()

    def _writer(self, shards: Shards, root: Location, metadata: Metadata) -> "DirectoryWriter":
        from psgpu.client.leased.directory_writer import DirectoryWriter

        directory = manifest.numbered(root, metadata.sequence)
        return DirectoryWriter(shards, self._lease, self._descriptor, directory, metadata.precision)

    def _freeze(
        self, shards: Shards, root: Location, extra_files: Mapping[str, bytes], metadata: Metadata
    ) -> _BegunSave:
        """For the first member."""
        descriptions = shards.describe()
        # A checkpoint lacks the deleted keys, so no delta may follow it while there are any.
        has_deleted = any(table.deleted for reply in descriptions for table in reply.tables)
        parent = "" if has_deleted else _common_publication(descriptions)
        metadata = replace(metadata, sequence=manifest.next_number(root), parent=parent)
        base = choose_base(root, self._last, self._descriptor, descriptions)
        self._writer(shards, root, metadata).begin("changes" if base else "all", extra_files)
        frozen = []
        if all(reply.revision for reply in descriptions):
            request = pb.FreezeRequest(lease=self._lease, changes_since=base.manifest.id if base else "")
            frozen = shards.call_all("Freeze", request)
        instances = [reply.instance for reply in descriptions]
        return _BegunSave(metadata=metadata, instances=instances, base=base, frozen=frozen)

    def _finish_save(
        self, root: Location, begun: _BegunSave, extra_files: Mapping[str, bytes], team: Team
    ) -> Checkpoint:
        writer = self._writer(self._shards.pinned_to(begun.instances), root, begun.metadata)
        write_shard: WriteShard
        if begun.base:
            write_shard = partial(writer.frozen_changes, begun.base, begun.frozen)
        elif begun.frozen:
            write_shard = writer.frozen_rows
        else:
            write_shard = partial(writer.selected_rows, "all")
        saved = writer.finish(team, write_shard, extra_files, begun.metadata)
        request = pb.MaintainRequest(
            lease=self._lease, operation=Operation.SAVED, checkpoint=saved.manifest.id, frozen=bool(begun.frozen)
        )
        run_once(team, partial(self._shards.call_all, "Maintain", request))
        self._last = saved
        return saved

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


def _check_unwritten(begun: _BegunSave, replies: Sequence[pb.DescribeReply | pb.FreezeReply]) -> None:
    if [reply.writes for reply in replies] != [reply.writes for reply in begun.frozen]:
        raise SaveOvertaken(f"checkpoint {begun.metadata.sequence} was given up, as a server restarted during it")


def _common_publication(descriptions: Sequence[pb.DescribeReply]) -> str:
    """The id of the publication that all shards gave last, or "" if they differ."""
    publications = {reply.publication for reply in descriptions}
    return publications.pop() if len(publications) == 1 else ""

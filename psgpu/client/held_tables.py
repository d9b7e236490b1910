"""Saving, loading, shrinking and publishing the tables of running servers, under their lease."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, Protocol, TypeVar

from psgpu.checkpoint import manifest
from psgpu.checkpoint.checked_files import check_space, verify_file
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.client.connection import Shards
from psgpu.client.row_transfer import scan_deleted, scan_rows, write_rows
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.config.table_config import TableConfig
from psgpu.protos import service_pb2 as pb
from psgpu.system.storage import Location
from psgpu.table.layout import Layout
from psgpu.table.lifecycle import Selection

Operation = pb.MaintainRequest
Result = TypeVar("Result")


class Team(Protocol):
    rank: int
    size: int

    def gather_objects(self, own: Any) -> list[Any]: ...


class Alone:
    rank, size = 0, 1

    def gather_objects(self, own: Any) -> list[Any]:
        return [own]


class HeldTables:
    """The members of a team make the same calls, with no write of their own in flight, and share the files."""

    def __init__(self, shards: Shards, lease: pb.Lease, descriptor: Descriptor, team: Team | None = None) -> None:
        self._shards, self._lease, self._descriptor, self._team = shards, lease, descriptor, team or Alone()

    def shrink(self, dry_run: bool = False) -> dict[int, int]:
        """The number of keys deleted from each table."""
        replies = self._maintain(Operation.COUNT_STALE if dry_run else Operation.SHRINK)
        return {table.id: sum(reply.deleted[i] for reply in replies) for i, table in enumerate(self._descriptor.tables)}

    def age(self) -> None:
        self._maintain(Operation.AGE)

    def load(self, checkpoint: Checkpoint | None) -> bool:
        """Make the tables the checkpoint's, or empty. Returns False if they hold it already."""
        described, stored = self._once(self._shards.describe), checkpoint.manifest.tables if checkpoint else ()
        if checkpoint and all(reply.checkpoint == checkpoint.manifest.id for reply in described):
            return False
        filled = any(table.keys for reply in described for table in reply.tables)
        if checkpoint and filled:  # before they lose their rows
            self._share([partial(verify_file, checkpoint.directory, file) for file in checkpoint.manifest.files])
        if checkpoint or filled:
            seeds = {table.id: table.seed for table in described[0].tables} | {table.id: table.seed for table in stored}
            self._maintain(Operation.CLEAR, seeds=[seeds[table.id] for table in self._descriptor.tables])
        if checkpoint:
            configs = {table.id: table for table in self._descriptor.tables}
            self._share(
                [partial(self._load, checkpoint, configs[table.id], name) for table in stored for name in table.shards]
            )
            self._maintain(Operation.SAVED, checkpoint=checkpoint.manifest.id, publication=checkpoint.manifest.parent)
        self._shards.describe()
        return True

    def save(self, root: Location, others: Mapping[str, bytes], **fields: Any) -> Checkpoint:
        """As the next numbered checkpoint under `root`. `others` and `fields` count on the first member."""
        number = self._once(lambda: max(manifest.complete_numbers(root), default=0) + 1)
        described = self._once(self._shards.describe)
        deleted = any(table.deleted for reply in described for table in reply.tables)
        parent = "" if deleted else _publication(described)
        saved = self._write(root, number, "all", others, parent=parent, **fields)
        self._maintain(Operation.SAVED, checkpoint=saved.manifest.id)
        return saved

    def follows(self, root: Location) -> bool:
        """Whether the newest publication there is the last one that these tables gave."""
        newest = self._once(lambda: newest_publication(root))
        return newest is not None and newest.manifest.id == _publication(self._once(self._shards.describe))

    def publish(self, root: Location, selection: Selection, others: Mapping[str, bytes], **fields: Any) -> Checkpoint:
        """The "eligible" rows make a base that changes nothing in the tables. A delta is preceded by one if need be."""
        if selection == "delta" and not self.follows(root):
            self.publish(root, "eligible", others, **fields)
        newest = self._once(lambda: newest_publication(root))
        number, parent = (newest.manifest.sequence + 1, newest.manifest.id) if newest else (1, "")
        kind = "delta" if selection == "delta" else "base"
        published = self._write(root, number, selection, others, kind=kind, parent=parent, **fields)
        self._maintain(Operation.PUBLISHED, selection=selection.upper(), publication=published.manifest.id)
        return published

    def _load(self, checkpoint: Checkpoint, table: TableConfig, name: str) -> None:
        from psgpu.checkpoint.row_files import read_rows  # pyarrow is slow to import

        flying: deque[Future[None]] = deque()
        with ThreadPoolExecutor(3, "load") as pool:
            for batch in read_rows(checkpoint.directory, checkpoint.file(name), Layout.of(table)):
                flying.append(pool.submit(write_rows, self._shards, self._lease, table.id, *batch))
                if len(flying) > 3:
                    flying.popleft().result()
            for future in flying:
                future.result()

    def _write(
        self, root: Location, number: int, selection: Selection, others: Mapping[str, bytes], **fields: Any
    ) -> Checkpoint:
        from psgpu.checkpoint import contents, row_files

        directory, tables = manifest.numbered(root, number), self._descriptor.tables
        shards = range(len(self._shards.connections))

        def begin() -> Location:
            staging = manifest.begin(directory)  # first, as it frees what a killed save has left
            check_space(directory, self._estimate(selection) + sum(map(len, others.values())))
            return staging

        def write(table: TableConfig, shard: int) -> list[row_files.Written]:
            batches, serving = scan_rows(self._shards, shard, table.id, selection), selection != "all"
            written = [
                row_files.write_rows(staging / contents.rows_name(table.id, shard), Layout.of(table), batches, serving)
            ]
            if serving:
                path = staging / f"table-{table.id}-shard-{shard}-deleted.arrow"
                written.append(row_files.write_keys(path, scan_deleted(self._shards, shard, table.id)))
            return written

        def finish() -> Checkpoint:
            self._shards.call_all("RenewLease", self._lease)  # it is still ours, so nobody wrote during the scan
            listed = []
            for i, table in enumerate(tables):
                own = files[i * len(shards) : (i + 1) * len(shards)]
                deleted = [file for part in own for file in part[1:]]
                listed.append((table.id, self._shards.table(table.id).seed, [part[0] for part in own], deleted))
            return contents.finish(directory, self._descriptor, listed, others, sequence=number, **fields)

        staging = self._once(begin)
        files = self._share([partial(write, table, shard) for table in tables for shard in shards])
        return self._once(finish)

    def _estimate(self, selection: Selection) -> int:
        """Bytes of the row files. How many rows a delta takes is not known beforehand."""
        total, sizes = 1 << 16, self._shards.sizes()
        for table in self._descriptor.tables if selection != "delta" else ():
            layout, state = Layout.of(table), selection == "all"
            head = layout.weights + layout.embed_dim + 2 + state * (4 + layout.embedx_state - layout.embed_state)
            tail = layout.embedx_dim + state * (layout.end - layout.embedx_state)
            total += 4 * (sizes[table.id]["keys"] * head + sizes[table.id]["keys_with_embedx"] * tail)
        return total

    def _maintain(self, operation: Any, **fields: Any) -> list[pb.MaintainReply]:
        request = pb.MaintainRequest(lease=self._lease, operation=operation, **fields)
        return self._once(lambda: self._shards.call_all("Maintain", request))

    def _once(self, job: Callable[[], Result]) -> Result:
        return self._share([job])[0]

    def _share(self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        """Run each job on one member, once all have arrived. They stay in touch, so a long job is no silence."""
        team, pool = self._team, ThreadPoolExecutor(4, "tables")
        team.gather_objects(None)
        own = {i: pool.submit(jobs[i]) for i in range(team.rank, len(jobs), team.size)}
        try:
            while True:
                done, pending = wait(own.values(), 0.5, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                parts = team.gather_objects(None if pending else {i: future.result() for i, future in own.items()})
                if None not in parts:
                    return [parts[i % team.size][i] for i in range(len(jobs))]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def newest_publication(root: Location) -> Checkpoint | None:
    return manifest.open_checkpoint(root).require("base", "delta") if manifest.complete_numbers(root) else None


def _publication(described: Sequence[pb.DescribeReply]) -> str:
    return described[0].publication if len({reply.publication for reply in described}) == 1 else ""

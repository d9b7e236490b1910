"""Sending trained rows back to the servers, on a thread of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from torch import Tensor

from psgpu.client.connection import Shards
from psgpu.client.row_transfer import write_rows
from psgpu.config.table_config import TableConfig
from psgpu.embedding.bags import Integers
from psgpu.errors import JobError
from psgpu.protos.service_pb2 import Lease
from psgpu.system.timers import StageTimers
from psgpu.table.layout import Layout
from psgpu.table.store.packed_rows import all_finite
from psgpu.worker.feed.pending_scores import PendingScores

Fetch = Callable[[], Sequence[Tensor]]  # gives tensors on the host, once they have arrived there


class Outgoing(NamedTuple):
    """Some rows of one table."""

    rows: Integers  # their places in the cache
    fetch: Fetch  # their keys and their contents


class WriteBack:
    """It does its tasks in their order, and none after one has failed. At most one write is in flight."""

    def __init__(
        self, tables: Sequence[TableConfig], shards: Shards, lease: Lease, timers: StageTimers, *, every_pass: bool
    ) -> None:
        """Unless the rows are written after `every_pass`, `count_pass` must be called after each."""
        self.every_pass = every_pass
        self._tables = tables
        self._shards = shards
        self._lease = lease
        self._timers = timers
        self._scores = [] if every_pass else [PendingScores(table, shards) for table in tables]
        self._thread = ThreadPoolExecutor(1, "write-back")
        self._last_task: Future[None] = Future()
        self._last_task.set_result(None)
        self.last_write = self._last_task  # done when the servers have all rows given so far

    def write(self, tables: Sequence[Outgoing]) -> None:
        with self._timers.time("wait"):
            self.last_write.result()
        self.last_write = self._submit(lambda: self._write(tables))

    def count_pass(self, table: int, rows: Integers, newly_changed: Integers, fetch: Fetch) -> None:
        """`fetch` gives the words of show and click of the pass's `rows`, and the keys of the `newly_changed` ones."""

        def task() -> None:
            words, new_keys = (tensor.numpy() for tensor in fetch())
            self._scores[table].start(newly_changed, new_keys.view(np.uint64))
            self._scores[table].add_pass(rows, Layout.of(self._tables[table]).counts(words))

        self._submit(task)

    def renumber(self, table: int, kept: Integers) -> None:
        """Follow a cache that has begun anew, with these rows at its start."""
        if not self.every_pass:
            self._submit(lambda: self._scores[table].renumber(kept))

    def wait(self) -> None:
        """Wait until the servers have all rows given so far, or raise why they do not."""
        with self._timers.time("wait"):
            self._last_task.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _submit(self, task: Callable[[], None]) -> Future[None]:
        before = self._last_task

        def run() -> None:
            before.result()
            with self._timers.time("write-back"):
                task()

        self._last_task = self._thread.submit(run)
        return self._last_task

    def _write(self, tables: Sequence[Outgoing]) -> None:
        fetched = [[tensor.numpy() for tensor in outgoing.fetch()] for outgoing in tables]
        for table, (_, contents) in zip(self._tables, fetched, strict=True):  # all of them, before any is stored
            if not all_finite(Layout.of(table), contents):
                raise JobError(
                    f"a row of table {table.id} overflowed to NaN or Inf, and was not stored. Lower the rates."
                )
        for i, (keys, contents) in enumerate(fetched):
            scores = None if self.every_pass else self._scores[i].of(tables[i].rows)
            table_id = self._tables[i].id
            write_rows(self._shards, self._lease, table_id, keys.view(np.uint64), contents, delta_scores=scores)
            self._timers.count("rows_written", len(keys))

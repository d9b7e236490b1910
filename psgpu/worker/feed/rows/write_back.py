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
from psgpu.table.layout import Keys, Layout, Rows
from psgpu.table.store.packed_rows import all_finite
from psgpu.worker.feed.rows.pending_scores import PendingScores

Fetch = Callable[[], Sequence[Tensor]]  # gives tensors on the host, once they have arrived there


class Outgoing(NamedTuple):
    """Some rows of one table."""

    fetch: Fetch  # their keys and their contents
    scored: Integers  # the places in the cache of the first ones, which `count_pass` has had


class WriteBack:
    """It does its tasks in their order, and none after one has failed. At most one write is in flight."""

    def __init__(self, tables: Sequence[TableConfig], shards: Shards, lease: Lease, timers: StageTimers) -> None:
        self._tables = tables
        self._layouts = [Layout.of(table) for table in tables]
        self._shards = shards
        self._lease = lease
        self._timers = timers
        self._scores = [PendingScores(table, shards) for table in tables]
        self._thread = ThreadPoolExecutor(1, "write-back")
        self._last_task: Future[None] = Future()
        self._last_task.set_result(None)
        self.last_write = self._last_task  # done when the servers have all rows given so far

    def write(self, tables: Sequence[Outgoing]) -> None:
        with self._timers.time("wait"):
            self.last_write.result()
        self.last_write = self._submit(lambda: self._write(tables))

    def count_pass(self, table: int, rows: Integers, first_time: Integers, fetch: Fetch) -> None:
        """Stand in for the write of rows that are about to be trained again. `first_time` are some of them.

        `fetch` gives the words of show and click of all the rows, and the keys of those.
        """

        def task() -> None:
            words, keys = (tensor.numpy() for tensor in fetch())
            self._scores[table].start(first_time, keys.view(np.uint64))
            self._scores[table].add_pass(rows, self._layouts[table].counts(words))

        self._submit(task)

    def renumber(self, table: int, old_rows: Integers, new_rows: Integers) -> None:
        """Follow rows that `count_pass` has had to their new places."""
        self._submit(lambda: self._scores[table].renumber(old_rows, new_rows))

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
        for table, layout, (_, contents) in zip(self._tables, self._layouts, fetched, strict=True):
            if not all_finite(layout, contents):  # all tables are checked before any is stored
                raise JobError(
                    f"a row of table {table.id} overflowed to NaN or Inf, and was not stored. Lower the rates."
                )
        for i, (keys, contents) in enumerate(fetched):
            self._write_table(i, keys.view(np.uint64), contents, tables[i].scored)

    def _write_table(self, table: int, keys: Keys, contents: Rows, scored: Integers) -> None:
        table_id = self._tables[table].id
        count = len(scored)
        if count:
            scores = self._scores[table]
            scores.add_pass(scored, self._layouts[table].counts(contents[:count]))
            sums = scores.of(scored)
            write_rows(self._shards, self._lease, table_id, keys[:count], contents[:count], delta_scores=sums)
        write_rows(self._shards, self._lease, table_id, keys[count:], contents[count:])
        self._timers.count("rows_written", len(keys))

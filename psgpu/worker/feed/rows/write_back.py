"""Sending trained rows back to the servers, on a thread of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from psgpu.client.row_transfer import write_rows
from psgpu.client.shards import Shards
from psgpu.config.table_config import TableConfig
from psgpu.distributed.device import Fetch
from psgpu.embedding.bags import Integers
from psgpu.errors import JobError
from psgpu.native.threads import Pool
from psgpu.protos.service_pb2 import Lease
from psgpu.system.timers import StageTimers
from psgpu.table.layout import Keys, Layout, Rows
from psgpu.table.store.packed_rows import all_finite
from psgpu.worker.feed.rows.pending_scores import PendingScores

_LEAST_ROWS_PER_THREAD = 1 << 14


class WriteBack:
    """It does its tasks in their order, and none after one has failed. At most one write is in flight."""

    def __init__(
        self, tables: Sequence[TableConfig], shards: Shards, lease: Lease, threads: int, timers: StageTimers
    ) -> None:
        """That many `threads` share the copying and checking of the rows."""
        self._tables = tables
        self._layouts = [Layout.of(table) for table in tables]
        self._shards = shards
        self._lease = lease
        self._timers = timers
        self._thread = ThreadPoolExecutor(1, "write-back")
        self._pool = Pool(threads, "write-back pool")
        self._scores = [PendingScores(table, shards, self._pool) for table in tables]
        self._last_task: Future[None] = Future()
        self._last_task.set_result(None)
        self.last_write = self._last_task  # done when the servers have all rows given so far

    def write(self, tables: Sequence[Fetch]) -> None:
        """Each fetch gives keys, their rows, and the cache's places of the first ones, which `count_pass` has had."""
        with self._timers.time("wait"):
            self.last_write.result()
        self.last_write = self._submit(lambda: self._write(tables))

    def count_pass(self, table: int, fetch: Fetch) -> None:
        """Stand in for the write of rows that are about to be trained again.

        `fetch` gives their places and their words of show and click, and then the places and the keys of those among
        them that it has not had since they were written.
        """

        def task() -> None:
            rows, words, first_time, keys = fetch(self._pool)
            self._scores[table].start(first_time, keys.view(np.uint64))
            self._scores[table].add_pass(rows, self._layouts[table].counts(words))

        self._submit(task)

    def counted_words(self, table: int, rows: Integers) -> Rows:
        """Return the words of show and click that `count_pass` has last had for the rows at these places."""
        self.wait()
        layout = self._layouts[table]
        words = np.empty((len(rows), 2 * layout.count_words), np.float32)
        layout.counts(words)[:] = self._scores[table].counts(rows)
        return words

    def renumber(self, table: int, fetch: Fetch) -> None:
        """Follow rows that `count_pass` has had. `fetch` gives their old places and their new ones."""
        self._submit(lambda: self._scores[table].renumber(*fetch(self._pool)))

    def wait(self) -> None:
        """Wait until the servers have all rows given so far, or raise why they do not."""
        with self._timers.time("wait"):
            self._last_task.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._pool.close()

    def _submit(self, task: Callable[[], None]) -> Future[None]:
        before = self._last_task

        def run() -> None:
            before.result()
            with self._timers.time("write-back"):
                task()

        self._last_task = self._thread.submit(run)
        return self._last_task

    def _write(self, tables: Sequence[Fetch]) -> None:
        fetched = [fetch(self._pool) for fetch in tables]
        for table, layout, (_, contents, _) in zip(self._tables, self._layouts, fetched, strict=True):
            parts = [contents[rows] for rows in self._pool.ranges(len(contents), _LEAST_ROWS_PER_THREAD)]
            if not all(self._pool.map(partial(all_finite, layout), parts)):  # before any table is stored
                raise JobError(
                    f"a row of table {table.id} overflowed to NaN or Inf, and was not stored. Lower the rates."
                )
        for table_number, (keys, contents, scored) in enumerate(fetched):
            self._write_table(table_number, keys.view(np.uint64), contents, scored)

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

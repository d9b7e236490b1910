"""Sending a trained pass's rows back to the servers, on a thread of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from psgpu.client.connection import Shards
from psgpu.client.row_transfer import write_rows
from psgpu.config.table_config import TableConfig
from psgpu.errors import JobError
from psgpu.protos.service_pb2 import Lease
from psgpu.system.timers import StageTimers
from psgpu.table.layout import Keys, Layout
from psgpu.table.store.packed_rows import all_finite


class WriteBack:
    """At most one pass is in flight."""

    def __init__(self, tables: Sequence[TableConfig], shards: Shards, lease: Lease, timers: StageTimers) -> None:
        self._tables = tables
        self._shards = shards
        self._lease = lease
        self._timers = timers
        self._thread = ThreadPoolExecutor(1, "write-back")
        self.latest: Future[None] = Future()  # done when the servers have the rows of every pass given so far
        self.latest.set_result(None)

    def start(self, keys: Sequence[Keys], fetch_rows: Callable[[], Sequence[Tensor]]) -> None:
        """Send each table's rows, which `fetch_rows` gives on the host."""
        self.wait()
        self.latest = self._thread.submit(self._write, keys, fetch_rows)

    def wait(self) -> None:
        """Wait until the servers have this worker's rows, or raise why they do not."""
        with self._timers.time("wait"):
            self.latest.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _write(self, keys: Sequence[Keys], fetch_rows: Callable[[], Sequence[Tensor]]) -> None:
        with self._timers.time("write-back"):
            rows = [tensor.numpy() for tensor in fetch_rows()]
            for table, own_rows in zip(self._tables, rows, strict=True):  # all of them, before any is stored
                if not all_finite(Layout.of(table), own_rows):
                    raise JobError(
                        f"a row of table {table.id} overflowed to NaN or Inf, and was not stored. Lower the rates."
                    )
            for table, own_keys, own_rows in zip(self._tables, keys, rows, strict=True):
                write_rows(self._shards, self._lease, table.id, own_keys, own_rows)

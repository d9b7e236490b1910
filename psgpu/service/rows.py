"""Moving whole rows between a job and its servers."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from psgpu.protos import service_pb2 as pb
from psgpu.service.connection import Part, Shards
from psgpu.table.layout import Keys, Rows, StoredRows


def read_rows(shards: Shards, table: int, keys: Keys, rows: Rows, places: NDArray[np.int64] | None = None) -> None:
    """Fill `rows`, or `rows[places]`, with one row for each key."""

    records = rows.view(f"V{4 * rows.shape[1]}").reshape(-1)  # NumPy scatters these faster than rows of floats

    def send(part: Part) -> None:
        reply = part.connection.call("ReadRows", pb.ReadRowsRequest(table=table, keys=part.of(keys).tobytes()))
        records[part.places if places is None else part.of(places)] = np.frombuffer(reply.rows, records.dtype)

    shards.for_each_part(keys, rows.shape[1], send)


def write_rows(shards: Shards, lease: pb.Lease, table: int, keys: Keys, rows: Rows) -> None:
    def send(part: Part) -> None:
        request = pb.WriteRowsRequest(
            table=table, keys=part.of(keys).tobytes(), rows=part.of(rows).tobytes(), lease=lease
        )
        part.connection.call("WriteRows", request)

    shards.for_each_part(keys, rows.shape[1], send)


def scan_rows(shards: Shards, shard: int, table: int) -> Iterator[StoredRows]:
    """All rows of one shard. They are of one instant only if nothing writes meanwhile."""
    start, words = 0, shards.table(table).row_words
    while True:
        reply = shards.connections[shard].call("ScanRows", pb.ScanRowsRequest(table=table, start=start))
        keys = np.frombuffer(reply.keys, np.uint64)
        if not len(keys):
            return
        start += len(keys)
        rows, history = np.frombuffer(reply.rows, np.float32), np.frombuffer(reply.history, np.float32)
        yield StoredRows(keys, rows.reshape(-1, words), history.reshape(-1, 2))

"""Moving whole rows between a job and its servers."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from psgpu.client.connection import Part, Shards
from psgpu.protos import service_pb2 as pb
from psgpu.table.layout import Keys, Rows, StoredRows


def read_rows(shards: Shards, table: int, keys: Keys, rows: Rows, places: NDArray[np.int64] | None = None) -> None:
    """Fill `rows`, or `rows[places]`, with one row for each key."""

    records = rows.view(f"V{4 * rows.shape[1]}").reshape(-1)  # NumPy scatters these faster than rows of floats

    def send(part: Part) -> None:
        reply = part.connection.call("ReadRows", pb.ReadRowsRequest(table=table, keys=part.of(keys).tobytes()))
        records[part.places if places is None else part.of(places)] = np.frombuffer(reply.rows, records.dtype)

    shards.for_each_part(keys, rows.shape[1], send)


def write_rows(
    shards: Shards, lease: pb.Lease, table: int, keys: Keys, rows: Rows, history: Rows | None = None
) -> None:
    def send(part: Part) -> None:
        request = pb.WriteRowsRequest(
            table=table, keys=part.of(keys).tobytes(), rows=part.of(rows).tobytes(), lease=lease
        )
        if history is not None:
            request.history = part.of(history).tobytes()
        part.connection.call("WriteRows", request)

    shards.for_each_part(keys, rows.shape[1] + 2, send)


def scan_rows(shards: Shards, shard: int, table: int, selection: str = "all") -> Iterator[StoredRows]:
    """The rows of one shard. They are of one instant only if nothing writes meanwhile."""
    words = shards.table(table).row_words
    for reply in _scan(shards, shard, "ScanRows", table, selection):
        rows, history = np.frombuffer(reply.rows, np.float32), np.frombuffer(reply.history, np.float32)
        yield StoredRows(np.frombuffer(reply.keys, np.uint64), rows.reshape(-1, words), history.reshape(-1, 2))


def scan_deleted(shards: Shards, shard: int, table: int) -> Iterator[Keys]:
    return (np.frombuffer(reply.keys, np.uint64) for reply in _scan(shards, shard, "ScanDeleted", table, "all"))


def _scan(shards: Shards, shard: int, method: str, table: int, selection: str) -> Iterator[pb.ScanRowsReply]:
    def ask(start: int) -> pb.ScanRowsReply:
        request = pb.ScanRowsRequest(table=table, start=start, selection=selection.upper())
        reply: pb.ScanRowsReply = shards.connections[shard].call(method, request)
        return reply

    with ThreadPoolExecutor(1, "scan") as ahead:
        reply = ask(0)
        while reply.next:
            coming = ahead.submit(ask, reply.next)
            yield reply
            reply = coming.result()
        yield reply

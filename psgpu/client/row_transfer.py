"""Moving whole rows between a job and its servers."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from psgpu.client.shards import Part, Regions, Shards
from psgpu.client.transport.connection import Connection
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.rpc.array_messages import ArrayMessage
from psgpu.table.layout import DELTA_SCORE, SCORE_COLUMNS, Keys, Rows, Scores, StoredRows


def read_rows(shards: Shards, table: int, keys: Keys, rows: Rows) -> None:
    """Fill `rows` with one row for each key. An absent key gives its initial row."""
    items = _as_items(rows)

    def send(part: Part) -> None:
        request = ArrayMessage(pb.ReadRowsRequest(table=table, omit_absent=True), keys=part.of(keys))
        reply = part.connection.call("ReadRows", request)
        targets = part.places
        if reply.found:
            items[targets] = np.frombuffer(reply.initial_row, items.dtype)
            targets = _chosen(targets, reply.found)
        items[targets] = np.frombuffer(reply.rows, items.dtype)

    shards.for_each_part(keys, rows.shape[1], send, _regions(shards, table, keys, rows.shape[1]))


def read_scores(shards: Shards, table: int, keys: Keys) -> Scores:
    """Each key's stored show, click and delta_score, as float64 [n, 3]. An absent key gives zeros.

    `advance_scores` of table/delta_scores.py takes them from pass to pass. Released servers lack this call, so it is
    only for a job's own servers. Running ones get every pass written back, and sum delta_score themselves.
    """
    scores = np.zeros((len(keys), SCORE_COLUMNS), np.float64)
    items = _as_items(scores)

    def send(part: Part) -> None:
        reply = part.connection.call("ReadScores", ArrayMessage(pb.ReadScoresRequest(table=table), keys=part.of(keys)))
        items[_chosen(part.places, reply.found)] = np.frombuffer(reply.scores, items.dtype)

    shards.for_each_part(keys, wire.SCORES_WORDS, send, _regions(shards, table, keys, wire.SCORES_WORDS))
    return scores


def _as_items(rows: NDArray[np.floating]) -> NDArray[np.void]:
    """View each row as one opaque item, which NumPy scatters faster than rows of floats."""
    return rows.view(f"V{rows.itemsize * rows.shape[1]}").reshape(-1)


def _chosen(places: slice | NDArray[np.int64], found: bytes) -> NDArray[np.int64]:
    """Those of a message's places whose keys the server has found."""
    stored = np.flatnonzero(np.frombuffer(found, np.bool_))
    if isinstance(places, slice):
        return stored + int(places.start)
    return places[stored]


def write_rows(
    shards: Shards,
    lease: pb.Lease,
    table: int,
    keys: Keys,
    rows: Rows,
    history: Rows | None = None,
    *,
    delta_scores: NDArray[np.floating] | None = None,
) -> None:
    """Replace or create the keys' rows [n, words].

    The servers zero unseen_days, and add the score of the change in counts to delta_score. With `delta_scores` [n],
    they store those instead of the sums. With `history` [n, 2], they store both as given.
    """
    assert history is None or delta_scores is None

    def send(part: Part) -> None:
        arrays = {"keys": part.of(keys), "rows": part.of(rows)}
        if history is not None:
            arrays["history"] = part.of(history)
        elif delta_scores is not None:
            arrays["history"] = np.zeros((len(arrays["keys"]), wire.HISTORY_WORDS), np.float32)
            arrays["history"][:, DELTA_SCORE] = part.of(delta_scores)
        part.connection.call("WriteRows", ArrayMessage(pb.WriteRowsRequest(table=table, lease=lease), **arrays))

    words = rows.shape[1] + wire.HISTORY_WORDS
    needs_old_rows = history is None and delta_scores is None
    shards.for_each_part(keys, words, send, _regions(shards, table, keys, words) if needs_old_rows else None)


def _regions(shards: Shards, table: int, keys: Keys, words: int) -> Regions | None:
    """Ask where on disk the rows lie, if that saves reading the same stretch of it for one message after another."""
    reads_disk = all(info.reads_disk for reply in shards.descriptions for info in reply.tables)
    if not reads_disk or len(keys) <= len(shards.connections) * wire.keys_per_message(words):
        return None
    regions = np.empty(len(keys), np.uint16)

    def send(part: Part) -> None:
        reply = part.connection.call("Locate", ArrayMessage(pb.LocateRequest(table=table), keys=part.of(keys)))
        regions[part.places] = np.frombuffer(reply.regions, np.uint16)

    shards.for_each_part(keys, words=0, send=send)
    return regions


def scan_rows(shards: Shards, shard: int, table: int, selection: str = "all") -> Iterator[StoredRows]:
    """Yield the selected rows of one shard in batches. They are of one instant only if nothing writes meanwhile."""
    request = pb.ScanRowsRequest(table=table, selection=selection.upper())
    return _rows_in(_scan(shards.connections[shard], "ScanRows", request), shards.table(table).row_words)


def scan_deleted(shards: Shards, shard: int, table: int) -> Iterator[Keys]:
    """Yield, in batches, the keys that one shard has deleted since its last publication."""
    return _keys_in(_scan(shards.connections[shard], "ScanDeleted", pb.ScanRowsRequest(table=table)))


def scan_frozen(shards: Shards, lease: pb.Lease, shard: int, table: int) -> Iterator[StoredRows]:
    request = pb.ScanFrozenRequest(lease=lease, table=table)
    return _rows_in(_scan(shards.connections[shard], "ScanFrozen", request), shards.table(table).row_words)


def scan_frozen_removed(shards: Shards, lease: pb.Lease, shard: int, table: int) -> Iterator[Keys]:
    request = pb.ScanFrozenRequest(lease=lease, table=table, removed=True)
    return _keys_in(_scan(shards.connections[shard], "ScanFrozen", request))


def _rows_in(replies: Iterator[pb.ScanRowsReply], words: int) -> Iterator[StoredRows]:
    for reply in replies:
        yield StoredRows(
            keys=np.frombuffer(reply.keys, np.uint64),
            rows=np.frombuffer(reply.rows, np.float32).reshape(-1, words),
            history=np.frombuffer(reply.history, np.float32).reshape(-1, wire.HISTORY_WORDS),
        )


def _keys_in(replies: Iterator[pb.ScanRowsReply]) -> Iterator[Keys]:
    return (np.frombuffer(reply.keys, np.uint64) for reply in replies)


def _scan(
    connection: Connection, method: str, request: pb.ScanRowsRequest | pb.ScanFrozenRequest
) -> Iterator[pb.ScanRowsReply]:
    """Yield the replies of a scan. The next one is fetched while the caller works on the last."""

    def ask(start: int) -> pb.ScanRowsReply:
        request.start = start
        reply: pb.ScanRowsReply = connection.call(method, request)
        return reply

    with ThreadPoolExecutor(1, "scan") as pool:
        reply = ask(0)
        while reply.next:
            next_reply = pool.submit(ask, reply.next)
            yield reply
            reply = next_reply.result()
        yield reply

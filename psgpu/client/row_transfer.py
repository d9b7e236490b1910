"""Moving whole rows between a job and its servers."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from psgpu.client.connection import Connection, Part, Shards
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.table.layout import DELTA_SCORE, SCORE_COLUMNS, Keys, Rows, Scores, StoredRows


def read_rows(shards: Shards, table: int, keys: Keys, rows: Rows, places: NDArray[np.int64] | None = None) -> None:
    """Fill `rows`, or `rows[places]`, with one row for each key. An absent key gives its initial row."""
    words = rows.shape[1]
    # One opaque item for each row, which NumPy scatters faster than rows of floats.
    items = rows.view(f"V{wire.WORD_BYTES * words}").reshape(-1)

    def send(part: Part) -> None:
        reply = part.connection.call("ReadRows", pb.ReadRowsRequest(table=table, keys=part.of(keys).tobytes()))
        targets = part.places if places is None else part.of(places)
        items[targets] = np.frombuffer(reply.rows, items.dtype)

    shards.for_each_part(keys, words, send)


def read_scores(shards: Shards, table: int, keys: Keys) -> Scores:
    """Each key's stored show, click and delta_score, as float64 [n, 3]. An absent key gives zeros.

    `advance_scores` of table/delta_scores.py takes them from pass to pass. Released servers may lack this call.
    """
    scores = np.zeros((len(keys), SCORE_COLUMNS), np.float64)

    def send(part: Part) -> None:
        reply = part.connection.call("ReadScores", pb.ReadScoresRequest(table=table, keys=part.of(keys).tobytes()))
        stored = np.flatnonzero(np.frombuffer(reply.found, np.bool_))
        places = stored + part.places.start if isinstance(part.places, slice) else part.places[stored]
        scores[places] = np.frombuffer(reply.scores, np.float64).reshape(-1, SCORE_COLUMNS)

    shards.for_each_part(keys, wire.SCORES_WORDS, send)
    return scores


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
    they store those instead of the sums. With `history` [n, 2], they store both as given. They refuse NaN in either.
    """
    assert history is None or delta_scores is None

    def send(part: Part) -> None:
        request = pb.WriteRowsRequest(
            table=table, keys=part.of(keys).tobytes(), rows=part.of(rows).tobytes(), lease=lease
        )
        if history is not None:
            request.history = part.of(history).tobytes()
        elif delta_scores is not None:
            own_scores = part.of(delta_scores)
            seen_today = np.zeros((len(own_scores), wire.HISTORY_WORDS), np.float32)
            seen_today[:, DELTA_SCORE] = own_scores
            request.history = seen_today.tobytes()
        part.connection.call("WriteRows", request)

    shards.for_each_part(keys, rows.shape[1] + wire.HISTORY_WORDS, send)


def scan_rows(shards: Shards, shard: int, table: int, selection: str = "all") -> Iterator[StoredRows]:
    """Yield the selected rows of one shard in batches. They are of one instant only if nothing writes meanwhile."""
    words = shards.table(table).row_words
    for reply in _scan(shards.connections[shard], "ScanRows", table, selection):
        yield StoredRows(
            keys=np.frombuffer(reply.keys, np.uint64),
            rows=np.frombuffer(reply.rows, np.float32).reshape(-1, words),
            history=np.frombuffer(reply.history, np.float32).reshape(-1, wire.HISTORY_WORDS),
        )


def scan_deleted(shards: Shards, shard: int, table: int) -> Iterator[Keys]:
    """Yield, in batches, the keys that one shard has deleted since its last publication."""
    for reply in _scan(shards.connections[shard], "ScanDeleted", table, selection="all"):
        yield np.frombuffer(reply.keys, np.uint64)


def _scan(connection: Connection, method: str, table: int, selection: str) -> Iterator[pb.ScanRowsReply]:
    """Yield the replies of a scan. The next one is fetched while the caller works on the last."""

    def ask(start: int) -> pb.ScanRowsReply:
        request = pb.ScanRowsRequest(table=table, start=start, selection=selection.upper())
        reply: pb.ScanRowsReply = connection.call(method, request)
        return reply

    with ThreadPoolExecutor(1, "scan") as pool:
        reply = ask(0)
        while reply.next:
            next_reply = pool.submit(ask, reply.next)
            yield reply
            reply = next_reply.result()
        yield reply

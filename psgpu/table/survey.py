"""What a table holds, from a stream of its rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from psgpu.config.table_config import TableConfig
from psgpu.table import lifecycle
from psgpu.table.layout import Layout, StoredRows
from psgpu.table.store.packed_rows import head_words, tail_words

_SCORES, _AGES = (1, 10, 100, 1000), (1, 2, 7, 30)
SCORE_RANGES, AGE_RANGES = ("<1", "1-10", "10-100", "100-1000", "1000+"), ("0", "1", "2-6", "7-29", "30+")


def survey(table: TableConfig, batches: Iterable[StoredRows]) -> dict[str, Any]:
    """Counts for the table and for each slot. `bytes` is that of its keys and rows in a server, without the index."""
    layout, slots = Layout.of(table), dict[int, Any]()
    for _, rows, history in batches:
        numbers, places = np.unique(rows[:, layout.slot], return_inverse=True)
        score, age = (
            np.digitize(lifecycle.scores(table, layout.counts(rows)), _SCORES),
            np.digitize(history[:, 1], _AGES),
        )
        columns = np.concatenate([rows[:, layout.has_embedx] != 0, 2 + score, 7 + age])
        counts = np.bincount(np.tile(places, 3) * 12 + columns, minlength=12 * len(numbers)).reshape(-1, 12)
        for number, own in zip(numbers.tolist(), counts, strict=True):
            slots[int(number)] = slots.get(int(number), 0) + own

    def described(counts: Any) -> dict[str, Any]:
        without, with_embedx, *ranges = counts.tolist()
        keys = without + with_embedx
        return {
            "keys": keys,
            "keys_with_embedx": with_embedx,
            "bytes": keys * (8 + 4 * head_words(layout)) + with_embedx * 4 * tail_words(layout),
            "score": dict(zip(SCORE_RANGES, ranges[:5], strict=True)),
            "unseen_days": dict(zip(AGE_RANGES, ranges[5:], strict=True)),
        }

    return described(sum(slots.values(), np.zeros(12, np.int64))) | {
        "slots": {str(slot): described(slots[slot]) for slot in sorted(slots)}
    }


def look_up(table: TableConfig, batches: Iterable[StoredRows], keys: list[int]) -> dict[str, Any]:
    """Each key's fields, or None."""
    layout, found = Layout.of(table), dict.fromkeys(map(str, keys))
    for batch in batches:
        own = batch.take(np.flatnonzero(np.isin(batch.keys, np.array(keys, np.uint64))))
        counts = layout.counts(own.rows)
        for i, row in enumerate(own.rows.tolist()):
            found[str(own.keys[i])] = {
                "slot": int(row[layout.slot]),
                **dict(
                    zip(
                        ("show", "click", "delta_score", "unseen_days"),
                        [*counts[i].tolist(), *own.history[i].tolist()],
                        strict=True,
                    )
                ),
                "score": float(lifecycle.scores(table, counts)[i]),
                "embed_w": row[layout.weights] if layout.embed_dim else None,
                "embedx": row[layout.embedx : layout.embed_state] if row[layout.has_embedx] else None,
            }
    return found

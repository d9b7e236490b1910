"""A dump's ids and fields, kept from its one reading until they are compared with another dump's.

The instances are divided into shares by their hashed ids. An id is in the same share of both dumps, so the shares can
be compared one at a time, whatever the order of the lines.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis.id_join import Ids, RowNumbers
from psgpu.analysis.spool import Spool
from psgpu.data.key_hash import hash_texts
from psgpu.dump.dump_block import ABSENT, DumpBlock
from psgpu.dump.dump_reader import Dump
from psgpu.native.ragged import Ragged, offsets_of

_SHARE_BYTES = 16 << 20  # of a dump's text
_MOST_SHARES = 512  # more would make the stored pieces too small to be quick
_PACKING_RATIO = 5  # about how much larger a compressed or Parquet file is as text
_WAITING_BYTES = 16 << 20  # blocks are gathered up to this, and then divided together


class FieldValues(NamedTuple):
    """One field, instance after instance."""

    values: NDArray[Any]  # uint64 if all are whole, and else float64
    counts: NDArray[np.int32]  # [instances]: the number of values, or ABSENT

    @classmethod
    def absent(cls, instances: int) -> "FieldValues":
        return cls(np.empty(0, np.uint64), np.full(instances, ABSENT, np.int32))

    def take(self, rows: RowNumbers) -> "FieldValues":
        return FieldValues(self.as_ragged()[rows].data, self.counts[rows])

    def as_ragged(self) -> Ragged:
        return Ragged(self.values, offsets_of(np.maximum(self.counts, 0)))


class Instances(NamedTuple):
    ids: Ids
    id_texts: Ragged
    fields: dict[str, FieldValues]

    def field(self, name: str) -> FieldValues:
        return self.fields[name] if name in self.fields else FieldValues.absent(len(self.ids))

    def take(self, rows: RowNumbers) -> "Instances":
        fields = {name: field.take(rows) for name, field in self.fields.items()}
        return Instances(self.ids[rows], self.id_texts[rows], fields)


def share_count(dumps: Iterable[Dump]) -> int:
    """The number of shares for stores of these dumps, which are to be compared."""

    def text_bytes(dump: Dump) -> int:
        return sum(file.size * (_PACKING_RATIO if file.compression or file.container else 1) for file in dump.files)

    return min(_MOST_SHARES, 1 + max(map(text_bytes, dumps)) // _SHARE_BYTES)


class InstanceStore:
    def __init__(self, dump: Dump, shares: int) -> None:
        self.dump = dump
        self.shares = shares
        self._spool: Spool[Instances] = Spool()
        self._places: list[list[int]] = [[] for _ in range(shares)]  # in the spool, of each share's pieces
        self._waiting: list[Instances] = []
        self._waiting_bytes = 0

    def add(self, block: DumpBlock, kept: NDArray[np.bool_] | None) -> None:
        """Add the instances of a block that has ids, or those of them that are `kept`."""
        assert block.ids is not None
        fields = {
            name: FieldValues(column.exact if column.whole else column.values, column.counts.astype(np.int32))
            for name, column in block.fields.items()
        }
        instances = Instances(hash_texts(block.ids), block.ids, fields)
        self._waiting.append(instances if kept is None else instances.take(np.flatnonzero(kept)))
        self._waiting_bytes += block.ids.data.nbytes + block.ids.offsets.nbytes
        self._waiting_bytes += sum(field.values.nbytes + field.counts.nbytes for field in fields.values())
        if self._waiting_bytes >= _WAITING_BYTES:
            self._store_waiting()

    def share(self, number: int) -> Instances:
        """The instances of one share, in the order in which they came. Something must have been added."""
        self._store_waiting()
        return _concatenate([self._spool.get(place) for place in self._places[number]])

    def _store_waiting(self) -> None:
        if not self._waiting:
            return
        instances = _concatenate(self._waiting)
        self._waiting = []
        self._waiting_bytes = 0
        shares = (instances.ids % np.uint64(self.shares)).astype(np.int16)
        order = np.argsort(shares, kind="stable")
        bounds = offsets_of(np.bincount(shares, minlength=self.shares))
        values = {name: field.as_ragged() for name, field in instances.fields.items()}
        for places, rows in zip(self._places, np.split(order, bounds[1:-1]), strict=True):
            fields = {
                name: FieldValues(values[name][rows].data, field.counts[rows])
                for name, field in instances.fields.items()
            }
            places.append(self._spool.put(Instances(instances.ids[rows], instances.id_texts[rows], fields)))


def _concatenate(parts: Sequence[Instances]) -> Instances:
    fields = {}
    for name in dict.fromkeys(name for part in parts for name in part.fields):
        pieces = [part.field(name) for part in parts]
        values = np.concatenate([piece.values for piece in pieces])  # float64 unless all pieces are whole
        fields[name] = FieldValues(values, np.concatenate([piece.counts for piece in pieces]))
    ids = np.concatenate([part.ids for part in parts])
    return Instances(ids, Ragged.concatenate([part.id_texts for part in parts]), fields)

"""A dump's labels and predictions, with what else is asked for about each instance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.data.key_hash import hash_texts
from psgpu.dump.block_parser import Block
from psgpu.dump.dump_reader import Dump
from psgpu.errors import InputError
from psgpu.native.key_index import KeyIndex
from psgpu.native.pages import Growing
from psgpu.native.ragged import Ragged

MAX_SEGMENTS = 10_000
Floats = NDArray[np.float64]


class Segments:
    """Numbers the values of a field. An instance is in the segment of each value that it has."""

    def __init__(self, field: str, named: bool) -> None:
        self.field, self.names, self._named, self._index = field, list[str](), named, KeyIndex()
        self._rows, self._codes = Growing(np.int64), Growing(np.int32)

    def __len__(self) -> int:
        return len(self._index)

    @property
    def members(self) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Each membership's instance and segment."""
        return self._rows.array, self._codes.array

    def add(self, dump: Dump, block: Block, first_row: int) -> None:
        column, texts = block.fields.get(self.field), {"ins_id": block.ids, "content": block.content}.get(self.field)
        if column is not None:
            keys, rows = column.exact, np.repeat(np.arange(len(block.lines)), np.maximum(column.counts, 0))
        elif texts is not None:
            keys, rows = hash_texts(texts), np.arange(len(texts))
        else:
            raise dump.no_field(self.field, block)
        codes, known = self._index.insert(keys), len(self.names)
        if self._named and len(self) > MAX_SEGMENTS:
            raise InputError(
                f'--by: "{self.field}" has more than {MAX_SEGMENTS:,} values, the limit. --group takes any number.'
            )
        if self._named and len(self) > known:
            numbers, firsts = np.unique(codes, return_index=True)
            for i in firsts[numbers >= known].tolist():
                value = 0.0 if column is None else float(column.values[i])
                number = str(keys[i]) if float(keys[i]) == value else f"{value:.7g}"
                self.names.append(text_of(texts, i) if column is None and texts is not None else number)
        if column is not None and column.counts.max(initial=0) > 1:  # a value that an instance has twice counts once
            pairs = np.unique(rows << 32 | codes)
            rows, codes = pairs >> 32, (pairs & 0xFFFFFFFF).astype(np.int32)
        self._rows.extend(len(rows))[:], self._codes.extend(len(rows))[:] = rows + first_row, codes


def text_of(texts: Ragged, row: int) -> str:
    return texts[row : row + 1].data.tobytes().decode(errors="backslashreplace")


@dataclass
class Scores:
    labels: Floats
    predictions: Floats
    ids: NDArray[np.uint64]  # hashed; empty unless asked for
    by: Segments | None
    groups: Segments | None


def read_scores(
    dump: Dump, label: str, prediction: str, by: str | None = None, group: str | None = None, ids: bool = False
) -> Scores:
    labels, predictions, hashes = Growing(np.float64), Growing(np.float64), Growing(np.uint64)
    segments = [Segments(field, named) if field else None for field, named in ((by, True), (group, False))]
    for block in dump.blocks({label, prediction, by or "", group or "", "ins_id" * ids}):
        count = len(block.lines)
        if not count:
            continue
        for part in segments:
            if part is not None:
                part.add(dump, block, len(labels))
        labels.extend(count)[:] = _one_each(dump, block, label, "label")
        predictions.extend(count)[:] = _one_each(dump, block, prediction, "prediction")
        if ids:
            if block.ids is None or not len(block.ids.data):
                raise InputError(f"{block.path}: its instances have no ids to join on")
            hashes.extend(count)[:] = hash_texts(block.ids)
    if not len(labels):
        raise InputError(f"{dump.name} has no instances")
    return Scores(labels.array, predictions.array, hashes.array, *segments)


def _one_each(dump: Dump, block: Block, name: str, role: str) -> NDArray[Any]:
    """Of a prediction with two values, the second, as in Paddle."""
    column = block.fields.get(name)
    if column is None or column.counts.min() < 0:
        raise dump.no_field(name, block, 0 if column is None else int(column.counts.argmin()))
    values, most = column.values, 1 if role == "label" else 2
    if column.counts.min() != 1 or len(values) != len(column.counts):
        for row in np.flatnonzero((column.counts < 1) | (column.counts > most))[:1]:
            raise InputError(
                f'{block.path}:{block.lines[row]}: "{name}" has {column.counts[row]} values, and a {role} has one'
            )
        values = values[column.offsets[1:] - 1]
    if not (values.min() >= 0 and values.max() <= 1):
        values = np.where(values == -1, 0, values) if role == "label" else values
        for row in np.flatnonzero(~((values >= 0) & (values <= 1)))[:1]:
            raise InputError(
                f'{block.path}:{block.lines[row]}: "{name}" is {values[row]:g}, and a {role} is from 0 to 1'
            )
    return values

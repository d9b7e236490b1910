"""A pass as it comes from the files: parsed and numbered, and not yet shuffled. It is the same in every epoch."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.data.samples import Samples
from psgpu.data.seen_values import Values
from psgpu.embedding.numbering import Numbered
from psgpu.native.ragged import Ragged
from psgpu.worker.feed.reading.cutter import Skipped
from psgpu.worker.job_state import Position


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What a worker found when it read a pass."""

    token: int  # random, and shared by the workers that read it together: another reading may divide it otherwise
    size: int  # samples, over all workers
    ends_phase: bool
    next_position: Position  # where the following pass begins
    fraction: float  # of the phase's bytes, at its end
    bad_lines: int  # in the phase so far
    skipped: tuple[Skipped, ...]  # those of them that were first met in this pass, up to a limit
    unknown_slots: frozenset[str]  # in the data so far, and not read
    empty_slots: frozenset[str]  # without a key so far
    notes: dict[str, str] = field(default_factory=dict)  # the parser's warnings so far, by slot
    values: Values = field(default_factory=dict)  # behind the dumped keys so far. A `PassSource` gives all workers'


class Share(NamedTuple):
    """The samples of a pass that one worker has read."""

    samples: Samples  # with only the keys that are dumped
    tables: list[Numbered]
    spans: NDArray[np.int64]  # [pieces, 2]: where each run of these samples starts in the pass, and its length

    @property
    def occurrences(self) -> int:
        """The number of keys in the samples, with repeats."""
        return sum(len(table.numbers) for table in self.tables)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Share":
        """Return the share with its tensors moved, to the host or to the device."""
        tables = [table._replace(keys=move(table.keys), numbers=move(table.numbers)) for table in self.tables]
        return self._replace(tables=tables)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return all that it holds, by name. Its tensors must be on the host."""
        arrays: dict[str, NDArray[Any]] = {"spans": self.spans}
        for name, column in self.samples.columns().items():
            if isinstance(column, Ragged):
                arrays |= {name: column.data, f"{name}.offsets": column.offsets}
            else:
                arrays[name] = column
        for number, table in enumerate(self.tables):
            arrays |= {f"{number}.{name}": np.asarray(own) for name, own in table._asdict().items() if own is not None}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[Any]]) -> "Share":
        columns: dict[str, Any] = {}
        for name in (own.name for own in fields(Samples) if own.name in arrays):
            offsets = arrays.get(f"{name}.offsets")
            columns[name] = arrays[name] if offsets is None else Ragged(arrays[name], offsets)
        tables: list[Numbered] = []
        while f"{len(tables)}.keys" in arrays:
            prefix = f"{len(tables)}."
            table = Numbered(
                keys=torch.from_numpy(arrays[prefix + "keys"]),
                numbers=torch.from_numpy(arrays[prefix + "numbers"]),
                sizes=arrays[prefix + "sizes"],
                offsets=arrays[prefix + "offsets"],
                weights=arrays.get(prefix + "weights"),
            )
            tables.append(table)
        return cls(Samples(**columns), tables, arrays["spans"])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays().values())


class ParsedPass(NamedTuple):
    share: Share
    reading: Reading

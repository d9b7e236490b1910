"""What all formats share: their interface, the checks on labels, and the treatment of dense values."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from psgpu.config.paddle.data_feed import Slot
from psgpu.config.sections import FormatName
from psgpu.data.columns import DENSE, LABEL, SHOW, WEIGHT, Columns
from psgpu.data.key_hash import column_seed
from psgpu.data.paths import DataFile
from psgpu.data.samples import Samples
from psgpu.data.text_blocks import BadLine
from psgpu.native.jit import at, inline, kernel
from psgpu.native.ragged import Ragged, offsets_of

_BUCKETS = 256  # on each side of 0


class Parsed(NamedTuple):
    samples: Samples  # whose origin is their line in the block, from 1
    lines: int
    bad: list[BadLine]  # the lines left out, rising
    size: int  # in bytes


@dataclass(frozen=True)
class Format(abc.ABC):
    hashes_any: ClassVar[bool] = False  # it makes keys by hashing, and from any slot
    tabular: ClassVar[bool] = False
    name: FormatName
    slots: tuple[Slot, ...]

    @abc.abstractmethod
    def parser(self, columns: Columns, most_bad: int = 0) -> "Parser":
        """A block may end early once it has more than `most_bad` bad lines."""

    def splits(self, file: DataFile) -> bool:
        """Whether the file's byte ranges can be read apart."""
        return not (file.streamed or file.container)


class Parser(abc.ABC):
    """Safe from any thread."""

    def __init__(self, columns: Columns, most_bad: int) -> None:
        self.columns, self.most_bad = columns, most_bad
        self.unknown: set[str] = set()  # slots that the data has and the job does not read
        self._filled = np.zeros(len(columns.keys), bool)
        schema = columns.schema
        self._bucketed = [column for name in schema.bucketized for column in columns.values[name]]
        texts = [str(bucket).encode() for bucket in range(-_BUCKETS, _BUCKETS + 1)]
        seeds = map(column_seed, schema.with_mode("bucket"))
        self._bucket_keys = np.array(
            [[xxhash.xxh64_intdigest(text, seed) for text in texts] for seed in seeds], np.uint64
        )

    @abc.abstractmethod
    def read(self, file: DataFile, start: int, stop: int | None) -> Iterator[Parsed]:
        """A byte range or a row group; or without `stop`, the whole file."""

    @abc.abstractmethod
    def empty(self) -> Samples: ...

    @property
    def always_empty(self) -> set[str]:
        return {name for name, filled in zip(self.columns.keys, self._filled, strict=True) if not filled}

    def new_values(self, count: int) -> NDArray[np.float32]:
        values = np.empty((count, self.columns.value_count), np.float32)
        values[:, LABEL], values[:, SHOW], values[:, WEIGHT] = 0, 1, 1
        return values

    def finish(self, samples: Samples, bad: list[BadLine], may_miss: bool = True) -> tuple[Samples, list[BadLine]]:
        """Leave out the samples with a wrong label, show or weight. A missing dense value comes in as NaN."""
        values, schema = samples.values, self.columns.schema
        labels = values[:, LABEL]
        labels[labels == -1] = 0
        if len(values) and not (values[:, :DENSE].min() >= 0 and labels.max() <= 1):
            wrong = ~(values[:, :DENSE] >= 0)
            wrong[:, LABEL] |= labels > 1
            rows = np.flatnonzero(wrong.any(axis=1))[: self.most_bad + 1]
            found = [BadLine(samples.origin[row], self._explain(values[row], int(wrong[row].argmax()))) for row in rows]
            samples, bad = (
                samples[np.flatnonzero(~wrong.any(axis=1))],
                sorted(bad + found, key=lambda fault: fault.line),
            )
        if self._bucketed:
            samples = self._with_buckets(samples)
        if may_miss or schema.dense_transform == "log1p":
            _finish_dense(samples.values, schema.dense_dim, schema.dense_transform == "log1p")
        if not self._filled.all():
            self._filled |= samples.sizes.any(axis=0)
        return samples, bad

    def _explain(self, values: NDArray[np.float32], place: int) -> str:
        schema = self.columns.schema
        role, name = [("label", schema.label), ("show", schema.show), ("weight", schema.weight)][place]
        found = "is missing" if np.isnan(values[place]) else f"holds {values[place]:g}"
        return f'slot "{name}" is the {role} and {found}; it must be {"at least 0" if place else "from 0 to 1, or -1"}'

    def _with_buckets(self, samples: Samples) -> Samples:
        """The bucket of x is sign(x) * floor(2 * log2(1 + |x|))."""
        values = samples.values[:, self._bucketed].astype(np.float64)
        present = ~np.isnan(values)
        buckets = (np.frexp((1 + np.abs(values)) ** 2)[1] - 1) * np.where(values < 0, -1, 1)
        keys = self._bucket_keys[np.nonzero(present)[1], _BUCKETS + buckets[present]]
        joined = Ragged.join([samples.keys, Ragged(keys, offsets_of(present.sum(axis=1)))])
        return replace(samples, sizes=np.ascontiguousarray(np.hstack([samples.sizes, present]), np.uint16), keys=joined)


@inline
def _log1p(size: float) -> float:
    """Good to float32's precision, the same on every platform, and without a branch, so that it vectorises."""
    bits = np.float64(1 + size).view(np.int64)
    power = (bits - 0x3FE6A09E667F3BCD) >> 52  # leaves a factor between the roots of 1/2 and 2
    factor = np.int64(bits - (power << 52)).view(np.float64)
    ratio = (factor - 1 if power else size) / (factor + 1)
    square = ratio * ratio
    series = 1 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square * (1 / 9 + square * (1 / 11)))))
    return float(np.int32(power) * 0.6931471805599453 + 2 * ratio * series)


@kernel
def _finish_dense(values: NDArray[np.float32], width: int, logarithm: bool) -> None:
    for row in range(len(values)):
        dense = at(values, row * values.shape[1] + DENSE)
        for i in range(width):
            value = np.float64(0 if np.isnan(dense[i]) else dense[i])
            dense[i] = np.copysign(_log1p(abs(value)), value) if logarithm else value

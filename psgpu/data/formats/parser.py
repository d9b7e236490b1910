"""The interface of a format and of its parser, and the steps that all parsers end with."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.config.paddle.data_feed import Slot
from psgpu.config.sections import FormatName
from psgpu.data.columns import DENSE, LABEL, SHOW, WEIGHT, Columns
from psgpu.data.formats.dense_values import Buckets, transform_dense
from psgpu.data.paths import DataFile
from psgpu.data.samples import Samples
from psgpu.data.text_blocks import BadLine
from psgpu.native.jit import at, kernel


class Parsed(NamedTuple):
    """One block of a file, parsed. Lines count from 1 within the block."""

    samples: Samples  # their origin is their line
    lines: int  # with the blank and the bad ones
    bad: list[BadLine]  # the lines left out, in order
    size: int  # in bytes


@dataclass(frozen=True)
class Format(abc.ABC):
    """What is known of the data before it is read. It is pickled and sent to the workers."""

    hashes_keys: ClassVar[bool] = False  # keys are made by hashing, so any slot can be sparse
    tabular: ClassVar[bool] = False
    name: FormatName
    slots: tuple[Slot, ...]

    @abc.abstractmethod
    def parser(self, columns: Columns, most_bad: int = 0) -> "Parser":
        """Return a parser. It may end a block early once that has more than `most_bad` bad lines."""

    def splits(self, file: DataFile) -> bool:
        """Whether each byte range of the file can be parsed by itself."""
        return not (file.streamed or file.container)


class Parser(abc.ABC):
    """Turns files into samples. Several threads may use one parser at once."""

    def __init__(self, columns: Columns, most_bad: int) -> None:
        self.columns = columns
        self.most_bad = most_bad
        self.unknown: set[str] = set()  # slots that were met in the data and that the format does not list
        self._has_had_keys = np.zeros(len(columns.keys), bool)
        self._buckets = Buckets(columns) if columns.schema.bucketized else None

    @abc.abstractmethod
    def read(self, file: DataFile, start: int, stop: int | None) -> Iterator[Parsed]:
        """Parse a byte range of text as one block, a Parquet row group, or without `stop` the whole file."""

    @abc.abstractmethod
    def empty(self) -> Samples:
        """Return no samples, with the columns that `read` gives."""

    @property
    def always_empty(self) -> set[str]:
        """The slots in which no sample so far has had a key."""
        slots = zip(self.columns.keys, self._has_had_keys, strict=True)
        return {name for name, has_had_keys in slots if not has_had_keys}

    def _new_values(self, count: int) -> NDArray[np.float32]:
        """Return `Samples.values` with the default label, show and weight. The other columns are not set."""
        values = np.empty((count, self.columns.value_count), np.float32)
        _set_defaults(values)
        return values

    def _finish(self, parsed: Parsed, may_lack_dense: bool = True) -> Parsed:
        """Check the labels, shows and weights, add the buckets, and transform the dense values.

        A missing value comes in as NaN. `parsed.samples.values` is changed in place.
        """
        if not _settle_labels(parsed.samples.values):
            parsed = self._without_wrong_samples(parsed)
        samples = parsed.samples
        if self._buckets:
            samples = self._buckets.add_keys(samples)
        schema = self.columns.schema
        take_logarithm = schema.dense_transform == "log1p"
        if may_lack_dense or take_logarithm:
            transform_dense(samples.values, schema.dense_dim, take_logarithm)
        if not self._has_had_keys.all():
            self._has_had_keys |= samples.sizes.any(axis=0)
        return parsed._replace(samples=samples)

    def _without_wrong_samples(self, parsed: Parsed) -> Parsed:
        """Make bad lines of the samples whose label, show or weight is missing or out of range."""
        samples = parsed.samples
        checked = samples.values[:, :DENSE]
        labels = samples.values[:, LABEL]
        wrong_values = ~(checked >= 0)  # any comparison with NaN is false, so this also finds what is missing
        wrong_values[:, LABEL] |= labels > 1
        wrong_samples = wrong_values.any(axis=1)
        bad = list(parsed.bad)
        for row in np.flatnonzero(wrong_samples)[: self.most_bad + 1]:
            column = int(wrong_values[row].argmax())
            bad.append(BadLine(samples.origin[row], self._explain_wrong(column, checked[row, column])))
        bad.sort(key=lambda fault: fault.line)
        return parsed._replace(samples=samples[np.flatnonzero(~wrong_samples)], bad=bad)

    def _explain_wrong(self, column: int, value: np.float32) -> str:
        schema = self.columns.schema
        role, name, allowed = {
            LABEL: ("label", schema.label, "from 0 to 1, or -1"),
            SHOW: ("show", schema.show, "at least 0"),
            WEIGHT: ("weight", schema.weight, "at least 0"),
        }[column]
        found = "is missing" if np.isnan(value) else f"holds {value:g}"
        return f'slot "{name}" is the {role} and {found}; it must be {allowed}'


@kernel
def _set_defaults(values: NDArray[np.float32]) -> None:
    for sample in range(len(values)):
        row = at(values, sample * values.shape[1])
        row[LABEL] = 0
        row[SHOW] = 1
        row[WEIGHT] = 1


@kernel
def _settle_labels(values: NDArray[np.float32]) -> bool:
    """Replace the label -1 by 0. Return whether all labels, shows and weights are then present and in range."""
    all_right = True
    for sample in range(len(values)):
        row = at(values, sample * values.shape[1])
        label = np.float32(0) if row[LABEL] == -1 else row[LABEL]
        row[LABEL] = label
        all_right &= (label >= 0) & (label <= 1) & (row[SHOW] >= 0) & (row[WEIGHT] >= 0)
    return all_right

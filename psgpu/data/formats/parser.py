"""The interface of a format and of its parser, and the steps that all parsers end with."""

import abc
from collections.abc import Iterator, KeysView, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.config.sections import FormatName
from psgpu.config.slot import Slot
from psgpu.data.columns import Columns
from psgpu.data.derived.buckets import Buckets
from psgpu.data.derived.crosses import Crosses
from psgpu.data.derived.dense_values import transform_dense
from psgpu.data.derived.labels import Labels
from psgpu.data.derived.trimming import Trimming
from psgpu.data.paths import DataFile
from psgpu.data.samples import Refused, Samples
from psgpu.data.seen_values import SeenValues, Values, ValuesInLines
from psgpu.data.text_blocks import BadLine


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
    noted: frozenset[str] = field(default=frozenset(), kw_only=True)  # the keys of the `Parser.notes` given already

    @abc.abstractmethod
    def parser(self, columns: Columns, most_bad: int = 0) -> "Parser":
        """Return a parser. It may end a block early once that has more than `most_bad` bad lines."""

    def least_block_bytes(self) -> int:
        """The size below which a block of text takes much longer for each of its bytes."""
        return 0

    def splits(self, file: DataFile) -> bool:
        """Whether each byte range of the file can be parsed by itself."""
        return not (file.streamed or file.container)


def read_slots(columns: Columns) -> KeysView[str]:
    """Return the slots of the data that are read, each once and in a fixed order."""
    features = columns.schema.features
    times = [feature.sources[0] for feature in features if feature.key_mode in ("hour", "weekday")]
    weights = [feature.weights for feature in features if feature.weights]
    ids = [columns.ins_id] if columns.ins_id else []
    return dict.fromkeys([*columns.values, *columns.parsed, *times, *weights, *ids]).keys()


class Parser(abc.ABC):
    """Turns files into samples. Several threads may use one parser at once."""

    def __init__(self, columns: Columns, most_bad: int) -> None:
        self.columns = columns
        self.most_bad = most_bad
        self.unknown: set[str] = set()  # slots that were met in the data and that the format does not list
        self.notes: dict[str, str] = {}  # warnings about what was met in slots. The job gives one for each key
        self._seen_values: SeenValues | None = None
        self._has_had_keys = np.zeros(len(columns.keys), bool)
        schema = columns.schema
        self._labels = Labels(columns)
        is_trimmed = any(feature.length or feature.padding_key is not None for feature in schema.features)
        self._trimming = Trimming(columns) if is_trimmed else None
        self._buckets = Buckets(columns) if schema.bucketized else None
        self._crosses = Crosses(columns) if schema.with_mode("cross") else None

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

    def note_values_of(self, slots: Sequence[str]) -> None:
        """From now on, note what the keys of these hashed or made slots stand for."""
        self._seen_values = SeenValues(self.columns, slots) if slots else None

    def noted_values(self) -> Values:
        """As `SeenValues.report`."""
        return self._seen_values.report() if self._seen_values else {}

    def _note_values(self, finished: Parsed, values_in: ValuesInLines) -> None:
        if self._seen_values:
            self._seen_values.add(finished.samples, values_in)

    def _new_values(self, count: int) -> NDArray[np.float32]:
        """Return `Samples.values` with the default labels, show and weight. The other columns are not set."""
        values = np.empty((count, self.columns.value_count), np.float32)
        self._labels.set_defaults(values)
        return values

    def _finish(self, parsed: Parsed, may_lack_dense: bool = True) -> Parsed:
        """Check the labels, shows and weights, trim and add keys, and transform the dense values.

        A missing value comes in as NaN. `parsed.samples.values` is changed in place.
        """
        parsed = self._without(parsed, self._labels.settle(parsed.samples.values))
        if self._trimming:
            parsed = parsed._replace(samples=self._trimming.apply(parsed.samples))
        if self._buckets:
            parsed = parsed._replace(samples=self._buckets.add_keys(parsed.samples))
        if self._crosses:
            parsed = self._with_crosses(parsed, self._crosses)
        samples = parsed.samples
        schema = self.columns.schema
        take_logarithm = schema.dense_transform == "log1p"
        if may_lack_dense or take_logarithm:
            transform_dense(samples.values, schema.dense_dim, take_logarithm)
        if not self._has_had_keys.all():
            self._has_had_keys |= samples.sizes.any(axis=0)
        return parsed

    def _with_crosses(self, parsed: Parsed, crosses: Crosses) -> Parsed:
        parsed = self._without(parsed, crosses.too_large(parsed.samples))
        return parsed._replace(samples=crosses.add_keys(parsed.samples))

    def _without(self, parsed: Parsed, refused: Refused | None) -> Parsed:
        """Make bad lines of the refused samples."""
        if refused is None:
            return parsed
        samples = parsed.samples
        bad = list(parsed.bad)
        for row in np.flatnonzero(refused.rows)[: self.most_bad + 1]:
            bad.append(BadLine(samples.origin[row], refused.explain(row)))
        bad.sort(key=lambda fault: fault.line)
        return parsed._replace(samples=samples[np.flatnonzero(~refused.rows)], bad=bad)

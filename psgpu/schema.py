"""What each slot of the data is for: a sparse feature, a dense feature or a target."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

# "raw" keys are in the data, and "hashed" ones come from its text. The others are made from other slots: "bucket" and
# "quantile" ones from a dense feature's value, "hour" and "weekday" ones from a time, and "cross" ones from keys.
KeyMode = Literal["hashed", "raw", "bucket", "quantile", "hour", "weekday", "cross"]
Pooling = Literal["sum", "mean"]
Loss = Literal["binary", "squared"]
DenseTransform = Literal["log1p", "none"]
# How a table's cell becomes the text that is hashed. docs/data.md defines each, and none may ever change.
Spelling = Literal["original", "text", "number", "bytes"]
MAX_SLOTS = 10_000
CVM_COLUMNS = 2  # with --use-cvm, an embedding begins with columns made of its show and click


@dataclass(frozen=True, kw_only=True)
class Feature:
    """A slot of keys. Their rows are pooled into one embedding for each sample, unless it is a sequence."""

    name: str
    table: int  # the id of the table that holds the rows
    key_mode: KeyMode
    shares: str | None = None  # the feature whose keys it uses
    pooling: Pooling = "sum"
    length: int = 0  # above 0 it is a sequence of its last so many keys, which is not pooled
    padding_key: int | None = None  # it is dropped wherever it stands
    weights: str | None = None  # the column that has a factor for each of its keys
    separator: str | None = None  # splits its text, in place of the schema's `list_separator`
    sources: tuple[str, ...] = ()  # the column of an hour or a weekday, or the features of a cross
    edges: tuple[float, ...] = ()  # of quantiles: the least value of each bucket but the first
    spelling: Spelling = "original"
    printed_lists: bool = False  # text in brackets, such as [1, 2], is a list
    coerced: bool = False  # a cell that cannot be read is missing, and no bad line

    @property
    def key_space(self) -> str:
        """The name under which its values are hashed."""
        return self.shares or self.name

    @property
    def is_weighted(self) -> bool:
        """Whether its rows are multiplied by something before they are summed."""
        return self.weights is not None or self.pooling == "mean"


@dataclass(frozen=True, kw_only=True)
class DenseFeature:
    """A slot of numbers that the model is given."""

    name: str
    width: int
    separator: str | None = None  # between the numbers of a vector that is written as text without brackets
    coerced: bool = False  # as for a `Feature`


@dataclass(frozen=True, kw_only=True)
class Target:
    """A slot that the model learns to predict."""

    name: str
    loss: Loss = "binary"
    weight: float = 1.0  # of its loss


@dataclass(frozen=True)
class TableSchema:
    """The shape of one table's embeddings in a batch: [batch, slots, width]."""

    id: int
    slots: tuple[str, ...]  # the names of its pooled features, in the schema's order
    width: int
    embed_w: int | None  # its column, if the table has one
    embedx: int = 1  # the column where embedx begins


@dataclass(frozen=True, kw_only=True)
class Schema:
    features: tuple[Feature, ...]
    dense_features: tuple[DenseFeature, ...]
    targets: tuple[Target, ...]  # the first is the click that rows count
    tables: tuple[TableSchema, ...]
    show: str | None = None  # the slot that says how often a sample was shown
    weight: str | None = None  # the slot that multiplies a sample's loss
    bucketized: tuple[str, ...] = ()  # the dense features behind the "bucket" or "quantile" features, in their order
    dense_transform: DenseTransform = "none"
    list_separator: str | None = None
    click_counts: bool = False  # binary labels count clicks among a sample's shows
    positive: tuple[str, ...] = ()  # the values that are a click in a table's binary labels, if those are no numbers

    @property
    def has_plain_label(self) -> bool:
        """Whether there is one target, whose label is from 0 to 1 and never missing."""
        return len(self.targets) == 1 and self.targets[0].loss == "binary" and not self.click_counts

    @property
    def sequences(self) -> tuple[Feature, ...]:
        """The features that are not pooled, table after table."""
        return tuple(sorted((feature for feature in self.features if feature.length), key=lambda own: own.table))

    @property
    def label(self) -> str:
        """The name of the first target."""
        return self.targets[0].name

    @property
    def sparse(self) -> tuple[str, ...]:
        """The names of the features."""
        return tuple(feature.name for feature in self.features)

    @property
    def dense(self) -> tuple[str, ...]:
        """The names of the dense features."""
        return tuple(feature.name for feature in self.dense_features)

    @property
    def coerced(self) -> tuple[str, ...]:
        """The names of the features in which a cell that cannot be read is missing."""
        features: tuple[DenseFeature | Feature, ...] = (*self.dense_features, *self.features)
        return tuple(dict.fromkeys(feature.name for feature in features if feature.coerced))

    @functools.cached_property
    def dense_by_plain_name(self) -> dict[str, DenseFeature]:
        return {plain(feature.name): feature for feature in self.dense_features}

    @property
    def dense_dim(self) -> int:
        return sum(feature.width for feature in self.dense_features)

    def with_mode(self, *modes: KeyMode) -> tuple[str, ...]:
        """Return the names of the features that have one of these key modes."""
        return tuple(feature.name for feature in self.features if feature.key_mode in modes)

    def slot_numbers(self) -> dict[str, int]:
        """Return what a row records as each feature's slot: its name if that is a number, and else its position."""
        numbers = {}
        for position, feature in enumerate(self.features):
            is_number = re.fullmatch(r"[0-9]{1,18}", feature.name)
            numbers[feature.name] = int(feature.name) if is_number else position
        return numbers


def plain(name: str) -> str:
    """Return a column's name as it is compared: without case and without surrounding space."""
    return name.strip().lower()

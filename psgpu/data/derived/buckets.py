"""Keys from dense values. A bucket's key is that of its number, as a value of the bucket's own slot."""

import itertools
from collections.abc import Iterable

import numpy as np
import xxhash
from numpy.typing import NDArray

from psgpu.data.columns import Columns
from psgpu.data.key_hash import column_seed
from psgpu.data.samples import Samples
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.schema import Feature

_MAX_BUCKET = 256  # of the logarithm; a float32 is below 2^128


class Buckets:
    """The bucket of x is sign(x) * floor(2 * log2(1 + |x|)), or with quantiles the number of edges up to x."""

    def __init__(self, columns: Columns) -> None:
        schema = columns.schema
        features = [feature for feature in schema.features if feature.key_mode in ("bucket", "quantile")]
        self._value_columns = [column for name in schema.bucketized for column in columns.values[name]]
        self._edges = [np.array(feature.edges, np.float32) for feature in features if feature.key_mode == "quantile"]
        self._lowest = 0 if self._edges else -_MAX_BUCKET
        highest = max(map(len, self._edges), default=_MAX_BUCKET)
        buckets = range(self._lowest, highest + 1)
        self._keys = np.array([number_keys(feature.name, buckets) for feature in features])  # [slots, buckets]

    def add_keys(self, samples: Samples) -> Samples:
        """Return the samples with the bucket slots after their other slots. A missing value (NaN) gives no key."""
        values = samples.values[:, self._value_columns]
        present = ~np.isnan(values)
        buckets = self._quantiles(values) if self._edges else _logarithms(values.astype(np.float64))
        _, slots = np.nonzero(present)
        keys = Ragged(self._keys[slots, buckets[present] - self._lowest], offsets_of(present.sum(axis=1)))
        return samples.with_more_slots(present, keys)

    def _quantiles(self, values: NDArray[np.float32]) -> NDArray[np.int64]:
        slots = zip(self._edges, values.T, strict=True)
        return np.stack([np.searchsorted(edges, column, side="right") for edges, column in slots], axis=1)


def number_keys(slot: str, numbers: Iterable[int]) -> NDArray[np.uint64]:
    """Return the keys that whole numbers have as values of that slot."""
    seed = column_seed(slot)
    return np.array([xxhash.xxh64_intdigest(str(number).encode(), seed) for number in numbers], np.uint64)


def bucket_ranges(feature: Feature) -> dict[int, str]:
    """Return the dense values that each of a feature's buckets holds, as text, by the bucket's number."""
    if feature.key_mode == "quantile":
        edges = ["-inf", *(str(np.float32(edge)).removesuffix(".0") for edge in feature.edges), "inf"]
        ranges = {number: f"[{low}, {high})" for number, (low, high) in enumerate(itertools.pairwise(edges))}
        return ranges | {0: f"(-inf, {edges[1]})"}
    edges = [_rounded(2 ** (number / 2) - 1) for number in range(1, _MAX_BUCKET + 2)]
    ranges = {0: f"(-{edges[0]}, {edges[0]})"}
    for number, (low, high) in enumerate(itertools.pairwise(edges), 1):
        ranges[number] = f"[{low}, {high})"
        ranges[-number] = f"(-{high}, -{low}]"
    return ranges


def _rounded(edge: float) -> str:
    """Two decimals keep whole numbers on their side of it."""
    return f"{round(edge, 2):.10g}"


def fit_edges(values: NDArray[np.float32], buckets: int) -> tuple[float, ...]:
    """Return the least value of each bucket but the first, for at most that many buckets of about equal size.

    Equal values stay together. Plain quantiles would waste most buckets on a value such as 0 that most samples have.
    So each such value counts only as much as fills one bucket, and the other values share the other buckets.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) <= buckets:
        return tuple(distinct[1:].tolist())
    largest = np.sort(counts)[::-1][:buckets]
    # If the k most frequent values get a bucket each, the other buckets have these sizes. Take the first k that fits.
    sizes = (counts.sum() - offsets_of(largest)[:-1]) / (buckets - np.arange(buckets))
    size = sizes[np.argmax(largest <= sizes)]
    shares = np.minimum(counts / size, 1)
    bucket_of_value = (np.cumsum(shares) - shares / 2).astype(np.int64)
    return tuple(distinct[1:][np.diff(bucket_of_value) > 0].tolist())


def _logarithms(values: NDArray[np.float64]) -> NDArray[np.int64]:
    # frexp's exponent is floor(log2) + 1 exactly, where a computed logarithm could round across a bucket's edge.
    _, exponents = np.frexp((1 + np.abs(values)) ** 2)
    buckets: NDArray[np.int64] = (exponents - 1) * np.where(values < 0, -1, 1)
    return buckets

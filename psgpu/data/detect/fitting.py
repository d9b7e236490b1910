"""What a schema takes from the numbers in the training data: whether labels are counts, and the edges of quantiles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import DENSE, Columns, side_by_side
from psgpu.data.derived.buckets import fit_edges
from psgpu.data.first_samples import first_samples
from psgpu.data.formats.parser import Format
from psgpu.data.paths import DataFile
from psgpu.schema import Schema, Target, plain

_COUNT_ROWS = 20_000
_QUANTILE_ROWS = 200_000
_QUANTILE_FILES = 20


def has_click_counts(schema: Schema, format: Format, files: Sequence[DataFile], most_bad: int) -> bool:
    """Whether more of the first rows than may be bad lines have several clicks, and no more than shows."""
    labels = [target.name for target in schema.targets if target.loss == "binary"]
    if schema.show is None or not labels:
        return False
    numbers = _first_numbers(format, files, dict.fromkeys([schema.show, *labels], 1), _COUNT_ROWS, most_bad)
    shows = numbers[:, :1]
    clicks = numbers[:, 1:]
    has_count = ((clicks > 1) & (clicks <= shows)).any(axis=1)
    return int(has_count.sum()) > most_bad


def with_edges(
    schema: Schema, buckets: int, earlier: Schema | None, format: Format, files: Sequence[DataFile], most_bad: int
) -> Schema:
    """Give each quantile feature the edges that it has in the `earlier` schema, or else fit them."""
    names = schema.with_mode("quantile")
    stored = {plain(own.name): own.edges for own in (earlier.features if earlier else ()) if own.key_mode == "quantile"}
    edges = {name: stored[plain(name)] for name in names if plain(name) in stored}
    if len(edges) < len(names):
        width_of = {feature.name: feature.width for feature in schema.dense_features}
        widths = {name: width_of[name] for name in schema.bucketized}
        runs = _runs(files, _QUANTILE_FILES)
        rows = _QUANTILE_ROWS // len(runs)
        numbers = np.concatenate([_first_numbers(format, run, widths, rows, most_bad) for run in runs])
        for name, values in zip(names, numbers.T, strict=True):
            if name not in edges:
                edges[name] = fit_edges(values, buckets)
    return replace(schema, features=tuple(replace(own, edges=edges.get(own.name, ())) for own in schema.features))


def _runs(files: Sequence[DataFile], count: int) -> list[Sequence[DataFile]]:
    """Divide the files into at most that many runs of about equal length."""
    count = min(count, len(files))
    return [files[len(files) * run // count : len(files) * (run + 1) // count] for run in range(count)]


def _first_numbers(
    format: Format, files: Sequence[DataFile], widths: Mapping[str, int], rows: int, most_bad: int
) -> NDArray[np.float32]:
    """Return these slots of the first rows side by side, as the data has them, and NaN where they are missing."""
    no_roles = Schema(features=(), dense_features=(), targets=(Target(name=""),), tables=())
    values = side_by_side(widths, start=DENSE)
    columns = Columns(schema=no_roles, values=values, value_count=DENSE + sum(widths.values()), parsed=(), ins_id=None)
    return first_samples(format.parser(columns, most_bad), files, rows, may_be_empty=True).values[:, DENSE:]

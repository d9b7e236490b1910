"""Storing the values of a dump's keys, ahead of the lines that have those keys."""

import itertools

from psgpu.data.seen_values import Values
from psgpu.dump.key_values import values_file_name, write_key_values
from psgpu.schema import Schema
from psgpu.system.storage import Location, writing


class ValuesWriter:
    """Writes one file anew as values come.

    A resumed job begins another, and keeps all earlier ones: a key stands for the same value throughout a job.
    """

    def __init__(self, directory: Location, schema: Schema) -> None:
        with writing(directory):
            taken = set(directory.names())
        self._file = directory / next(name for name in map(values_file_name, itertools.count()) if name not in taken)
        self._bucketed = _bucketed_slots(schema)
        self._counts: dict[str, int] = {}  # of each slot's values in the file

    def lacks(self, values: Values) -> bool:
        return _counts_of(values) != self._counts

    def write(self, values: Values) -> None:
        """Each slot's values must include those of the last call."""
        with writing(self._file):
            self._file.parent.make_directory()
        write_key_values(self._file, values, [slot for slot in values if slot in self._bucketed])
        self._counts = _counts_of(values)


def _bucketed_slots(schema: Schema) -> set[str]:
    """Return the slots of buckets, and the crosses that have one as a part."""
    buckets = set(schema.with_mode("bucket", "quantile"))
    return buckets | {feature.name for feature in schema.features if not buckets.isdisjoint(feature.sources)}


def _counts_of(values: Values) -> dict[str, int]:
    return {slot: len(texts) for slot, texts in values.items()}

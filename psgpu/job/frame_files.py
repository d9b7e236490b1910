"""A job's data frames as temporary Parquet files, from which it reads them like any other data."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from psgpu.config.job import JobConfig
from psgpu.config.python_values import Frame
from psgpu.data.detect.names import Names
from psgpu.data.frame_columns import as_array, column_labels
from psgpu.errors import InputError
from psgpu.system.storage import writing
from psgpu.system.temporary import TemporaryDirectory

_GROUP_ROWS = 65_536  # readers share a file by its row groups


@contextlib.contextmanager
def frames_as_files(config: JobConfig) -> Iterator[JobConfig]:
    """Give the same options with a path in the place of each frame."""
    with contextlib.closing(TemporaryDirectory()) as directory:
        yield config.with_values({option: _paths(config, option, directory.path) for option in ("train", "eval")})


def _paths(config: JobConfig, option: str, directory: str) -> list[str]:
    sources = getattr(config, option)
    paths = []
    for place, source in enumerate(sources):
        if not isinstance(source, Frame):
            paths.append(source)
            continue
        name = f"{option}-frame" if len(sources) == 1 else f"{option}-frame-{place}"
        paths.append(os.path.join(directory, f"{name}.parquet"))
        try:
            _write(_as_table(source.table, config.exclude), paths[-1])
        except (InputError, pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
            raise InputError(f"the {name.replace('-', ' ')}: {error}") from None
    return paths


def _write(table: pa.Table, path: str) -> None:
    """`--resume` knows a file by a few pieces, its end among them. So a hash of all rows goes into the footer."""
    with writing(path):
        with pa.OSFile(path, "wb") as file, pq.ParquetWriter(file, table.schema) as writer:
            writer.write_table(table, row_group_size=_GROUP_ROWS)
            with pa.memory_map(path) as so_far:
                writer.add_key_value_metadata({"rows": xxhash.xxh3_128_hexdigest(so_far.read_buffer())})
        os.utime(path, (0, 0))  # or `--resume` would warn that the file is newer than the checkpoint


def _as_table(frame: Any, exclude: Sequence[str]) -> pa.Table:
    if not hasattr(frame, "__len__"):
        raise InputError(f"a {type(frame).__name__} does not hold its rows. Collect them, or save them as Parquet.")
    labels = column_labels(frame)
    if len(frame) == 0 or not labels:
        raise InputError("it is empty")
    names = [str(label) for label in labels]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f'{count} columns are named "{name}"')

    excluded = Names.of(names).matching(exclude)
    arrays = []
    for name, label in zip(names, labels, strict=True):
        try:
            arrays.append(as_array(name, frame[label]))  # an excluded one may still be dumped, or be the group
        except InputError as error:
            if name not in excluded:
                raise InputError(f"{error}. Convert it, drop it, or name it in exclude=.") from None
            arrays.append(pa.nulls(len(frame)))
    return pa.Table.from_arrays(arrays, names)

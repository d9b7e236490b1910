"""A job's data frames as temporary Parquet files, from which it reads them like any other data."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from psgpu.config.job import JobConfig
from psgpu.config.python_values import Frame
from psgpu.data.frame_columns import as_array, column_labels
from psgpu.errors import InputError
from psgpu.system.storage import writing
from psgpu.system.temporary import TemporaryDirectory

_GROUP_ROWS = 65_536  # readers share a file by its row groups


@contextlib.contextmanager
def frames_as_files(config: JobConfig) -> Iterator[JobConfig]:
    """Give the same options with a path in the place of each frame."""
    with contextlib.closing(TemporaryDirectory()) as directory:
        paths = {option: _paths(option, getattr(config, option), directory.path) for option in ("train", "eval")}
        yield config.with_values(paths)


def _paths(option: str, sources: tuple[str | Frame, ...], directory: str) -> list[str]:
    paths = []
    for place, source in enumerate(sources):
        if isinstance(source, Frame):
            name = f"{option}-frame" if len(sources) == 1 else f"{option}-frame-{place}"
            path = os.path.join(directory, f"{name}.parquet")
            _write(source.table, name.replace("-", " "), path)
            paths.append(path)
        else:
            paths.append(source)
    return paths


def _write(frame: Any, called: str, path: str) -> None:
    try:
        table = _as_table(frame)
        with writing(path):
            pq.write_table(table, path, row_group_size=_GROUP_ROWS)
    except (InputError, pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise InputError(f"the {called}: {error}") from None


def _as_table(frame: Any) -> pa.Table:
    if not hasattr(frame, "__len__"):
        raise InputError(f"a {type(frame).__name__} does not hold its rows. Collect them, or save them as Parquet.")
    labels = column_labels(frame)
    if len(frame) == 0 or not labels:
        raise InputError("it is empty")
    names = [str(label) for label in labels]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f'{count} columns are named "{name}"')
    return pa.Table.from_arrays([as_array(str(label), frame[label]) for label in labels], names)

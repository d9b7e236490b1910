"""The lines of a dump, and which instances get one."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psgpu.data.key_hash import hash_texts
from psgpu.data.paths import DataFile
from psgpu.data.samples import LINE_BITS, Samples
from psgpu.dump.number_format import format_floats, format_keys
from psgpu.native.ragged import Ragged

Field = NDArray[Any] | Ragged  # floats or integers [instances, width], or each instance's keys


def file_names(files: Sequence[DataFile]) -> Ragged:
    """The files' names as they stand in instance ids."""
    return Ragged.of_texts([os.fsencode(file.name).replace(b"\t", b" ").replace(b"\n", b" ") for file in files])


def instance_ids(samples: Samples, names: Ragged) -> Ragged:
    """The data's own ids, or else FILE:LINE. `names` are the `file_names`."""
    if samples.ids is not None:
        return samples.ids
    files = samples.origin >> LINE_BITS
    lines = samples.origin & ((1 << LINE_BITS) - 1)
    line_texts = format_keys(b":", _rows_of(lines.view(np.uint64)[:, None]), counted=False)
    return Ragged.join([names[files], line_texts])


def select(samples: Samples, ids: Ragged, interval: int, random_seed: int | None) -> NDArray[np.int64]:
    """The positions of about one instance in `interval`: those whose id's XXH64 it divides, as in Paddle.

    With a seed, the sample's place in the input and the seed are hashed instead, so that the choice is random but does
    not depend on the job's layout.
    """
    hashed = ids
    if random_seed is not None:
        seeds = np.full(len(samples), random_seed, np.uint64)
        hashed = _rows_of(np.stack([samples.origin.view(np.uint64), seeds], axis=1).view(np.uint8))
    return np.flatnonzero(hash_texts(hashed) % np.uint64(interval) == 0)


def field_lines(ids: Ragged, content: Ragged | None, fields: dict[str, Field]) -> NDArray[np.uint8]:
    """Paddle's lines: the id, the content, and `name:count:v,v,...` for each field, with tabs between them."""
    # An id from a table may hold a tab or a line break. Every control character becomes a space.
    printable_ids = Ragged(np.maximum(ids.data, np.uint8(ord(" "))), ids.offsets)
    columns = [printable_ids, Ragged.repeated(b"\t", len(ids))]
    if content is not None:
        columns.append(content)
    for name, values in fields.items():
        if isinstance(values, Ragged):
            columns.append(format_keys(f"\t{name}:".encode(), values, counted=True))
        else:
            columns.append(_format_rows(f"\t{name}:{values.shape[1]}:", values))
    columns.append(Ragged.repeated(b"\n", len(ids)))
    return Ragged.join(columns).data


def value_lines(count: int, fields: dict[str, Field], decimals: int) -> bytes:
    """Paddle's simple mode: spaces between values, tabs between fields, and nothing else."""
    columns: list[Ragged] = []
    for values in fields.values():
        prefix = "\t" if columns else ""
        if isinstance(values, Ragged):
            columns.append(format_keys(prefix.encode(), values, counted=False))
        else:
            columns.append(_format_rows(prefix, values, decimals))
    columns.append(Ragged.repeated(b"\n", count))
    return Ragged.join(columns).data.tobytes().replace(b",", b" ")


def field_table(ids: Ragged, content: Ragged | None, fields: dict[str, Field]) -> Any:
    """The instances as an Arrow record batch. A field of width 1 is a plain column, and any other a list."""
    import pyarrow

    from psgpu.data.arrow_arrays import to_array, to_lists, to_strings

    columns = {"ins_id": to_strings(ids)}
    if content is not None:
        columns["content"] = to_strings(content)
    for name, values in fields.items():
        column_name = f"{name}_field" if name in columns else name
        if isinstance(values, Ragged):
            columns[column_name] = to_lists(values)
        elif values.shape[1] == 1:
            columns[column_name] = to_array(values)
        else:
            columns[column_name] = to_lists(_rows_of(values))
    return pyarrow.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


def parameter_line(batch: int, name: str, values: NDArray[Any]) -> bytes:
    """Paddle's `(device,batch,name)v,v,...`, with device 0."""
    return _format_rows(f"(0,{batch},{name})", values.reshape(1, -1)).data.tobytes() + b"\n"


def _rows_of(matrix: NDArray[Any]) -> Ragged:
    rows, width = matrix.shape
    return Ragged(matrix.reshape(-1), np.arange(rows + 1) * width)


def _format_rows(prefix: str, values: NDArray[Any], decimals: int | None = None) -> Ragged:
    """Each row of [n, width] as `prefix v,v,...`. Integers keep all their digits."""
    if values.dtype.kind == "f" or values.shape[1] == 0:  # format_keys would write an empty row as 0
        return format_floats(prefix.encode(), values, decimals)
    return format_keys(prefix.encode(), _rows_of(values.astype(np.uint64)), counted=False)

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

Field = NDArray[Any] | Ragged  # floats or integers [n, width], or keys


def file_names(files: Sequence[DataFile]) -> Ragged:
    return Ragged.of_texts([os.fsencode(file.name).replace(b"\t", b" ").replace(b"\n", b" ") for file in files])


def instance_ids(samples: Samples, names: Ragged) -> Ragged:
    """The data's own ids, or else FILE:LINE."""
    if samples.ids is not None:
        return samples.ids
    lines = Ragged((samples.origin & ((1 << LINE_BITS) - 1)).view(np.uint64), np.arange(len(samples) + 1))
    return Ragged.join([names[samples.origin >> LINE_BITS], format_keys(b":", lines, counted=False)])


def select(samples: Samples, ids: Ragged, interval: int, random_seed: int | None) -> NDArray[np.int64]:
    """About one instance in `interval`: by the id's XXH64, or at random but whatever the job's layout."""
    if random_seed is not None:
        drawn = np.stack([samples.origin.view(np.uint64), np.full(len(samples), random_seed, np.uint64)], axis=1)
        ids = Ragged(drawn.reshape(-1).view(np.uint8), np.arange(len(samples) + 1) * 16)
    return np.flatnonzero(hash_texts(ids) % np.uint64(interval) == 0)


def field_lines(ids: Ragged, content: Ragged | None, fields: dict[str, Field]) -> NDArray[np.uint8]:
    def constant(text: bytes) -> Ragged:
        return Ragged.repeated(text, len(ids))

    ids = Ragged(np.maximum(ids.data, np.uint8(ord(" "))), ids.offsets)  # a table's cell may hold a tab or a line break
    columns = [ids, constant(b"\t")] if content is None else [ids, constant(b"\t"), content]
    for name, values in fields.items():
        if isinstance(values, Ragged):
            columns.append(format_keys(f"\t{name}:".encode(), values, counted=True))
        else:
            columns.append(_format(f"\t{name}:{values.shape[1]}:", values))
    return Ragged.join([*columns, constant(b"\n")]).data


def value_lines(count: int, fields: dict[str, Field], decimals: int) -> bytes:
    """Paddle's simple mode: spaces between values, tabs between fields, and nothing else."""
    columns = []
    for i, values in enumerate(fields.values()):
        prefix = "\t" * bool(i)
        columns.append(
            format_keys(prefix.encode(), values, False)
            if isinstance(values, Ragged)
            else _format(prefix, values, decimals)
        )
    return Ragged.join([*columns, Ragged.repeated(b"\n", count)]).data.tobytes().replace(b",", b" ")


def field_table(ids: Ragged, content: Ragged | None, fields: dict[str, Field]) -> Any:
    """A record batch. A field of one float is a plain column, and any other a list."""
    import pyarrow

    from psgpu.data.arrow_arrays import to_array, to_lists, to_strings

    columns = {"ins_id": to_strings(ids)} | ({} if content is None else {"content": to_strings(content)})
    for name, values in fields.items():
        if not isinstance(values, Ragged) and values.shape[1] != 1:
            values = Ragged(values.reshape(-1), np.arange(len(values) + 1) * values.shape[1])
        columns[f"{name}_field" if name in columns else name] = (
            to_lists(values) if isinstance(values, Ragged) else to_array(values)
        )
    return pyarrow.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


def parameter_line(batch: int, name: str, values: NDArray[Any]) -> bytes:
    return _format(f"(0,{batch},{name})", values.reshape(1, -1)).data.tobytes() + b"\n"


def _format(prefix: str, values: NDArray[Any], decimals: int = -1) -> Ragged:
    if values.dtype.kind == "f" or not values.shape[1]:
        return format_floats(prefix.encode(), values, decimals)
    unsigned = Ragged(values.astype(np.uint64).reshape(-1), np.arange(len(values) + 1) * values.shape[1])
    return format_keys(prefix.encode(), unsigned, counted=False)
